package rma_test

import (
	"context"
	"errors"
	"math"
	"syscall"
	"testing"

	"shmemfs/job/jobtest"
	"shmemfs/job/rma"
	"shmemfs/job/rma/locks"
)

const process = 7

func ranged(mode locks.Mode, start, end uint64) locks.Lock {
	return locks.Lock{Owner: locks.Owner{ID: process}, Mode: mode, Start: start, End: end}
}

func whole(mode locks.Mode) locks.Lock {
	return locks.Lock{Owner: locks.Owner{ID: 1, Flock: true}, Mode: mode, End: math.MaxInt64}
}

func TestEveryWayOfReleasingWaitsForPipelinedPuts(t *testing.T) {
	for name, c := range map[string]struct {
		lock    func(locks.Mode) locks.Lock
		release func(context.Context, *rma.Locks) error
	}{
		"unlock":     {whole, func(ctx context.Context, l *rma.Locks) error { return l.Set(ctx, whole(locks.Unlocked), false) }},
		"downgrade":  {whole, func(ctx context.Context, l *rma.Locks) error { return l.Set(ctx, whole(locks.Shared), false) }},
		"last close": {whole, func(_ context.Context, l *rma.Locks) error { l.Release(); return nil }},
		"close": {
			func(mode locks.Mode) locks.Lock { return ranged(mode, 0, 9) },
			func(ctx context.Context, l *rma.Locks) error { l.Close(ctx, process); return nil },
		},
	} {
		t.Run(name, func(t *testing.T) {
			pes := jobtest.Start(t, 3, heapSize)
			mine, next := pes[0].Heap(2).NewLocks(), pes[1].Heap(2).NewLocks()
			must(t, mine.Set(t.Context(), c.lock(locks.Exclusive), false))
			caught, resume := pes[0].Stall(t, 0)
			must(t, pes[0].Heap(1).Pipe().Write(t.Context(), []byte{1}, 0))
			<-caught
			released := background(func() error { return c.release(t.Context(), mine) })
			take := func(ctx context.Context) error { return next.Set(ctx, c.lock(locks.Shared), true) }
			mustWait(t, "the next holder", take)
			resume()
			must(t, take(t.Context()))
			must(t, <-released)
			seen := []byte{0}
			must(t, pes[1].Heap(1).Get(t.Context(), seen, 0))
			if seen[0] != 1 {
				t.Error("the next holder saw the old byte")
			}
		})
	}
}

func TestALossSticksToItsOwnerUntilItIsUnlocked(t *testing.T) {
	pes := jobtest.Start(t, 2, heapSize)
	file := pes[0].Heap(1)
	free, flocked, twoRanges := file.NewLocks(), file.NewLocks(), file.NewLocks()
	set := func(l *rma.Locks, lock locks.Lock) error { return l.Set(t.Context(), lock, false) }
	must(t, errors.Join(set(free, ranged(locks.Exclusive, 100, 107)), set(free, ranged(locks.Unlocked, 100, 107)),
		set(flocked, whole(locks.Exclusive)), set(flocked, ranged(locks.Exclusive, 200, 207)), set(flocked, ranged(locks.Unlocked, 0, math.MaxInt64)),
		set(twoRanges, ranged(locks.Exclusive, 0, 7)), set(twoRanges, ranged(locks.Shared, 16, 23))))
	_ = pes[0].Peers.LiveLink(1).Check(syscall.EHOSTDOWN)

	use := func(l *rma.Locks) error { return file.Under(l).Write(t.Context(), []byte{1}, 0) }
	for _, step := range []struct {
		what string
		err  error
		lost bool
	}{
		{"a descriptor that held nothing", use(free), false},
		{"the flock's descriptor", use(flocked), true},
		{"taking the flock again", set(flocked, whole(locks.Exclusive)), true},
		{"another range of the same owner", set(free, ranged(locks.Exclusive, 400, 407)), true},
		{"unlocking bytes that were not held", set(twoRanges, ranged(locks.Unlocked, 8, 15)), false},
		{"unlocking one range", set(twoRanges, ranged(locks.Unlocked, 0, 7)), true},
		{"the descriptor of the other range", use(twoRanges), true},
		{"unlocking that through another descriptor", set(free, ranged(locks.Unlocked, 16, 23)), true},
		{"its descriptor after that", use(twoRanges), false},
		{"a new range after that", set(twoRanges, ranged(locks.Exclusive, 0, 7)), false},
		{"the flock's descriptor still", use(flocked), true},
	} {
		if step.lost && !errors.Is(step.err, syscall.EHOSTDOWN) || !step.lost && step.err != nil {
			t.Errorf("%s gave %v", step.what, step.err)
		}
	}
}

func TestALockIsNotRefusedOverAFileThatWasClosed(t *testing.T) {
	pes := jobtest.Start(t, 3, heapSize)
	closed, next := pes[1].Heap(0).NewLocks(), pes[2].Heap(0).NewLocks()
	must(t, closed.Set(t.Context(), whole(locks.Exclusive), false))
	if err := next.Set(t.Context(), whole(locks.Exclusive), false); !errors.Is(err, syscall.EAGAIN) {
		t.Errorf("while it was open, got %v", err)
	}
	pes[1].RMA.AwaitClosesWith(func(context.Context) { closed.Release() })
	must(t, next.Set(t.Context(), whole(locks.Exclusive), false))
}

func TestAReleaseDoesNotEndTheLockOfANewFileWithTheSameOwner(t *testing.T) {
	pes := jobtest.Start(t, 2, heapSize)
	closed, reopened, rival := pes[0].Heap(1).NewLocks(), pes[0].Heap(1).NewLocks(), pes[1].Heap(1).NewLocks()
	lock := ranged(locks.Exclusive, 0, 7)
	must(t, closed.Set(t.Context(), lock, false))
	closed.BeginRelease()
	take := func(ctx context.Context) error { return reopened.Set(ctx, lock, true) }
	mustWait(t, "the new file's lock", take)
	closed.Release()
	must(t, take(t.Context()))
	if err := rival.Set(t.Context(), lock, false); !errors.Is(err, syscall.EAGAIN) {
		t.Errorf("another PE asked for the lock and got %v", err)
	}
}
