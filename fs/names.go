package fs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/job/state"
)

// Names change only in all/, which holds only files.

func (t *tree) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	if t.node(in.NodeId).kind != allDir {
		return fuse.EPERM
	}
	defer t.occupy(t.node(in.NodeId))()
	existing := state.Keep
	if in.Flags&unix.O_EXCL != 0 {
		existing = state.Refuse
	} else if in.Flags&unix.O_TRUNC != 0 {
		existing = state.Replace
	}
	ctx := t.context(&in.InHeader)
	segment, draft, err := t.job.Files.Create(ctx, name, existing)
	if err != nil {
		return t.status(err)
	}
	if draft != nil && in.Flags&(unix.O_ACCMODE|unix.O_TRUNC|unix.O_EXCL|unix.O_APPEND) == unix.O_WRONLY {
		draft.OpenedLikeTruncate()
	}
	n := node{kind: allFile, pe: t.job.Peers.PE(), segment: segment, draft: draft}
	n = t.enter(n, &out.EntryOut)
	if err := t.openSegment(ctx, out.NodeId, n, in.Flags, &out.OpenOut); err != nil {
		t.Forget(out.NodeId, 1)
		return t.status(err)
	}
	return fuse.OK
}

func (t *tree) Unlink(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	if t.node(header.NodeId).kind != allDir {
		return fuse.EPERM
	}
	defer t.occupy(t.node(header.NodeId))()
	return t.status(t.job.Catalogue.Free(t.context(header), name))
}

func (t *tree) Rename(_ <-chan struct{}, in *fuse.RenameIn, name, to string) fuse.Status {
	switch {
	case t.node(in.NodeId).kind != allDir || t.node(in.Newdir).kind != allDir:
		return fuse.EPERM
	case in.Flags&^unix.RENAME_NOREPLACE != 0:
		return fuse.EINVAL
	}
	defer t.occupy(t.node(in.NodeId))()
	return t.status(t.job.Catalogue.Rename(t.context(&in.InHeader), name, to, in.Flags == 0))
}

func (*tree) Mkdir(<-chan struct{}, *fuse.MkdirIn, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (*tree) Mknod(<-chan struct{}, *fuse.MknodIn, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (*tree) Link(<-chan struct{}, *fuse.LinkIn, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (*tree) Symlink(<-chan struct{}, *fuse.InHeader, string, string, *fuse.EntryOut) fuse.Status {
	return fuse.EPERM
}

func (*tree) Rmdir(<-chan struct{}, *fuse.InHeader, string) fuse.Status { return fuse.EPERM }
