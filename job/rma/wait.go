package rma

import (
	"context"
	"sync"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/internal/spin"
	"shmemfs/job/peer"
	"shmemfs/job/state"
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

// Stores by mmap or RDMA ring no bell, so the watcher must wake by itself to look for them.
// It naps for an eighth of the time waited so far, within these limits.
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

	err := block.Until(ctx, me.done)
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
	Segment peer.Ref
	Condition
}

const awaitWord rpc.Method[wordRequest, rpc.None] = "wait"

// Wait blocks until the condition holds, however the word was written.
func (f File) Wait(ctx context.Context, c Condition) error {
	if f.PE == f.engine.net.PE() {
		return f.engine.awaitOwnWord(ctx, f.Segment, c)
	}
	look := []heap.Op{{Kind: heap.Fetch, Width: c.Width, Offset: c.Offset}}
	if err := f.Apply(ctx, look); err != nil || c.holds(look[0].Result) {
		return err
	}
	_, err := peer.Call(ctx, f.engine.net, f.PE, awaitWord, wordRequest{f.Segment.Ref(), c})
	return err
}

func (e *Engine) answerWait(ctx context.Context, r wordRequest) (rpc.None, error) {
	segment, err := e.catalogue.Resolve(ctx, r.Segment)
	if err != nil {
		return rpc.None{}, err
	}
	return rpc.None{}, e.awaitOwnWord(ctx, segment, r.Condition)
}

func (e *Engine) awaitOwnWord(ctx context.Context, s *state.Segment, c Condition) error {
	if !c.Less && !c.Equal && !c.Greater {
		return errno.New(syscall.EINVAL, "the condition can never hold")
	}
	if s.IsLost() {
		return e.File(e.net.PE(), s).lostError()
	}
	look := []heap.Op{{Kind: heap.Fetch, Width: c.Width, Offset: c.Offset}}
	var failure error
	ready := func() bool {
		extent, err := s.Hold()
		if err == nil {
			err = extent.Memory.Apply(look)
			extent.Release()
		}
		failure = err
		return failure != nil || c.holds(look[0].Result)
	}
	if !spin.Until(e.net.Spin(), ready) {
		if err := e.watcher.await(ctx, true, ready); err != nil {
			return err
		}
	}
	return failure
}

// AwaitNote blocks until arrived, which looks in this PE's inbox, reports true.
// Calls of arrived never overlap, or outlast AwaitNote.
func (e *Engine) AwaitNote(ctx context.Context, arrived func() bool) error {
	if spin.Until(e.net.Spin(), arrived) {
		return nil
	}
	return e.watcher.await(ctx, false, arrived)
}
