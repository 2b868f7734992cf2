package proc

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"shmemfs/internal/proc/proctest"
)

func TestUrgencyOfEachKindOfSignal(t *testing.T) {
	for signal, want := range map[unix.Signal]Urgency{
		unix.SIGWINCH: Calm, unix.SIGTSTP: Calm, unix.SIGALRM: Signalled, unix.SIGINT: Terminating, unix.SIGTERM: Terminating,
		unix.SIGKILL: Dying, unix.SIGQUIT: Dying, unix.SIGUSR1: Dying, // the last two have no handler
	} {
		pid := proctest.Stopped(t)
		proctest.Signal(t, pid, signal)
		if got, visible := Thread(pid).Urgency(); got != want || !visible {
			t.Errorf("%v: got urgency %d, visible %t; want %d", signal, got, visible, want)
		}
	}
	if got, visible := Thread(0).Urgency(); got != Calm || visible {
		t.Errorf("thread 0: got urgency %d, visible %t", got, visible)
	}
}

func TestAKilledProcessLeavesItsSession(t *testing.T) {
	pid := proctest.Stopped(t)
	if got := Session(pid); !slices.Equal(got, []int{pid}) || Thread(pid).Killed() || Thread(pid).Exiting() {
		t.Errorf("the session of the living process %d has %v", pid, got)
	}
	proctest.Signal(t, pid, unix.SIGKILL)
	if got := Session(pid); len(got) != 0 || !Thread(pid).Killed() || !Thread(pid).Exiting() {
		t.Errorf("the session of the killed process %d has %v", pid, got)
	}
}

func TestDescriptorsAndMappings(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	must(err)
	_, err = file.WriteString("12345")
	must(err)
	var info unix.Stat_t
	must(unix.Fstat(int(file.Fd()), &info))
	me := Thread(os.Getpid())
	if !me.Holds(info.Ino, 5) || me.Holds(info.Ino, 4) || me.MayMap(info.Ino) {
		t.Error("wrong about a file that is open at 5 and not mapped")
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, 5, unix.PROT_READ, unix.MAP_PRIVATE)
	must(err)
	must(file.Close())
	if me.Holds(info.Ino, 5) || !me.MayMap(info.Ino) {
		t.Error("wrong about a file that is mapped and closed")
	}
	must(unix.Munmap(memory))
}

func TestCPUAllocatesNothing(t *testing.T) {
	runtime.LockOSThread() // for good, so that the pinned thread ends with the test
	var allowed, only unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	last := 1023
	for !allowed.IsSet(last) {
		last--
	}
	only.Set(last)
	if err := unix.SchedSetaffinity(0, &only); err != nil {
		t.Fatal(err)
	}
	stat, got := Thread(unix.Gettid()).Stat(), -1
	defer stat.Close()
	if allocations := testing.AllocsPerRun(10, func() { got = stat.CPU() }); got != last || allocations != 0 {
		t.Errorf("got CPU %d with %v allocations, want CPU %d", got, allocations, last)
	}
}
