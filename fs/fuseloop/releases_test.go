package fuseloop_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/internal/block"
)

func release(k *fusetest.Kernel) { fusetest.Send(k, fusetest.Release, fuse.ReleaseIn{}, nil) }

func timeAwait(ctx context.Context, k *fusetest.Kernel) time.Duration {
	start := time.Now()
	k.Loop.AwaitReleases(ctx)
	return time.Since(start)
}

// limit is when AwaitReleases gives up.
const limit = 500 * time.Millisecond

func TestAReleaseThatIsStillQueuedIsAwaited(t *testing.T) {
	var released atomic.Bool
	h := &handler{onRelease: func() {
		time.Sleep(20 * time.Millisecond)
		released.Store(true)
	}}
	k := start(t, h)
	resume := pause(t, k, h)
	read(k, 1, 1, 0, 8)
	read(k, 0, 1, 0, 8) // these two may be different threads, so they do not show that the queue has turned over
	read(k, 0, 1, 0, 8)
	release(k)
	time.AfterFunc(20*time.Millisecond, resume)
	k.Loop.AwaitReleases(t.Context())
	expect(t, "it has been handled", released.Load(), true)
}

func TestARequestAwaitsTheReleasesBeforeIt(t *testing.T) {
	var released atomic.Bool
	seen := make(chan bool, 1)
	h := &handler{onRelease: func() {
		time.Sleep(20 * time.Millisecond)
		released.Store(true)
	}}
	h.onWrite = func(ctx context.Context, _ []byte) error {
		h.loop.AwaitReleases(ctx)
		seen <- released.Load()
		return nil
	}
	k := start(t, h)
	release(k)
	write(k, 1, 0, "x")
	expect(t, "it had been handled", receive(t, seen), true)
}

func TestAnIdleLoopIsNotWaitedFor(t *testing.T) {
	k := start(t, &handler{})
	for range 100 {
		if took := timeAwait(t.Context(), k); took >= limit {
			t.Fatalf("it took %v", took)
		}
	}
}

func TestAQueueThatIsNeverEmptyIsNotWaitedOut(t *testing.T) {
	h := &handler{}
	k := start(t, h)
	next := func() { fusetest.Send(k, fusetest.GetAttr, fuse.GetAttrIn{InHeader: fusetest.From(7, 2)}, nil) }
	var done atomic.Bool
	h.onGetAttr.Store(new(func() {
		if !done.Load() {
			next()
			time.Sleep(time.Millisecond)
		}
	}))
	next()
	took := timeAwait(t.Context(), k)
	done.Store(true)
	if took >= limit {
		t.Errorf("it took %v", took)
	}
}

func TestAStuckReleaseIsAwaitedOnlyForAWhile(t *testing.T) {
	t.Parallel()
	h := &handler{}
	h.onRelease = func() { _ = block.Until(h.loop.Life(), nil) }
	k := start(t, h)
	release(k)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if took := timeAwait(ended, k); took >= limit {
		t.Errorf("with a context that had ended, it took %v", took)
	}
	if took := timeAwait(t.Context(), k); took < limit/5 || took > 4*limit {
		t.Errorf("it took %v, want about %v", took, limit)
	}
}
