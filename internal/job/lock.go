package job

import (
	"context"
	"sync/atomic"
	"syscall"

	"shmemfs/internal/errno"
	"shmemfs/job/rma/locks"
	"shmemfs/keyxchg/rpc"
)

// Locks live at the PE that owns the file, and last as long as the holder's link to it.
const (
	setLock  rpc.Method[lockRequest, rpc.None]   = "lock"
	testLock rpc.Method[lockRequest, locks.Lock] = "test-lock"
)

type lockRequest struct {
	Segment ref
	Lock    locks.Lock
	Wait    bool
}

// Lease says whether the locks taken through one descriptor still hold. The zero value has none.
type Lease struct{ link atomic.Pointer[link] }

// Check fails once the locks are lost. l may be nil.
func (l *Lease) Check() error {
	if l == nil {
		return nil
	}
	if link := l.link.Load(); link != nil && !link.alive() {
		return errno.New(syscall.EHOSTDOWN, "the lock was lost: %v", context.Cause(link.client.Life()))
	}
	return nil
}

func (l *Lease) held() bool { return l != nil && l.link.Load() != nil }

// End says that no lock is held any more.
func (l *Lease) End() { l.link.Store(nil) }

// Under returns the file, with every access failing once the lease's locks are lost.
func (f File) Under(lease *Lease) File {
	f.lease = lease
	return f
}

// Lock takes, changes or removes a lock, once this PE's pipelined puts to the file's PE have landed.
func (f File) Lock(ctx context.Context, lock locks.Lock, wait bool) error {
	if err := f.job.peers[f.PE].settle(ctx); err != nil {
		return err
	}
	request := lockRequest{f.Segment.ref(), lock, wait}
	if f.PE == f.job.PE() {
		return f.job.setLock(ctx, f.PE, request)
	}
	l, err := f.link(ctx)
	if err == nil {
		_, err = setLock.Call(ctx, l.client, request)
	}
	if err == nil && lock.Mode != locks.Unlocked && f.lease != nil {
		f.lease.link.Store(l)
	}
	return err
}

// TestLock returns a lock that stands in the way of lock, or one that is Unlocked.
func (f File) TestLock(ctx context.Context, lock locks.Lock) (locks.Lock, error) {
	lock.PE = f.job.PE()
	return call(ctx, f.job, f.PE, testLock, lockRequest{Segment: f.Segment.ref(), Lock: lock})
}

func (j *Job) setLock(ctx context.Context, from int, r lockRequest) error {
	segment, err := j.resolve(ctx, r.Segment)
	if err != nil {
		return err
	}
	r.Lock.PE = from
	return segment.locks.Set(ctx, r.Lock, r.Wait)
}

func (j *Job) testLock(ctx context.Context, r lockRequest) (locks.Lock, error) {
	segment, err := j.resolve(ctx, r.Segment)
	if err != nil {
		return locks.Lock{}, err
	}
	return segment.locks.Test(r.Lock), nil
}
