package proc

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Urgency says how much a thread's pending signals matter.
type Urgency int

// In rising order.
const (
	Calm        Urgency = iota // none that should end a blocked call
	Signalled                  // one that should, such as a handled SIGALRM
	Terminating                // a handled SIGINT, SIGTERM, SIGHUP or SIGQUIT
	Dying                      // it will never return to its program
)

func mask(signals ...unix.Signal) (bits uint64) {
	for _, signal := range signals {
		bits |= 1 << (signal - 1)
	}
	return bits
}

// harmless signals never end a call. Those that stop a process are among them, because FUSE
// cannot restart a call, and the program would see an error when it was continued.
var harmless = mask(unix.SIGCHLD, unix.SIGURG, unix.SIGWINCH, unix.SIGPROF, unix.SIGVTALRM, unix.SIGCONT,
	unix.SIGSTOP, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU)

var terminating = mask(unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)

// Urgency looks at the thread's pending signals. A thread is not visible if it is in
// another PID namespace, which FUSE reports as thread 0, or if /proc hides it.
func (t Thread) Urgency() (_ Urgency, visible bool) {
	status := t.status()
	bits := func(name string) uint64 {
		n, _ := strconv.ParseUint(status[name], 16, 64)
		return n
	}
	pending := (bits("SigPnd") | bits("ShdPnd")) &^ bits("SigBlk") &^ bits("SigIgn") &^ harmless
	// The kernel turns most fatal signals into SIGKILL at once, but not those that dump
	// core. A debugger may still discard any but SIGKILL.
	fatal := mask(unix.SIGKILL)
	if status["TracerPid"] == "0" {
		fatal = ^bits("SigCgt")
	}
	switch {
	case len(status) == 0:
		return Calm, false
	case pending&fatal != 0 || t.Killed():
		return Dying, true
	case pending&terminating != 0:
		return Terminating, true
	case pending != 0:
		return Signalled, true
	}
	return Calm, true
}

// status reads the thread's status file, whose signal masks procfs leaves out. It is empty if the file cannot be read.
func (t Thread) status() map[string]string {
	text, _ := os.ReadFile(t.path("status"))
	fields := map[string]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(line, ":")
		fields[name] = strings.TrimSpace(value)
	}
	return fields
}
