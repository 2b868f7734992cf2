package fuseloop

import (
	"runtime"

	"golang.org/x/sys/unix"

	"shmemfs/internal/proc"
)

// cpuFollower keeps a polling worker on the CPU of a client that sends one request after
// another. That CPU is free while the client waits, and switching between the two threads
// there costs a fraction of waking another CPU. The scheduler cannot see that they alternate.
type cpuFollower struct {
	client   proc.Thread
	stat     *proc.Stat
	requests int // since the last look at the client's CPU
	interval int // how many requests pass between looks
}

// A look costs about as much as half a request. Looks grow rare while the client keeps
// moving away, as it does when there are idle CPUs and it is not pinned.
const shortestInterval, longestInterval = 32, 8192

func (f *cpuFollower) follow(client proc.Thread) {
	if client != f.client {
		f.stat.Close()
		*f = cpuFollower{client: client, interval: shortestInterval}
	}
	f.requests++
	if f.requests < f.interval || client == 0 {
		return
	}
	f.requests = 0
	if f.stat == nil {
		f.stat = client.Stat()
	}
	cpu := f.stat.CPU()
	if cpu == currentCPU() {
		f.interval = shortestInterval
		return
	}
	f.interval = min(f.interval+f.interval/2, longestInterval)
	moveTo(cpu)
}

// moveTo moves this thread to a CPU without pinning it there. It is only a hint, so errors are ignored.
func moveTo(cpu int) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, only unix.CPUSet
	if cpu >= 0 && unix.SchedGetaffinity(0, &allowed) == nil && allowed.IsSet(cpu) {
		only.Set(cpu)
		_ = unix.SchedSetaffinity(0, &only)
		_ = unix.SchedSetaffinity(0, &allowed)
	}
}
