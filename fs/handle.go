package fs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/internal/proc"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// handle is one open file description.
type handle interface {
	read(ctx context.Context, in *fuse.ReadIn, buffer []byte) (rma.View, error)
	write(ctx context.Context, in *fuse.WriteIn, data []byte) (int, error)
	// flush runs at each close(2), of which one open may have many.
	flush(ctx context.Context, in *fuse.FlushIn) error
	sync(ctx context.Context) error
	// release runs after the last close, which does not wait for it.
	release()
}

// inert is a handle that does nothing.
type inert struct{}

func (inert) read(context.Context, *fuse.ReadIn, []byte) (rma.View, error) {
	return rma.View{}, syscall.EBADF
}
func (inert) write(context.Context, *fuse.WriteIn, []byte) (int, error) { return 0, syscall.EBADF }
func (inert) flush(context.Context, *fuse.FlushIn) error                { return nil }
func (inert) sync(context.Context) error                                { return nil }
func (inert) release()                                                  {}

func (t *tree) add(h handle) uint64 {
	id := t.lastID.Add(1)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handles[id] = h
	return id
}

// handle may not find one: an abandoned request can run after its file's release.
func (t *tree) handle(id uint64) handle {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if h, ok := t.handles[id]; ok {
		return h
	}
	return inert{}
}

func (t *tree) remove(id uint64) handle {
	h := t.handle(id)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.handles, id)
	return h
}

func writes(flags uint32) bool { return flags&unix.O_ACCMODE != unix.O_RDONLY }

func (t *tree) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	n := t.use(in.NodeId)
	out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH
	switch {
	case n.segment != nil:
		ctx := t.context(&in.InHeader)
		if n.kind == allFile && in.Flags&unix.O_TRUNC != 0 && t.job.Catalogue.Name(n.segment) != state.HeapName {
			if err := t.replace(ctx, in.NodeId, &n); err != nil {
				return t.status(err)
			}
		}
		return t.status(t.openSegment(ctx, in.NodeId, n, in.Flags, out))
	case n.kind == ctlFile:
		readable := in.Flags&unix.O_ACCMODE != unix.O_WRONLY
		if !readable {
			// Only these are flushed. On older kernels a flush waits for a blocked
			// write, which would hold up a child that inherited the descriptor.
			out.OpenFlags &^= fuse.FOPEN_NOFLUSH
		}
		c := t.newControl(readable, proc.Thread(in.Pid))
		if readable {
			c.size = &n.shared.size
		}
		if in.Flags&unix.O_TRUNC != 0 {
			n.shared.size.reset()
		}
		out.Fh = t.add(c)
	case writes(in.Flags):
		return fuse.EACCES
	default:
		if n.kind == surveyFile {
			n.text = asJSON(t.job.Survey(t.context(&in.InHeader)))
		}
		out.Fh = t.add(&document{tree: t, node: n})
	}
	return fuse.OK
}

// replace is O_TRUNC on all/NAME. A node that is reopened, as /dev/stdout does, keeps the draft that it has open.
func (t *tree) replace(ctx context.Context, id uint64, n *node) (err error) {
	if n.draft != nil && n.shared.draftOpens.Load() > 0 {
		return n.draft.Truncate(ctx, 0)
	}
	if n.segment, n.draft, err = t.job.Files.Create(ctx, t.job.Catalogue.Name(n.segment), state.Replace); err == nil {
		t.setNode(id, *n)
	}
	return err
}

func (t *tree) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	return t.status(t.handle(in.Fh).flush(t.context(&in.InHeader), in))
}

func (t *tree) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return t.status(t.handle(in.Fh).sync(t.context(&in.InHeader)))
}

func (t *tree) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { t.remove(in.Fh).release() }

// SetAttr accepts owners, modes and times without keeping them, so that `cp -p` and rsync work.
func (t *tree) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if size, ok := in.GetSize(); ok {
		if err := t.truncate(in, int64(size)); err != nil {
			return t.status(err)
		}
	}
	n := t.use(in.NodeId)
	t.attributes(n, out)
	if n.kind == ctlFile { // the kernel always remembers this reply
		out.Size = uint64(n.shared.size.get())
	}
	return fuse.OK
}
