package rma

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/parallel"
	"shmemfs/job/peer"
	"shmemfs/job/rma/locks"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

// This file is the side of locking that the file's PE runs. A lock lives there, and lasts
// no longer than its holder's link to that PE. lock.go is the holder's side.

const (
	setLock      rpc.Method[lockRequest, rpc.None]   = "lock"
	testLock     rpc.Method[lockRequest, locks.Lock] = "test-lock"
	finishCloses rpc.Method[rpc.None, rpc.None]      = "finish-closes"
)

type lockRequest struct {
	Segment      peer.Ref
	Lock         locks.Lock
	Wait         bool
	ForBroadcast bool // these locks order broadcasts, and never meet those of users
}

type lockedFile struct {
	segment      *state.Segment
	forBroadcast bool
}

// lockTables has a table for each of this PE's files that has ever been locked.
type lockTables struct {
	awaitCloses atomic.Pointer[func(context.Context)]

	mu     sync.Mutex
	byFile map[lockedFile]*locks.Table
}

func (ts *lockTables) of(file lockedFile) *locks.Table {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	table := ts.byFile[file]
	if table == nil {
		table = new(locks.Table)
		ts.byFile[file] = table
		context.AfterFunc(file.segment.Life(), func() {
			table.Close(heap.ErrStale)
			ts.mu.Lock()
			defer ts.mu.Unlock()
			delete(ts.byFile, file)
		})
	}
	return table
}

// forget ends a PE's locks. It runs once nothing of that PE's link can land, so that no
// put made under a lock lands under the next holder's.
func (ts *lockTables) forget(pe int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, table := range ts.byFile {
		table.Forget(pe)
	}
}

// LockTable gives the users' locks on this PE's part of a segment, or nil if it has never had one.
func (e *Engine) LockTable(s *state.Segment) *locks.Table {
	e.tables.mu.Lock()
	defer e.tables.mu.Unlock()
	return e.tables.byFile[lockedFile{segment: s}]
}

func (e *Engine) tableFor(ctx context.Context, r lockRequest) (*locks.Table, error) {
	s, err := e.catalogue.Resolve(ctx, r.Segment)
	if err != nil {
		return nil, err
	}
	return e.tables.of(lockedFile{s, r.ForBroadcast}), nil
}

func (e *Engine) setLock(ctx context.Context, r lockRequest) (rpc.None, error) {
	r.Lock.PE = peer.Caller(ctx)
	return rpc.None{}, e.setOwnLock(ctx, r)
}

func (e *Engine) setOwnLock(ctx context.Context, r lockRequest) error {
	table, err := e.tableFor(ctx, r)
	if err != nil {
		return err
	}
	err = table.Set(ctx, r.Lock, r.Wait)
	if errors.Is(err, syscall.EAGAIN) {
		e.letClosesFinish(ctx, table.Blockers(r.Lock))
		err = table.Set(ctx, r.Lock, r.Wait)
	}
	return err
}

func (e *Engine) testLock(ctx context.Context, r lockRequest) (locks.Lock, error) {
	table, err := e.tableFor(ctx, r)
	if err != nil {
		return locks.Lock{}, err
	}
	r.Lock.PE = peer.Caller(ctx)
	e.letClosesFinish(ctx, table.Blockers(r.Lock))
	return table.Test(r.Lock), nil
}

// letClosesFinish comes before saying that a lock is held. close(2) returns before the kernel
// tells the daemon that the file's last descriptor has gone, yet a program that has closed the
// file may tell another PE at once that the lock is free. So the holders' PEs catch up first.
func (e *Engine) letClosesFinish(ctx context.Context, holders []int) {
	const patience = time.Second // a silent PE's lock still counts as held
	if len(holders) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_ = parallel.Each(len(holders), func(i int) error {
		_, err := peer.Call(ctx, e.net, holders[i], finishCloses, rpc.None{})
		return err
	})
}

// AwaitClosesWith sets the function that blocks until each file that this PE's processes
// have closed has had its Locks released.
func (e *Engine) AwaitClosesWith(await func(context.Context)) { e.tables.awaitCloses.Store(&await) }

func (e *Engine) finishCloses(ctx context.Context, _ rpc.None) (rpc.None, error) {
	if await := e.tables.awaitCloses.Load(); await != nil {
		(*await)(ctx)
	}
	return rpc.None{}, nil
}
