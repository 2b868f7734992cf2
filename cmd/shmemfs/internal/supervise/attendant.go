package supervise

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"shmemfs/cmd/shmemfs/internal/notices"
	"shmemfs/fs"
)

// mostFailedLines is how many different failed lines one PE prints in one attempt.
const mostFailedLines = 20

// attendant is the part of a task that its mount calls on. It is an fs.Supervisor.
type attendant struct {
	pe   int
	tell func(report)

	mu      sync.Mutex
	attempt int
	ended   []fs.EndedCommand
	printed map[string]bool
	silent  bool // the commands are being stopped, so their lines are expected to fail
}

func (a *attendant) begin(attempt int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.attempt, a.printed, a.silent = attempt, map[string]bool{}, false
	a.ended = slices.DeleteFunc(a.ended, func(c fs.EndedCommand) bool { return c.Restart < attempt })
}

func (a *attendant) silence() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.silent = true
}

func (a *attendant) commandEnded(n notices.Notice) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended = append(a.ended, fs.EndedCommand{PE: n.PE, Restart: n.Attempt, Status: n.Status, Signal: int(n.Signal)})
}

// Commands says which commands have ended.
func (a *attendant) Commands() fs.Commands {
	a.mu.Lock()
	defer a.mu.Unlock()
	ended := append([]fs.EndedCommand{}, a.ended...)
	slices.SortFunc(ended, func(x, y fs.EndedCommand) int { return x.PE - y.PE })
	return fs.Commands{Restarts: a.attempt, Ended: ended}
}

// UnreadFailure has `run` print why a line failed, since the script has seen only an errno.
func (a *attendant) UnreadFailure(line, cause string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	text := fmt.Sprintf("the ctl line %q failed: %s", line, Printable(cause))
	if a.silent || a.printed[text] {
		return
	}
	if len(a.printed) == mostFailedLines {
		a.silent, text = true, "more ctl lines have failed, and are not printed: `shmemfs status` shows the latest"
	}
	a.printed[text] = true
	a.tell(report{Messages: []message{{Text: fmt.Sprintf("PE %d: %s", a.pe, text), Topic: fmt.Sprint(a.attempt, text)}}})
}

// Printable quotes text that could move a terminal's cursor, such as a name that a user chose.
func Printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) || strings.ToValidUTF8(text, "") != text {
		return strconv.Quote(text)
	}
	return text
}
