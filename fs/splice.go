package fs

import (
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
)

// rememberedSize keeps splice and sendfile from finding a false end of file in ctl.
//
// The kernel serves those calls from the page cache even for a direct I/O file, and returns 0
// without asking if the position has reached the size that it remembers. So once a reply may be
// waiting, that size is kept far ahead of the position. The kernel then does ask, and gets EINVAL,
// which makes programs use read. stat goes on saying 0, or tar would expect that many bytes.
type rememberedSize struct {
	mu   sync.Mutex
	size int64 // 0 if it has not been raised; always even
}

// keepAhead is called before the reply to a write that leaves the position at end.
func (r *rememberedSize) keepAhead(loop *fuseloop.Loop, node uint64, end int64) {
	const lead = 1 << 28 // more than all the replies that can be waiting
	r.mu.Lock()
	isAhead := r.size-end >= lead
	if !isAhead {
		r.size = end&^1 + 2*lead
	}
	size := r.size
	r.mu.Unlock()
	if !isAhead {
		loop.RaiseSize(node, size)
	}
}

// onGetAttr keeps the reply to a GETATTR from undoing keepAhead.
func (r *rememberedSize) onGetAttr(loop *fuseloop.Loop, in *fuse.GetAttrIn, out *fuse.AttrOut) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case in.Flags()&fuse.FUSE_GETATTR_FH != 0:
		// This is lseek to the end. Let it find 0, or tail would look for lines where there are none.
		r.size = 0
	case r.size > 0:
		// The kernel passes a reply on to stat without remembering it, if the size changed meanwhile.
		r.size += 2
		reply, node, size, attr := loop.Defer(&in.InHeader), in.NodeId, r.size, *out
		loop.Go(func() {
			loop.RaiseSize(node, size)
			reply.SendAttr(&attr)
		})
	}
}

func (r *rememberedSize) get() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.size
}

// reset notes that the kernel is about to set the size to 0.
func (r *rememberedSize) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.size = 0
}
