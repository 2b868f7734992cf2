// Package proc asks /proc about other processes, such as the one behind a FUSE request.
package proc

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Thread is a thread id.
type Thread uint32

// values reads a file of "name: value" lines. It is empty if the file cannot be read.
func values(path string) map[string]string {
	text, _ := os.ReadFile(path)
	found := map[string]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(line, ":")
		found[name] = strings.TrimSpace(value)
	}
	return found
}

func (t Thread) path(name string) string { return fmt.Sprintf("/proc/%d/task/%[1]d/%s", t, name) }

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

// Stopping is harmless too: FUSE cannot restart a call, so the script would see an error on resuming.
var harmless = mask(unix.SIGCHLD, unix.SIGURG, unix.SIGWINCH, unix.SIGPROF, unix.SIGVTALRM, unix.SIGCONT,
	unix.SIGSTOP, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU)

var terminating = mask(unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)

// Urgency looks at the thread's pending signals. A thread is not visible if it is in
// another PID namespace, which FUSE reports as thread 0, or if /proc hides it.
func (t Thread) Urgency() (_ Urgency, visible bool) {
	status := values(t.path("status"))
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

// These are among the kernel's flags for a task.
const (
	exiting  = 0x4
	signaled = 0x400
)

// Stat is a thread's stat file, which can be read again and again without allocating.
type Stat struct{ fd int }

// Stat opens the file. If that fails, every field is -1.
func (t Thread) Stat() *Stat {
	fd, _ := unix.Open(t.path("stat"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return &Stat{fd}
}

// Close closes the file. s may be nil.
func (s *Stat) Close() {
	if s != nil {
		_ = unix.Close(s.fd)
	}
}

// field takes its number from proc_pid_stat(5).
func (s *Stat) field(wanted int) int {
	var buffer [1024]byte
	n, _ := unix.Pread(s.fd, buffer[:], 0)
	text, number := buffer[:max(n, 0)], 2 // the second is the name, which may hold anything
	for value := range bytes.FieldsSeq(text[bytes.LastIndexByte(text, ')')+1:]) {
		if number++; number == wanted {
			n, _ := strconv.Atoi(string(value))
			return n
		}
	}
	return -1
}

// CPU is where the thread last ran.
func (s *Stat) CPU() int { return s.field(39) }

func (t Thread) flags() int {
	stat := t.Stat()
	defer stat.Close()
	return max(stat.field(9), 0)
}

// Exiting reports whether the thread is past the reach of signals.
func (t Thread) Exiting() bool { return t.flags()&exiting != 0 }

// Killed reports whether a signal is ending the thread.
func (t Thread) Killed() bool { return t.flags()&signaled != 0 }

// Holds reports whether the thread has a descriptor for an inode number, at that
// position. It sends no request to any file system.
func (t Thread) Holds(inode uint64, position int64) bool {
	paths, _ := filepath.Glob(t.path("fdinfo/*"))
	for _, path := range paths {
		info := values(path)
		// Before Linux 5.14 there is no inode number, and the position must do.
		if ino, ok := info["ino"]; info["pos"] == fmt.Sprint(position) && (!ok || ino == fmt.Sprint(inode)) {
			return true
		}
	}
	return false
}

// MayMap is false if the thread is known not to have an inode number mapped.
func (t Thread) MayMap(inode uint64) bool {
	maps, err := os.ReadFile(t.path("maps"))
	return err != nil || bytes.Contains(maps, fmt.Appendf(nil, " %d ", inode))
}

// Session lists the living processes of a session.
func Session(id int) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if session, err := unix.Getsid(pid); err == nil && session == id && !Thread(pid).isZombie() {
			pids = append(pids, pid)
		}
	}
	return pids
}

// isZombie is false for a process whose first thread has ended while others run.
func (t Thread) isZombie() bool {
	status := values(t.path("status"))
	return strings.HasPrefix(status["State"], "Z") && status["Threads"] == "1"
}
