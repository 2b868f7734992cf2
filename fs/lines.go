package fs

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/fs/ctl"
	"shmemfs/job"
)

// Supervisor is what runs a command on a mount's PE.
type Supervisor interface {
	// Commands is for the status file.
	Commands() Commands
	// UnreadFailure is given each failed ctl line whose cause no script has read, or can read.
	UnreadFailure(line, cause string)
}

// Commands is the state of the commands of a job that `run` started.
type Commands struct {
	Restarts int            `json:"restarts"`
	Ended    []EndedCommand `json:"ended"` // since the last restart
}

// EndedCommand is a PE whose command has ended.
type EndedCommand struct {
	PE      int `json:"pe"`
	Restart int `json:"-"` // how many restarts came before it
	Status  int `json:"status"`
	Signal  int `json:"signal,omitempty"` // that killed it
}

// How finishes a sentence that starts with "the command".
func (c EndedCommand) How() string {
	if name := unix.SignalName(syscall.Signal(c.Signal)); name != "" {
		return "was killed by " + name
	}
	return fmt.Sprint("exited with ", c.Status)
}

// Supervise gives the mount a supervisor.
func (m *Mount) Supervise(s Supervisor) { m.tree.lines.supervisor.Store(&s) }

// failuresKept is how many failed lines one PE remembers.
const failuresKept = 8

// lineRecord is what a mount keeps of ctl lines after their descriptors are closed.
type lineRecord struct {
	supervisor atomic.Pointer[Supervisor]

	mu     sync.Mutex
	failed []job.FailedLine // the oldest first
}

// add counts a failure that is the same as an earlier one, so that a retry loop does not push the others out.
func (r *lineRecord) add(f job.FailedLine) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f.Count = 1
	if i := slices.IndexFunc(r.failed, func(old job.FailedLine) bool { return old.Text == f.Text && old.Cause == f.Cause }); i >= 0 {
		f.Count += r.failed[i].Count
		r.failed = slices.Delete(r.failed, i, i+1)
	}
	r.failed = append(r.failed[max(len(r.failed)-failuresKept+1, 0):], f)
}

// unread passes failures to the supervisor, and reports whether there is one.
func (r *lineRecord) unread(failures ...ctl.Failure) bool {
	supervisor := r.supervisor.Load()
	if supervisor == nil {
		return false
	}
	for _, f := range failures {
		(*supervisor).UnreadFailure(f.Line, f.Cause)
	}
	return true
}

// describe puts a line of this descriptor's into words for status.
func (c *control) describe(text string, since time.Time) job.Line {
	return job.Line{Text: text, PE: c.tree.job.Peers.PE(), Pid: c.writer.Load(), Since: since}
}

// ctlLines lists this PE's lines that are blocked or unfinished, or that failed lately.
func (t *tree) ctlLines() (lines job.Lines) {
	var controls []*control
	t.mu.RLock()
	for _, h := range t.handles {
		if c, ok := h.(*control); ok {
			controls = append(controls, c)
		}
	}
	t.mu.RUnlock()
	for _, c := range controls {
		if text, since := c.session.Waiting(); text != "" {
			lines.Blocked = append(lines.Blocked, c.describe(text, since))
		} else if text := c.session.UnfinishedText(); text != "" {
			lines.Unfinished = append(lines.Unfinished, c.describe(text, time.Time{}))
		}
	}
	t.lines.mu.Lock()
	defer t.lines.mu.Unlock()
	lines.Failed = slices.Clone(t.lines.failed)
	return lines
}
