// Package proc asks /proc about other processes, such as the one behind a FUSE request.
// None of its calls sends a request to the file systems that those processes use.
package proc

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Thread is a thread id. FUSE gives 0 for a thread in another PID namespace.
type Thread uint32

func (t Thread) path(name string) string { return fmt.Sprintf("/proc/%d/task/%[1]d/%s", t, name) }

func (t Thread) open() (procfs.Proc, error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return procfs.Proc{}, err
	}
	return fs.Thread(int(t), int(t))
}

// These are PF_EXITING and PF_SIGNALED, among the kernel's flags for a task.
const (
	exitingFlag  = 0x4
	signaledFlag = 0x400
)

func (t Thread) hasFlag(flag uint) bool {
	thread, err := t.open()
	if err != nil {
		return false
	}
	stat, err := thread.Stat()
	return err == nil && stat.Flags&flag != 0
}

// Exiting reports whether the thread is past the reach of signals.
func (t Thread) Exiting() bool { return t.hasFlag(exitingFlag) }

// Killed reports whether a signal is ending the thread.
func (t Thread) Killed() bool { return t.hasFlag(signaledFlag) }

// Holds reports whether the thread has a descriptor for an inode number, at that position.
func (t Thread) Holds(inode uint64, position int64) bool {
	thread, err := t.open()
	if err != nil {
		return false
	}
	descriptors, _ := thread.FileDescriptorsInfo()
	return slices.ContainsFunc(descriptors, func(info procfs.ProcFDInfo) bool {
		// Before Linux 5.14 there is no inode number, and the position must do.
		return info.Pos == strconv.FormatInt(position, 10) && (info.Ino == "" || info.Ino == strconv.FormatUint(inode, 10))
	})
}

// MayMap is false if the thread is known not to have an inode number mapped.
func (t Thread) MayMap(inode uint64) bool {
	thread, err := t.open()
	if err != nil {
		return true
	}
	mappings, err := thread.ProcMaps()
	return err != nil || slices.ContainsFunc(mappings, func(m *procfs.ProcMap) bool { return m.Inode == inode })
}

// Session lists the living processes of a session.
func Session(id int) (pids []int) {
	processes, _ := procfs.AllProcs()
	for _, process := range processes {
		// Asking the kernel first spares reading a file for every process of the host.
		if session, err := unix.Getsid(process.PID); err == nil && session == id && !isZombie(process) {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

// isZombie is false for a process whose first thread has ended while others run.
func isZombie(process procfs.Proc) bool {
	stat, err := process.Stat()
	return err == nil && stat.State == "Z" && stat.NumThreads == 1
}
