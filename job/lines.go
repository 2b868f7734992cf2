package job

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// Lines are the ctl lines that may explain why a job hangs or fails.
type Lines struct {
	Blocked    []Line       `json:"blocked_lines"`    // wait lines, the oldest first
	Unfinished []Line       `json:"unfinished_lines"` // text that has no newline yet
	Failed     []FailedLine `json:"failed_lines"`     // the oldest first
	// Omitted counts the blocked and unfinished lines beyond mostLines.
	Omitted int `json:"omitted_lines,omitempty"`
}

// Line is the start of a line, and who wrote it.
type Line struct {
	Text  string    `json:"line"`
	PE    int       `json:"pe"`
	Pid   uint32    `json:"pid"`
	Since time.Time `json:"since,omitzero"` // when it began to wait, or last failed, by its PE's clock
}

// FailedLine is a line that failed Count times on one PE, for one cause.
type FailedLine struct {
	Line
	Cause string `json:"cause"`
	Count int    `json:"count"`
}

// These keep the answer to a survey within one message.
const mostLines, mostFailedLines = 1000, 16

// DescribeLinesWith sets the function that lists this PE's lines.
func (j *Job) DescribeLinesWith(describe func() Lines) { j.lines.Store(&describe) }

func (j *Job) ownLines() Lines {
	lines := Lines{Blocked: []Line{}, Unfinished: []Line{}, Failed: []FailedLine{}}
	if describe := j.lines.Load(); describe != nil {
		lines.add((*describe)())
	}
	return lines
}

func (l *Lines) add(other Lines) {
	byAge := func(a, b Line) int {
		return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.PE, b.PE), strings.Compare(a.Text, b.Text))
	}
	merge := func(a, b []Line) []Line {
		all := append(a, b...)
		slices.SortFunc(all, byAge)
		l.Omitted += max(len(all)-mostLines, 0)
		return all[:min(len(all), mostLines)]
	}
	l.Omitted += other.Omitted
	l.Blocked, l.Unfinished = merge(l.Blocked, other.Blocked), merge(l.Unfinished, other.Unfinished)
	l.Failed = append(l.Failed, other.Failed...)
	slices.SortFunc(l.Failed, func(a, b FailedLine) int { return byAge(a.Line, b.Line) })
	l.Failed = l.Failed[max(len(l.Failed)-mostFailedLines, 0):]
}
