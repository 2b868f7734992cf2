package fs

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/fs/fuseloop"
	"shmemfs/internal/errno"
	"shmemfs/internal/proc"
	"shmemfs/job/files"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// store is where a segment file's bytes go: to one PE, to all of them, or to a draft.
type store interface {
	Size() int64
	Read(ctx context.Context, buffer []byte, off int64) (rma.View, error)
	Write(ctx context.Context, data []byte, off int64) error
	Zero(ctx context.Context, off, n int64) error
}

// segmentFile is an open pe/K/NAME or all/NAME.
type segmentFile struct {
	tree    *tree
	store   store
	file    rma.File // what reads see
	inAll   bool
	pipe    *rma.Pipe    // if opened with O_NONBLOCK
	draft   *files.Draft // if this open made the segment
	fence   *rma.Fence
	backing *backing // nil without passthrough
	shared  *sharedByOpens
	inode   uint64
	mapped  atomic.Bool
	locks   *rma.Locks

	// After O_TRUNC the old bytes are still there, and only those below end are
	// this file's. A gap that opens below it must be zeroed.
	truncated bool
	mu        sync.Mutex
	end       int64
}

func (t *tree) openSegment(ctx context.Context, id uint64, n node, flags uint32, out *fuse.OpenOut) error {
	out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES
	f := &segmentFile{tree: t, inode: n.inode(), shared: n.shared, file: t.job.RMA.File(n.pe, n.segment), inAll: n.kind == allFile, fence: t.job.RMA.NewFence()}
	if n.draft != nil {
		f.store, f.draft = n.draft, n.draft
		f.startLocks()
	} else if err := f.openStore(ctx, flags); err != nil {
		return err
	}
	if err := t.passThrough(ctx, f, id, flags, out); err != nil {
		return err
	}
	if f.draft != nil {
		f.shared.draftOpens.Add(1)
	}
	out.Fh = t.add(f)
	return nil
}

// openStore chooses where the bytes of a segment that already exists go.
func (f *segmentFile) openStore(ctx context.Context, flags uint32) (err error) {
	if flags&unix.O_APPEND != 0 && writes(flags) {
		return syscall.EPERM
	}
	if f.file, err = f.file.Open(ctx); err != nil {
		return err
	}
	f.startLocks()
	f.store, f.truncated = f.file, flags&unix.O_TRUNC != 0
	switch {
	case !writes(flags):
	case f.inAll:
		f.store = f.tree.job.RMA.Everywhere(f.file.Segment)
	case flags&unix.O_NONBLOCK != 0: // from OPEN only: Go sets it later, unasked
		f.pipe = f.file.Pipe()
		f.store = f.pipe
	}
	return nil
}

// startLocks makes the locks on all/NAME those of PE 0's part, so that they hold across the job.
func (f *segmentFile) startLocks() {
	locked := f.file
	if f.inAll {
		locked = f.tree.job.RMA.File(0, f.file.Segment)
	}
	f.locks = locked.NewLocks()
	f.file = f.file.Under(f.locks)
}

func (f *segmentFile) read(ctx context.Context, in *fuse.ReadIn, buffer []byte) (rma.View, error) {
	if err := f.locks.Check(); err != nil {
		return rma.View{}, err
	}
	if fuseloop.FillsCache(in) && !f.mayCache(proc.Thread(in.Pid)) {
		return rma.View{}, syscall.EINVAL
	}
	fuseloop.MarkRepeatable(ctx)
	size := f.store.Size()
	off := min(int64(in.Offset), size)
	return f.store.Read(ctx, buffer[:min(int64(len(buffer)), size-off)], off)
}

// mayCache says whether a read may fill the page cache, which the kernel uses even for
// direct I/O files in two cases. A private mapping is a copy by definition. But sendfile
// and splice would serve stale bytes, and EINVAL makes their callers read instead.
func (f *segmentFile) mayCache(caller proc.Thread) bool {
	if !f.mapped.Load() && caller.MayMap(f.inode) {
		f.mapped.Store(true)
	}
	return f.mapped.Load()
}

// prepare readies the file for n bytes at off, and returns how many fit.
func (f *segmentFile) prepare(ctx context.Context, off, n int64) (int64, error) {
	if err := f.locks.Check(); err != nil || f.draft != nil {
		return n, err
	}
	n = min(n, f.store.Size()-off)
	if n <= 0 {
		return 0, syscall.ENOSPC
	}
	if !f.inAll && f.pipe == nil {
		fuseloop.MarkRepeatable(ctx)
	}
	return n, f.extend(ctx, off, off+n)
}

// extend zeroes the gap below off that O_TRUNC left, and takes what is below end as written.
func (f *segmentFile) extend(ctx context.Context, off, end int64) error {
	if !f.truncated {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if off > f.end {
		if err := f.store.Zero(ctx, f.end, off-f.end); err != nil {
			return err
		}
	}
	f.end = max(f.end, end)
	return nil
}

func (f *segmentFile) write(ctx context.Context, in *fuse.WriteIn, data []byte) (int, error) {
	off := int64(in.Offset)
	n, err := f.prepare(ctx, off, int64(len(data)))
	if err != nil {
		return 0, err
	}
	return int(n), f.store.Write(ctx, data[:n], off)
}

func (f *segmentFile) sync(ctx context.Context) error {
	switch {
	case f.draft != nil:
		if err := f.draft.Sync(ctx); err != nil {
			return err
		}
	case f.pipe != nil:
		return f.pipe.Sync(ctx)
	}
	return f.fence.Wait(ctx)
}

func (f *segmentFile) flush(ctx context.Context, in *fuse.FlushIn) (err error) {
	stopWatching := fuseloop.WatchIfSlow(ctx)
	defer stopWatching()
	if f.draft != nil || f.pipe != nil {
		err = f.sync(ctx)
	}
	f.locks.Close(ctx, in.LockOwner)
	return err
}

func (f *segmentFile) release() {
	t := f.tree
	f.locks.BeginRelease()
	var err error
	if f.draft != nil {
		if others := f.shared.draftOpens.Add(-1); others == 0 {
			err = f.draft.Close()
		}
	} else if f.pipe != nil {
		err = f.pipe.Sync(t.loop.Life())
	}
	if err != nil && !errors.Is(err, syscall.ESTALE) {
		t.options.Log.Warn("closing a file failed", "file", f.file.String(), "error", err)
	}
	f.locks.Release()
	if f.backing != nil {
		t.releaseBacking(f.backing)
	}
}

func (t *tree) truncate(in *fuse.SetAttrIn, size int64) error {
	n, ctx := t.node(in.NodeId), t.context(&in.InHeader)
	id, _ := in.GetFh()
	f, isOpen := t.handle(id).(*segmentFile)
	switch {
	case n.kind == ctlFile:
		return nil
	case n.segment == nil:
		return syscall.EACCES
	case isOpen && f.draft != nil:
		return f.draft.Truncate(ctx, size)
	case size == 0 && n.segment.Size() > 0 && (!isOpen || !f.truncated):
		// A program that is told that this worked takes the old bytes for zeros, and skips writing its own.
		return errno.New(syscall.EINVAL, "a segment cannot be emptied: punch a hole to zero it")
	case n.kind == allFile && t.job.Catalogue.Name(n.segment) != state.HeapName:
		t.loop.AwaitReleases(ctx)
		return t.job.Catalogue.Resize(ctx, n.segment, size)
	case size > n.segment.Size():
		return syscall.EFBIG
	case !isOpen:
		return nil
	}
	err := f.extend(ctx, size, size)
	if err == nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.end = size
	}
	return err
}

func (t *tree) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	f, ok := t.handle(in.Fh).(*segmentFile)
	if !ok || in.Mode&^(unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) != 0 {
		return fuse.ENOTSUP
	}
	return t.status(f.allocate(t.context(&in.InHeader), in.Mode, int64(in.Offset), int64(in.Offset+in.Length)))
}

func (f *segmentFile) allocate(ctx context.Context, mode uint32, off, end int64) (err error) {
	extends, punches := mode&unix.FALLOC_FL_KEEP_SIZE == 0, mode&unix.FALLOC_FL_PUNCH_HOLE != 0
	switch {
	case end <= f.store.Size() && extends:
		err = f.extend(ctx, end, end)
	case end <= f.store.Size() || punches:
	case f.draft == nil:
		err = syscall.ENOSPC
	case extends:
		err = f.draft.Truncate(ctx, end)
	default:
		err = f.draft.Reserve(ctx, end)
	}
	end = min(end, f.store.Size())
	if err == nil && off < end && (punches || mode&unix.FALLOC_FL_ZERO_RANGE != 0) {
		err = f.store.Zero(ctx, off, end-off)
	}
	return err
}

func (t *tree) CopyFileRange(_ <-chan struct{}, in *fuse.CopyFileRangeIn) (uint32, fuse.Status) {
	src, srcOK := t.handle(in.FhIn).(*segmentFile)
	dst, dstOK := t.handle(in.FhOut).(*segmentFile)
	if !srcOK || !dstOK {
		return 0, fuse.EINVAL // callers then read and write; the kernel's own fallback would cache
	}
	n, err := dst.copyFrom(t.context(&in.InHeader), src, int64(in.OffOut), int64(in.OffIn), int64(min(in.Len, math.MaxInt32)))
	return uint32(n), t.status(err)
}

var copyBuffers = sync.Pool{New: func() any { return new([fuseloop.LargestTransfer]byte) }}

// copyFrom may copy less than n, which lets signals in between the calls of a long copy.
func (f *segmentFile) copyFrom(ctx context.Context, src *segmentFile, to, from, n int64) (_ int64, err error) {
	const longest = 256 << 20
	n = min(n, src.store.Size()-from, longest)
	if n <= 0 {
		return 0, nil
	}
	buffered := f.inAll || src.draft != nil
	if buffered {
		n = min(n, fuseloop.LargestTransfer)
	}
	if err = src.locks.Check(); err == nil {
		n, err = f.prepare(ctx, to, n)
	}
	if err != nil {
		return 0, err
	}
	if !buffered {
		return n, f.tree.job.RMA.Copy(ctx, rma.Place{File: f.file, Offset: to}, rma.Place{File: src.file, Offset: from}, n)
	}
	whole := copyBuffers.Get().(*[fuseloop.LargestTransfer]byte)
	defer copyBuffers.Put(whole)
	buffer := whole[:n]
	data, err := src.store.Read(ctx, buffer, from)
	if err != nil {
		return 0, err
	}
	if f.file.Segment == src.file.Segment { // the broadcast could overwrite what it is sending
		data.Data = buffer[:copy(buffer, data.Data)]
	}
	defer data.Release()
	return n, f.store.Write(ctx, data.Data, to)
}
