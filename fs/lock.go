package fs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/job/rma/locks"
)

// The kernel passes lock requests on, and leaves it to the file system to end the locks:
// segmentFile's flush ends a process's fcntl locks, and its release ends the rest.

var lockModes = map[uint32]locks.Mode{unix.F_RDLCK: locks.Shared, unix.F_WRLCK: locks.Exclusive, unix.F_UNLCK: locks.Unlocked}

// The kernel names the owner of a flock or an open-file lock by the open file's address. The next
// open often gets the same address, while the RELEASE of the last is still to be handled. If the
// two were taken for one owner, that RELEASE would end the new file's lock.
//
// So a flock is owned by its handle, whose number is never used again. An open-file lock cannot
// be told from a process's fcntl lock, so both of those wait for earlier RELEASEs instead.
func lockOf(in *fuse.LkIn) locks.Lock {
	owner := locks.Owner{ID: in.Owner}
	if in.LkFlags&fuse.LK_FLOCK != 0 {
		owner = locks.Owner{ID: in.Fh, Flock: true}
	}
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
	if lock.Mode == locks.Unlocked && f.draft != nil { // the next holder must see what was written under the lock
		if err := f.draft.Sync(ctx); err != nil {
			return t.status(err)
		}
	}
	if !lock.Flock && lock.Mode != locks.Unlocked {
		t.loop.AwaitReleases(ctx)
	}
	return t.status(f.locks.Set(ctx, lock, wait))
}

func (t *tree) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	f, ok := t.handle(in.Fh).(*segmentFile)
	if !ok {
		return fuse.Status(unix.ENOLCK)
	}
	held, err := f.locks.Test(t.context(&in.InHeader), lockOf(in))
	out.Lk = fuse.FileLock{Start: held.Start, End: held.End}
	for number, mode := range lockModes {
		if mode == held.Mode {
			out.Lk.Typ = number
		}
	}
	if t.job.Peers.IsNear(held.PE) { // another host's pid would name a stranger here
		out.Lk.Pid = held.Pid
	}
	return t.status(err)
}
