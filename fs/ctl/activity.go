package ctl

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
)

// longestShown is how much of a line status and messages show.
const longestShown = 200

// Failure is a line that failed.
type Failure struct{ Line, Cause string }

// activity is what status can learn of a session without waiting for its lines. Only
// lines that block or fail write to it.
type activity struct {
	onFailure func(Failure)

	mu       sync.Mutex
	waiting  string // the wait line that is running, or ""
	since    time.Time
	failures []Failure // the latest, if their replies are kept
}

// OnFailure has report called for each line that fails. It must come before the first Write.
func (s *Session) OnFailure(report func(Failure)) { s.activity.onFailure = report }

func (a *activity) beginWait(line string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting, a.since = line, time.Now()
}

func (a *activity) endWait() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting = ""
}

// Waiting gives the wait line that is running, or "".
func (s *Session) Waiting() (line string, since time.Time) {
	s.activity.mu.Lock()
	defer s.activity.mu.Unlock()
	return shown(s.activity.waiting), s.activity.since
}

// UnfinishedText gives the start of a line that has not ended, or "". It does not wait for running lines.
func (s *Session) UnfinishedText() string {
	if !s.mu.TryLock() {
		return ""
	}
	defer s.mu.Unlock()
	if s.cutOff {
		return ""
	}
	return shown(string(s.partial))
}

// failureOf describes an error of the first line in lines that is not blank or a comment.
func failureOf(lines string, err error) Failure {
	f := Failure{Cause: fmt.Sprintf("%.1000s", err)}
	for line := range strings.Lines(lines) {
		f.Line = shown(line)
		if f.Line != "" && f.Line[0] != '#' {
			break
		}
	}
	return f
}

// noteFailure goes with each error that is added to the replies.
func (s *Session) noteFailure(f Failure) {
	const mostKept = 16
	a := &s.activity
	if s.replies.keep {
		a.mu.Lock()
		a.failures = append(a.failures[max(len(a.failures)-mostKept+1, 0):], f)
		a.mu.Unlock()
	}
	if a.onFailure != nil {
		a.onFailure(f)
	}
}

// UnreadFailures lists the latest failures whose replies have not been read.
func (s *Session) UnreadFailures() []Failure {
	s.activity.mu.Lock()
	defer s.activity.mu.Unlock()
	failures := s.activity.failures
	if len(failures) == 0 {
		return nil
	}
	s.replies.mu.Lock()
	defer s.replies.mu.Unlock()
	unread := bytes.Count(s.replies.text.Bytes(), []byte("\nerror: "))
	if bytes.HasPrefix(s.replies.text.Bytes(), []byte("error: ")) {
		unread++
	}
	return slices.Clone(failures[max(len(failures)-unread, 0):])
}

// shown trims a line, and cuts a long one between two characters.
func shown(line string) string {
	line = strings.TrimSpace(line)
	for i := range line {
		if i >= longestShown {
			return line[:i] + "..."
		}
	}
	return strings.Clone(line)
}
