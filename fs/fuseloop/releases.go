package fuseloop

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/internal/spin"
)

// longestRelease is the longest that one RELEASE, perhaps to a silent PE, holds others up.
const longestRelease = 500 * time.Millisecond

// AwaitReleases blocks until the RELEASE of every close(2) that has already returned has been
// handled, even one that is still in the kernel's queue. It gives up after about 500 ms, or when ctx ends.
//
// close(2) does not wait for RELEASE, yet a script counts on its lock being free once close
// has returned. So call this before refusing a lock.
func (l *Loop) AwaitReleases(ctx context.Context) {
	// The kernel's queue is in order, so what came before a request has been read before it.
	if callOf(ctx) == nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, longestRelease)
		defer cancel()
		select {
		case <-l.backlog.whenRead():
		case <-ctx.Done():
		case <-l.life.Done():
		}
	}
	l.releases.wait(ctx)
}

// releases is the RELEASE requests that have been read and not yet handled.
type releases struct {
	count atomic.Int32

	mu        sync.Mutex
	deadlines map[chan struct{}]time.Time // by a channel that is closed when the release is done
}

func (r *releases) begin() (end func()) {
	done := make(chan struct{})
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.deadlines == nil {
		r.deadlines = map[chan struct{}]time.Time{}
	}
	r.deadlines[done] = time.Now().Add(longestRelease)
	r.count.Add(1)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.deadlines, done)
		r.count.Add(-1)
		close(done)
	}
}

func (r *releases) wait(ctx context.Context) {
	if r.count.Load() == 0 {
		return
	}
	r.mu.Lock()
	deadlines := maps.Clone(r.deadlines)
	r.mu.Unlock()
	for done, deadline := range deadlines {
		select {
		case <-done:
		case <-time.After(time.Until(deadline)):
		case <-ctx.Done():
			return
		}
	}
}

// backlog tells a waiter when the requests that were in the kernel's queue have all been read.
//
// The kernel does not say how long its queue is. But the backlog has been read once the queue
// is empty, or, on a mount so busy that it never is, once some thread's second request has come:
// the thread sent that only when its first was answered, which was after the wait began.
type backlog struct {
	awaited atomic.Bool

	mu     sync.Mutex
	event  int           // an eventfd that is readable while awaited, to wake a worker; -1 once closed
	queued chan struct{} // for the waiters that the reader has not noticed yet

	// Only the reader uses these.
	current chan struct{}
	callers map[uint32]bool // the threads seen since the reader noticed current
}

// whenRead returns a channel that is closed when all that is in the queue now has been read.
func (b *backlog) whenRead() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.queued == nil {
		b.queued = make(chan struct{})
		b.awaited.Store(true)
		raise(b.event)
	}
	return b.queued
}

// read reads one request, without polling, while somebody waits. Only the reader may call it.
func (b *backlog) read(device int, buffer []byte) (int, syscall.Errno) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current == nil {
		b.current, b.queued, b.callers = b.queued, nil, map[uint32]bool{}
	}
	n, code := spin.Read(device, buffer, 0)
	if code == syscall.EAGAIN || code == 0 && n > 0 && b.isSecondRequest(buffer) {
		close(b.current)
		b.current, b.callers = nil, nil
		if b.queued == nil {
			b.awaited.Store(false)
			lower(b.event)
		}
	}
	return n, code
}

// isSecondRequest counts only the requests whose caller waits for the reply.
func (b *backlog) isSecondRequest(request []byte) bool {
	header := view[fuse.InHeader](request)
	switch header.Opcode {
	case opRead:
		if FillsCache(view[fuse.ReadIn](request)) {
			return false
		}
	case opWrite, opLookup, opGetAttr, opOpen, opSetLock, opAwaitLock:
	default:
		return false
	}
	seen := b.callers[header.Pid]
	b.callers[header.Pid] = header.Pid != 0 // 0 stands for every thread of another PID namespace
	return seen
}

// forgetEvent keeps a late waiter from writing to a descriptor that has been closed.
func (b *backlog) forgetEvent() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.event = -1
}
