package supervise

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"shmemfs/internal/proc"
)

// grace is how long a process has between SIGTERM and SIGKILL.
const grace = 2 * time.Second

// endProcesses ends the processes that list gives, and reports whether all have gone. With
// ask it sends SIGTERM first; without, they have had a signal already.
func endProcesses(list func() []int, ask bool) bool {
	const patience = 5 * time.Second
	for start := time.Now(); time.Since(start) < patience; ask = false {
		pids := list()
		if len(pids) == 0 {
			return true
		}
		for _, pid := range pids {
			if time.Since(start) > grace {
				_ = unix.Kill(pid, unix.SIGKILL)
			} else if ask {
				_ = unix.Kill(pid, unix.SIGTERM)
				_ = unix.Kill(pid, unix.SIGCONT)
			}
		}
		time.Sleep(time.Millisecond + time.Since(start)/4)
	}
	return false
}

// session lists the living processes of a PE's session, other than the PE's own.
func session(leader int) []int {
	return slices.DeleteFunc(proc.Session(leader), func(pid int) bool { return pid == leader })
}

// adoptOrphans makes this process the parent of each descendant whose own parent ends. Then descendants
// finds even one that has left the session, which would otherwise go on writing after a restart.
func adoptOrphans() error { return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// descendants lists the living processes below this one.
func descendants() []int {
	all, _ := procfs.AllProcs()
	children, dead := map[int][]int{}, map[int]bool{}
	for _, p := range all {
		if stat, err := p.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], p.PID)
			dead[p.PID] = stat.State == "Z" && stat.NumThreads == 1
		}
	}
	found := children[os.Getpid()]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return slices.DeleteFunc(found, func(pid int) bool { return dead[pid] })
}

// reapUntil waits for a child to end. It also reaps the adopted orphans that end meanwhile.
func reapUntil(pid int) unix.WaitStatus {
	for {
		var status unix.WaitStatus
		reaped, err := unix.Wait4(-1, &status, 0, nil)
		if reaped == pid {
			return status
		} else if err != nil && !errors.Is(err, unix.EINTR) {
			return StatusFailed << 8 // only if another goroutine had reaped it
		}
	}
}
