package fs

import (
	"fmt"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/job/state"
)

func (t *tree) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := t.use(in.NodeId)
	t.attributes(n, out)
	if n.kind == ctlFile {
		n.shared.size.onGetAttr(t.loop, in, out)
	}
	return fuse.OK
}

func (t *tree) attributes(n node, out *fuse.AttrOut) {
	t.describe(n, &out.Attr)
	if !n.fresh() {
		out.SetTimeout(forever)
	}
}

func (t *tree) mode(n node) uint32 {
	mode := t.options.Mode
	readable := mode & 0o444
	switch {
	case n.kind == allDir:
		return syscall.S_IFDIR | mode | readable>>2
	case n.kind <= ptrDir:
		return syscall.S_IFDIR | readable | readable>>2
	case n.kind < ctlFile:
		return syscall.S_IFREG | readable
	case n.kind < selfLink:
		return syscall.S_IFREG | mode
	}
	return syscall.S_IFLNK | 0o777
}

func (t *tree) describe(n node, attr *fuse.Attr) {
	*attr = fuse.Attr{Ino: n.inode(), Mode: t.mode(n), Nlink: 1, Owner: fuse.Owner{Uid: t.options.UID, Gid: t.options.GID}, Blksize: 4096}
	attr.SetTimes(&n.found, &n.found, &n.found)
	switch {
	case n.draft != nil:
		attr.Size, attr.Blksize = uint64(n.draft.Size()), fuseloop.LargestTransfer
	case n.kind == partFile || n.kind == allFile:
		attr.Size, attr.Blksize = uint64(n.segment.Size()), fuseloop.LargestTransfer
	case n.kind == surveyFile:
		attr.Size = 4096 // it is not known before the open, and sendfile would take 0 for an empty file
	default:
		attr.Size = uint64(len(t.text(n)))
	}
	attr.Blocks = (attr.Size + 511) / 512
}

// text is the contents of a small file, or the target of a link that never changes.
func (t *tree) text(n node) []byte {
	switch n.kind {
	case myPEFile:
		return fmt.Appendln(nil, t.job.Peers.PE())
	case nPEsFile:
		return fmt.Appendln(nil, t.job.Peers.NPEs())
	case selfLink:
		return fmt.Appendf(nil, "pe/%d", t.job.Peers.PE())
	case ptrSelfLink:
		return fmt.Append(nil, t.job.Peers.PE())
	}
	return n.text
}

func (t *tree) Readlink(_ <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	switch n := t.use(header.NodeId); n.kind {
	case leaderLink:
		return fmt.Append(nil, t.job.Peers.Near()[0]), fuse.OK
	case memoryLink, fetchLink:
		if n.kind == memoryLink && n.pe != t.job.Peers.PE() {
			return []byte(t.job.Catalogue.Name(n.segment) + fetchSuffix), fuse.OK
		}
		memory, err := t.job.RMA.File(n.pe, n.segment).Memory(t.context(header))
		if err != nil {
			return nil, t.status(err)
		} else if memory == nil {
			return nil, fuse.ENODEV
		}
		defer memory.Release()
		path, err := memory.Path()
		return []byte(path), t.status(err)
	default:
		return t.text(n), fuse.OK
	}
}

func (t *tree) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const block = 4096
	total, free := t.job.Catalogue.Space()
	*out = fuse.StatfsOut{
		Bsize: block, Frsize: block, Blocks: uint64(total / block), Bfree: uint64(free / block), Bavail: uint64(free / block),
		NameLen: state.LongestName, Files: state.MostSegments, Ffree: uint64(state.MostSegments - len(t.job.Catalogue.Segments())),
	}
	return fuse.OK
}
