package fs

import (
	"context"
	"maps"
	"math"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/internal/job"
	"shmemfs/job/rma/locks"
)

// holders remembers who may hold locks, and through which open file. The kernel
// leaves it to us to end them: a process's fcntl locks when it closes any descriptor
// for the file, and flock and open-file locks with the file's last descriptor.
type holders struct {
	mu     sync.Mutex
	byFile map[holder]*segmentFile
}

type holder struct {
	pe      int
	segment *job.Segment
	owner   locks.Owner
}

// lockFile is where f's locks live. Those on all/NAME are PE 0's, so that they hold across the job.
func (f *segmentFile) lockFile() job.File {
	if f.inAll {
		return f.tree.job.File(0, f.file.Segment).Under(&f.lease)
	}
	return f.file
}

func (f *segmentFile) holder(owner locks.Owner) holder {
	return holder{f.lockFile().PE, f.file.Segment, owner}
}

func (h *holders) add(f *segmentFile, owner locks.Owner) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byFile == nil {
		h.byFile = map[holder]*segmentFile{}
	}
	h.byFile[f.holder(owner)] = f
}

// close ends a process's fcntl locks. If ctx ends, that goes on without the caller.
func (h *holders) close(ctx context.Context, f *segmentFile, process uint64) {
	key := f.holder(locks.Owner{ID: process})
	h.mu.Lock()
	through := h.byFile[key]
	delete(h.byFile, key)
	h.mu.Unlock()
	if through == nil {
		return
	}
	done := make(chan struct{})
	f.tree.loop.Go(func() {
		through.unlock(key.owner)
		close(done)
	})
	select {
	case <-done:
	case <-ctx.Done():
	}
}

func (h *holders) release(f *segmentFile) {
	var owners []locks.Owner
	h.mu.Lock()
	maps.DeleteFunc(h.byFile, func(key holder, through *segmentFile) bool {
		if through == f {
			owners = append(owners, key.owner)
		}
		return through == f
	})
	h.mu.Unlock()
	for _, owner := range owners {
		f.unlock(owner)
	}
}

// unlock can fail only with the link or the segment, and the locks end with those.
func (f *segmentFile) unlock(owner locks.Owner) {
	_ = f.lockFile().Lock(f.tree.loop.Life(), locks.Lock{Owner: owner, End: math.MaxInt64}, false)
	f.lease.End()
}

var lockModes = map[uint32]locks.Mode{unix.F_RDLCK: locks.Shared, unix.F_WRLCK: locks.Exclusive, unix.F_UNLCK: locks.Unlocked}

func lockOf(in *fuse.LkIn) locks.Lock {
	owner := locks.Owner{ID: in.Owner, Flock: in.LkFlags&fuse.LK_FLOCK != 0}
	return locks.Lock{Owner: owner, Pid: in.Lk.Pid, Mode: lockModes[in.Lk.Typ], Start: in.Lk.Start, End: in.Lk.End}
}

func (t *tree) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status  { return t.lock(in, false) }
func (t *tree) SetLkw(_ <-chan struct{}, in *fuse.LkIn) fuse.Status { return t.lock(in, true) }

func (t *tree) lock(in *fuse.LkIn, wait bool) fuse.Status {
	f, ok := t.handle(in.Fh).(*segmentFile)
	if !ok {
		return fuse.Status(unix.ENOLCK)
	}
	ctx, lock := t.context(&in.InHeader), lockOf(in)
	if lock.Mode == locks.Unlocked { // the next holder must see what was put under the lock
		if err := f.lease.Check(); err != nil {
			f.lease.End()
			return t.status(err)
		}
		if err := f.sync(ctx); err != nil {
			return t.status(err)
		}
	} else {
		t.holders.add(f, lock.Owner) // even if the call fails, since it may have been granted
	}
	if !wait {
		t.loop.AwaitReleases(ctx)
	}
	err := f.lockFile().Lock(ctx, lock, wait)
	switch {
	case err != nil:
	case lock.Mode != locks.Unlocked:
		t.holders.add(f, lock.Owner)
	case lock.Start == 0 && lock.End == math.MaxInt64:
		f.lease.End()
	}
	return t.status(err)
}

func (t *tree) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	f, ok := t.handle(in.Fh).(*segmentFile)
	if !ok {
		return fuse.Status(unix.ENOLCK)
	}
	ctx := t.context(&in.InHeader)
	t.loop.AwaitReleases(ctx)
	held, err := f.lockFile().TestLock(ctx, lockOf(in))
	out.Lk = fuse.FileLock{Start: held.Start, End: held.End}
	for number, mode := range lockModes {
		if mode == held.Mode {
			out.Lk.Typ = number
		}
	}
	if t.job.IsNear(held.PE) { // another host's pid would name a stranger here
		out.Lk.Pid = held.Pid
	}
	return t.status(err)
}
