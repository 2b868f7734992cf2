package fs

import (
	"context"
	"errors"
	"os"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// backing is memory that the kernel reaches by itself for the descriptors of one node.
//
// A node normally has one open, but /dev/stdin and /proc/PID/fd/N open it again with no
// lookup. The kernel then insists that every open names the same backing.
type backing struct {
	id     int32
	node   uint64
	memory *heap.Segment // retained
	opens  int
	owner  peerProcess // set if the kernel reads and writes another PE's memory
}

// backings is all that a mount has registered with the kernel.
type backings struct {
	mu       sync.Mutex
	byNode   map[uint64]*backing
	watched  map[peerProcess]bool
	toRevoke map[uint64]bool // nodes
}

func (t *tree) probePassthrough(capabilities uint64) {
	if capabilities&fuse.CAP_PASSTHROUGH == 0 {
		t.noPassthrough = "it needs Linux 6.9 or later with CONFIG_FUSE_PASSTHROUGH"
		return
	}
	memory, _ := backingMemory(t.loop.Life(), t.job.RMA.File(t.job.Peers.PE(), t.job.Catalogue.Lookup(state.HeapName)))
	if memory == nil {
		t.noPassthrough = "it needs the heap to be a file in memory"
		return
	}
	defer memory.Release()
	switch id, err := t.loop.OpenBacking(memory.File().Fd()); {
	case errors.Is(err, syscall.EPERM):
		t.noPassthrough = "it needs a mount by root (CAP_SYS_ADMIN)"
	case err != nil:
		t.noPassthrough = "the kernel refused the heap: " + err.Error()
	default:
		t.loop.CloseBacking(id)
	}
}

// backingMemory returns a file's memory, retained, or nil if the kernel cannot be given it.
func backingMemory(ctx context.Context, file rma.File) (*heap.Segment, error) {
	memory, err := file.Memory(ctx)
	if errors.Is(err, rma.ErrLost) { // it can still be written, through the daemon
		return nil, nil
	}
	if memory != nil && (memory.File() == nil || memory.OnDisk()) { // the kernel may refuse a file of a stacked file system
		memory.Release()
		return nil, nil
	}
	return memory, err
}

// passThrough gives an open file its node's backing, where there can or must be one.
// With FOPEN_DIRECT_IO beside it, mmap gives the memory but reads and writes still come here.
func (t *tree) passThrough(ctx context.Context, f *segmentFile, node uint64, flags uint32, out *fuse.OpenOut) error {
	if t.noPassthrough != "" {
		return nil
	}
	var memory *heap.Segment
	if broadcasts := f.inAll && writes(flags); !broadcasts && f.draft == nil {
		var err error
		if memory, err = backingMemory(ctx, f.file); err != nil {
			return err
		}
	}
	defer func() {
		if memory != nil {
			memory.Release()
		}
	}()
	kernelIO := memory != nil && memory.Fixed() && !f.truncated

	t.backings.mu.Lock()
	defer t.backings.mu.Unlock()
	b := t.backings.byNode[node]
	switch {
	case b == nil && memory == nil:
		return nil
	case b == nil:
		id, err := t.loop.OpenBacking(memory.File().Fd())
		if err != nil {
			return err
		}
		b = &backing{id: id, node: node, memory: memory}
		t.backings.byNode[node], memory = b, nil // the backing keeps it
	case !sameMemory(b.memory, memory):
		// The backing is the wrong memory for this open, which is harmless only if it cannot be mapped.
		if flags&unix.O_ACCMODE != unix.O_WRONLY {
			return errno.New(syscall.EBUSY, "another descriptor of this inode passes through to other memory: open %s by its name", f.file)
		}
		kernelIO = false
	}
	b.opens++
	if kernelIO && f.file.PE != t.job.Peers.PE() {
		if err := t.revokeWithOwnerLocked(b, f.file); err != nil {
			t.releaseBackingLocked(b)
			return err
		}
	}
	f.backing, out.BackingID = b, b.id
	out.OpenFlags |= fuse.FOPEN_PASSTHROUGH
	if kernelIO {
		out.OpenFlags = fuse.FOPEN_PASSTHROUGH
	}
	return nil
}

// sameMemory also knows one file that was mapped twice, as it is after a link has been made again. other may be nil.
func sameMemory(memory, other *heap.Segment) bool {
	if other == nil || other == memory {
		return other != nil
	}
	first, err := memory.File().Stat()
	second, otherErr := other.File().Stat()
	return err == nil && otherErr == nil && os.SameFile(first, second)
}

func (t *tree) releaseBacking(b *backing) {
	t.backings.mu.Lock()
	defer t.backings.mu.Unlock()
	t.releaseBackingLocked(b)
}

func (t *tree) releaseBackingLocked(b *backing) {
	b.opens--
	if b.opens == 0 {
		delete(t.backings.byNode, b.node)
		t.loop.CloseBacking(b.id)
		b.memory.Release()
	}
}
