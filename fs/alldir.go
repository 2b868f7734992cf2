package fs

import (
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// The kernel holds a directory's lock through each request that may change it, and processes
// that wait for that lock cannot be killed. So when a request in all/ has to wait for other
// PEs, the name "all" is given a substitute inode, with a lock of its own. When nothing waits
// any more, it gets its usual inode back, and with that the processes whose working directory it is.

// substituteAfter is how long a request may hold the lock before others are kept out of its way.
const substituteAfter = 100 * time.Millisecond

// allDirs says which inode stands for all/. Substitutes are numbered from 1, in their node's pe.
type allDirs struct {
	mu            sync.Mutex
	current, last int
	waiting       int
}

// substitute changes the reply to a lookup of "all", if its usual inode is not to be used.
func (a *allDirs) substitute(out *fuse.EntryOut) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.current != 0 {
		out.NodeId = uint64(a.current)<<8 | uint64(allDir)
		out.SetEntryTimeout(0)
	}
}

// occupy is for a request that may wait while the kernel holds the lock of dir.
func (t *tree) occupy(dir node) (release func()) {
	if dir.kind != allDir {
		return func() {}
	}
	a := &t.allDirs
	counted := make(chan struct{})
	timer := time.AfterFunc(substituteAfter, func() {
		a.mu.Lock()
		a.waiting++
		if a.current == dir.pe {
			a.last++
			a.current = a.last
		}
		a.mu.Unlock()
		close(counted)
		if dir.pe == 0 { // The kernel keeps no substitute's entry.
			t.loop.ForgetEntry(uint64(rootDir), "all")
		}
	})
	return func() {
		if timer.Stop() {
			return
		}
		<-counted
		a.mu.Lock()
		defer a.mu.Unlock()
		a.waiting--
		if a.waiting == 0 {
			a.current = 0
		}
	}
}
