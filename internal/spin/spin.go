// Package spin polls briefly before a caller sleeps. Waking a sleeping thread
// costs more than a whole small transfer, so every wait on the data path starts here.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

var (
	polling atomic.Int32
	cpus    = int32(runtime.NumCPU())
)

// Until calls done until it reports true or the budget has passed. It calls
// done at least once, and offers the CPU to other threads between calls.
func Until(budget time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	if budget <= 0 {
		return false
	}
	defer polling.Add(-1)
	if polling.Add(1) > cpus {
		return false // with more pollers than CPUs, they would only yield to each other
	}
	for start := time.Now(); time.Since(start) < budget; {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		if done() {
			return true
		}
	}
	return false
}
