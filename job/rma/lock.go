package rma

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"syscall"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/peer"
	"shmemfs/job/rma/locks"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

// Locks is the locks that were taken through one open file description.
//
// A lock is lost when the link that it was taken over ends. From then on, access through the
// description fails, and so does each new lock of the same owner, until the owner has unlocked
// the lost bytes or closed the file. An owner is a process for fcntl locks, and the description
// itself for flock and open-file locks.
type Locks struct {
	file   File // whose PE keeps the locks
	fence  *Fence
	owners atomic.Int32 // len(byOwner)

	byOwner map[locks.Owner]*holding // guarded by holdings.mu
	leaving []locks.Owner            // whose locks Release is to end; only its goroutine uses this
}

// holding is the bytes that one owner has locked through one description.
type holding struct {
	link   *peer.Link // nil for a file of this PE's own, whose locks cannot be lost
	ranges ranges
}

func (h *holding) lost() error {
	if h.link == nil || h.link.Err() == nil {
		return nil
	}
	return errno.New(syscall.EHOSTDOWN, "the lock was lost: %v", h.link.Err())
}

// holdings finds an owner's locks on a file, whichever descriptions they were taken through.
type holdings struct {
	mu      sync.Mutex
	byOwner map[ownerKey]map[*Locks]*holding
	// leaving has the owners whose description is being released, each with a channel that is closed after that.
	leaving map[ownerKey]chan struct{}
}

type ownerKey struct {
	pe      int
	segment *state.Segment
	owner   locks.Owner
}

// NewLocks starts the locks of a description of the file, which has none yet.
func (f File) NewLocks() *Locks { return &Locks{file: f, fence: f.engine.NewFence()} }

// Under returns the file, with every access failing while one of the locks is lost.
func (f File) Under(l *Locks) File {
	f.locks = l
	return f
}

func (l *Locks) holdsAny() bool { return l != nil && l.owners.Load() > 0 }

func (l *Locks) key(owner locks.Owner) ownerKey { return ownerKey{l.file.PE, l.file.Segment, owner} }

// Check fails while one of the locks is lost. l may be nil.
func (l *Locks) Check() error {
	if !l.holdsAny() {
		return nil
	}
	all := &l.file.engine.holdings
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, h := range l.byOwner {
		if err := h.lost(); err != nil {
			return err
		}
	}
	return nil
}

// standing says whether an owner holds any lock on the file, and fails if one is lost.
func (l *Locks) standing(owner locks.Owner) (holds bool, _ error) {
	all := &l.file.engine.holdings
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, h := range all.byOwner[l.key(owner)] {
		if err := h.lost(); err != nil {
			return true, err
		}
		holds = true
	}
	return holds, nil
}

// record notes a lock that was granted over link.
func (l *Locks) record(link *peer.Link, lock locks.Lock) {
	all, key := &l.file.engine.holdings, l.key(lock.Owner)
	all.mu.Lock()
	defer all.mu.Unlock()
	h := l.byOwner[lock.Owner]
	if h == nil {
		if l.byOwner == nil {
			l.byOwner = map[locks.Owner]*holding{}
		}
		if all.byOwner[key] == nil {
			all.byOwner[key] = map[*Locks]*holding{}
		}
		h = &holding{link: link}
		l.byOwner[lock.Owner], all.byOwner[key][l] = h, h
		l.owners.Add(1)
	}
	h.ranges.add(lock.Start, lock.End)
}

// erase notes that an owner no longer holds a range. It fails if any of that had been lost.
func (l *Locks) erase(lock locks.Lock) (loss error) {
	all, key := &l.file.engine.holdings, l.key(lock.Owner)
	all.mu.Lock()
	defer all.mu.Unlock()
	for through, h := range all.byOwner[key] {
		if h.ranges.remove(lock.Start, lock.End) {
			loss = cmp.Or(loss, h.lost())
		}
		if len(h.ranges) == 0 {
			delete(all.byOwner[key], through)
			delete(through.byOwner, lock.Owner)
			through.owners.Add(-1)
		}
	}
	if len(all.byOwner[key]) == 0 {
		delete(all.byOwner, key)
	}
	return loss
}

// Set takes, changes or removes a lock. If it would have to wait and may not, it fails with EAGAIN.
func (l *Locks) Set(ctx context.Context, lock locks.Lock, wait bool) error {
	f := l.file
	if err := l.awaitRelease(ctx, lock.Owner); err != nil {
		return err
	}
	holds, loss := l.standing(lock.Owner)
	if loss != nil && lock.Mode != locks.Unlocked {
		return loss
	}
	// An owner that holds a lock may be giving up some of it, and the next holder must see
	// what was put under it, to whichever PE.
	earlier := f.PE
	if holds {
		earlier = EveryPE
	}
	if err := f.engine.order.backlog(earlier).wait(ctx); err != nil {
		return err
	}
	if lock.Mode == locks.Unlocked {
		return cmp.Or(l.unlock(ctx, lock), l.fence.takeLoss())
	}
	link, err := f.link(ctx)
	if err != nil {
		return err
	}
	if _, loss := l.standing(lock.Owner); loss != nil { // the link may be a new one
		return loss
	}
	err = f.requestLock(ctx, link, lockRequest{Segment: f.Segment.Ref(), Lock: lock, Wait: wait}, func() { l.takeBack(link, lock) })
	if err == nil {
		l.record(link, lock)
	}
	return err
}

func (l *Locks) unlock(ctx context.Context, lock locks.Lock) error {
	f := l.file
	link := f.engine.net.LiveLink(f.PE)
	loss := l.erase(lock)
	if link == nil && f.PE != f.engine.net.PE() { // with no link, this PE has no lock there
		return loss
	}
	return cmp.Or(loss, f.requestLock(ctx, link, lockRequest{Segment: f.Segment.Ref(), Lock: lock}, nil))
}

// takeBack unlocks what a grant that came too late added to its owner's locks.
func (l *Locks) takeBack(link *peer.Link, lock locks.Lock) {
	e, added := l.file.engine, ranges{{lock.Start, lock.End}}
	e.holdings.mu.Lock()
	for _, h := range e.holdings.byOwner[l.key(lock.Owner)] {
		for _, r := range h.ranges {
			added.remove(r.start, r.end)
		}
	}
	e.holdings.mu.Unlock()
	for _, r := range added {
		_ = e.sendLock(e.net.Life(), link, lockRequest{Segment: l.file.Segment.Ref(), Lock: locks.Lock{Owner: lock.Owner, Start: r.start, End: r.end}})
	}
}

// requestLock sends a request to the file's PE. If ctx ends and that PE is slow to say what
// became of the request, later operations on the PE wait for its answer. A lock that is
// granted after its caller has left is given back by undo, which is nil for an unlock.
func (f File) requestLock(ctx context.Context, link *peer.Link, r lockRequest, undo func()) error {
	e := f.engine
	err := e.sendLock(ctx, link, r)
	if abandoned := interrupt.Abandoned(ctx); err == nil && undo != nil && abandoned.Err() != nil {
		undo()
		return context.Cause(abandoned)
	}
	if unanswered, ok := errors.AsType[*rpc.Unanswered](err); ok {
		w := e.order.track(ended(), f.PE)
		e.net.Go(func() {
			defer e.order.untrack(w)
			if unanswered.Await() == nil && undo != nil {
				undo()
			}
		})
	}
	return err
}

// sendLock takes a nil link for a file of this PE's own.
func (e *Engine) sendLock(ctx context.Context, link *peer.Link, r lockRequest) error {
	if link == nil {
		r.Lock.PE = e.net.PE()
		return e.setOwnLock(ctx, r)
	}
	_, err := peer.CallOver(ctx, link, setLock, r)
	return err
}

// Test returns a lock that stands in the way of lock, or one that is Unlocked.
func (l *Locks) Test(ctx context.Context, lock locks.Lock) (locks.Lock, error) {
	f := l.file
	if err := f.beginRead(ctx); err != nil {
		return locks.Lock{}, err
	}
	return peer.Call(ctx, f.engine.net, f.PE, testLock, lockRequest{Segment: f.Segment.Ref(), Lock: lock})
}

// Close is one close(2) of a descriptor by a process, whose fcntl locks on the file end. The
// description's own locks end only with Release, which the closer does not wait for. So Close
// waits for the puts made under those too, and Release then takes one round trip.
// If ctx ends, Close returns and the unlocking goes on.
func (l *Locks) Close(ctx context.Context, process uint64) {
	e, owner := l.file.engine, locks.Owner{ID: process}
	if holds, _ := l.standing(owner); !holds {
		if l.holdsAny() {
			_ = e.order.backlog(EveryPE).wait(ctx)
		}
		return
	}
	earlier, w, done := e.order.backlog(EveryPE), e.order.track(ctx, l.file.PE), make(chan struct{})
	e.net.Go(func() {
		defer close(done)
		defer e.order.untrack(w)
		l.unlockAll(earlier, owner)
	})
	_ = block.Until(ctx, done)
}

// BeginRelease says that the description has had its last close. Until Release has ended, its
// owners' requests through other descriptions wait. A new open file may get the name of an
// owner that has gone, and Release would otherwise end that file's locks too.
func (l *Locks) BeginRelease() {
	if !l.holdsAny() {
		return
	}
	all := &l.file.engine.holdings
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.leaving == nil {
		all.leaving = map[ownerKey]chan struct{}{}
	}
	for owner := range l.byOwner {
		if key := l.key(owner); all.leaving[key] == nil {
			all.leaving[key], l.leaving = make(chan struct{}), append(l.leaving, owner)
		}
	}
}

func (l *Locks) awaitRelease(ctx context.Context, owner locks.Owner) error {
	all := &l.file.engine.holdings
	all.mu.Lock()
	released := all.leaving[l.key(owner)]
	all.mu.Unlock()
	if released == nil {
		return nil
	}
	return block.Until(ctx, released)
}

// Release ends every lock that is still held through the description, after its last close.
func (l *Locks) Release() {
	l.BeginRelease()
	if len(l.leaving) == 0 {
		return
	}
	l.unlockAll(l.file.engine.order.backlog(EveryPE), l.leaving...)
	all := &l.file.engine.holdings
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, owner := range l.leaving {
		close(all.leaving[l.key(owner)])
		delete(all.leaving, l.key(owner))
	}
	l.leaving = nil
}

// unlockAll can fail only with the link or the segment, and the locks end with those.
func (l *Locks) unlockAll(earlier backlog, owners ...locks.Owner) {
	life := l.file.engine.net.Life()
	_ = earlier.wait(life)
	for _, owner := range owners {
		_ = l.unlock(life, locks.Lock{Owner: owner, End: math.MaxInt64})
	}
}
