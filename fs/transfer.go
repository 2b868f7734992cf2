package fs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/heap"
)

// These methods are the data path. They must not allocate.

// ReadNow takes the reads of ctl.
func (t *tree) ReadNow(in *fuse.ReadIn, buffer []byte) (n int, handled bool, err error) {
	c, ok := t.handle(in.Fh).(*control)
	if !ok {
		return 0, false, nil
	}
	n, err = c.readReply(in, buffer)
	return n, true, err
}

func (t *tree) ReadFile(ctx context.Context, in *fuse.ReadIn, buffer []byte, reply func([]byte, error)) {
	view, err := t.handle(in.Fh).read(ctx, in, buffer)
	reply(view.Data, err)
	view.Release()
}

func (t *tree) WriteFile(ctx context.Context, in *fuse.WriteIn, data []byte) (int, error) {
	return t.handle(in.Fh).write(ctx, in, data)
}

// CanBatch accepts the transfers to one file on another host that need nothing but their bytes moved.
func (t *tree) CanBatch(first, next fuseloop.Transfer) bool {
	f, ok := t.handle(next.Handle).(*segmentFile)
	if !ok || f.inAll || f.truncated || f.pipe != nil {
		return false
	}
	if heap.CheckRange(next.Offset, next.Size, f.file.Size()) != nil || !f.file.MayShare() {
		return false
	}
	if next.Handle == first.Handle {
		return true
	}
	leader, ok := t.handle(first.Handle).(*segmentFile)
	return ok && f.file.SharesWith(leader.file)
}

func (t *tree) TransferBatch(ctx context.Context, first fuseloop.Transfer, memory []byte, spans []heap.Span) error {
	f, ok := t.handle(first.Handle).(*segmentFile)
	if !ok {
		return syscall.EBADF
	}
	return f.file.Share(ctx, first.Write, memory, spans)
}
