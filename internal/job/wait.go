package job

import (
	"context"
	"sync"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/spin"
	"shmemfs/keyxchg/rpc"
)

// watcher blocks goroutines until something in this PE's memory is as they want
// it. One thread sleeps on the inbox's bell for all of them.
type watcher struct {
	inbox   *heap.Inbox
	running sync.WaitGroup

	mu       sync.Mutex
	waiters  map[*waiter]bool
	watching bool
}

type waiter struct {
	ready  func() bool
	silent bool
	since  time.Time
	done   chan struct{}
}

// Stores by mmap or RDMA ring no bell, so they are looked for: often at first, then
// at an eighth of the time waited so far.
const (
	shortestNap = 50 * time.Microsecond
	longestNap  = 10 * time.Millisecond
)

// await returns once ready has reported true. Calls of ready never overlap or outlast it.
// silent says that what it waits for may come without the bell.
func (w *watcher) await(ctx context.Context, silent bool, ready func() bool) error {
	me := &waiter{ready, silent, time.Now(), make(chan struct{})}
	w.mu.Lock()
	if !w.watching {
		w.watching, w.waiters = true, map[*waiter]bool{}
		w.running.Go(w.watch)
	}
	w.waiters[me] = true
	w.mu.Unlock()
	w.inbox.Ring()

	err := await(ctx, me.done)
	if err == nil {
		return nil
	}
	defer w.inbox.Ring()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.waiters[me] {
		return nil
	}
	delete(w.waiters, me)
	return err
}

func (w *watcher) watch() {
	for {
		w.inbox.Arm()
		nap, more := w.check()
		if !more {
			return
		}
		w.inbox.Sleep(nap)
	}
}

func (w *watcher) check() (nap time.Duration, more bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	nap, now := time.Second, time.Now()
	for waiter := range w.waiters {
		if waiter.ready() {
			delete(w.waiters, waiter)
			close(waiter.done)
		} else if waiter.silent {
			nap = min(nap, shortestNap+now.Sub(waiter.since)/8, longestNap)
		}
	}
	w.watching = len(w.waiters) > 0
	return nap, w.watching
}

// Condition compares a word with a value.
type Condition struct {
	Offset int64
	Width  uint32
	Signed bool
	Value  uint64
	// It holds if the word is less than, equal to or greater than the value, as these say.
	Less, Equal, Greater bool
}

func (c Condition) holds(word uint64) bool {
	shift := 64 - 8*c.Width
	word, value := word<<shift, c.Value<<shift
	if c.Signed {
		word, value = word^1<<63, value^1<<63
	}
	return c.Less && word < value || c.Equal && word == value || c.Greater && word > value
}

type wordRequest struct {
	Segment ref
	Condition
}

const awaitWord rpc.Method[wordRequest, rpc.None] = "wait"

// Wait blocks until the condition holds, however the word was written.
func (f File) Wait(ctx context.Context, c Condition) error {
	if f.PE == f.job.PE() {
		return f.job.awaitOwnWord(ctx, f.Segment, c)
	}
	look := []heap.Op{{Kind: heap.Fetch, Width: c.Width, Offset: c.Offset}}
	if err := f.Apply(ctx, look); err != nil || c.holds(look[0].Result) {
		return err
	}
	_, err := call(ctx, f.job, f.PE, awaitWord, wordRequest{f.Segment.ref(), c})
	return err
}

func (j *Job) awaitWord(ctx context.Context, r wordRequest) (rpc.None, error) {
	segment, err := j.resolve(ctx, r.Segment)
	if err != nil {
		return rpc.None{}, err
	}
	return rpc.None{}, j.awaitOwnWord(ctx, segment, r.Condition)
}

func (j *Job) awaitOwnWord(ctx context.Context, s *Segment, c Condition) error {
	if !c.Less && !c.Equal && !c.Greater {
		return errno.New(syscall.EINVAL, "the condition can never hold")
	}
	look := []heap.Op{{Kind: heap.Fetch, Width: c.Width, Offset: c.Offset}}
	var failure error
	ready := func() bool {
		var e *extent
		if e, failure = s.hold(); failure == nil {
			failure = e.memory.Apply(look)
			e.release()
		}
		return failure != nil || c.holds(look[0].Result)
	}
	if !spin.Until(j.config.Spin, ready) {
		if err := j.watcher.await(ctx, true, ready); err != nil {
			return err
		}
	}
	return failure
}
