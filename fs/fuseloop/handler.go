package fuseloop

import (
	"context"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/heap"
)

// LargestTransfer is the most bytes that one read or write carries.
const LargestTransfer = 1 << 20

// Handler is a file system. go-fuse calls its RawFileSystem methods, which get their context
// from [Loop.Context]. Reads and writes use the methods below instead, which allocate nothing.
type Handler interface {
	fuse.RawFileSystem

	// Start is called before any request, with the capabilities that were agreed with the kernel.
	Start(loop *Loop, capabilities uint64)

	// ReadNow fills buffer without blocking, or reports that the read is one for ReadFile.
	ReadNow(in *fuse.ReadIn, buffer []byte) (n int, handled bool, err error)

	// ReadFile calls reply exactly once. The data may be in buffer or anywhere else, and
	// need last only until reply returns.
	ReadFile(ctx context.Context, in *fuse.ReadIn, buffer []byte, reply func(data []byte, err error))

	// WriteFile returns how much of data it wrote.
	WriteFile(ctx context.Context, in *fuse.WriteIn, data []byte) (int, error)

	// CanBatch reports, without blocking, whether next may join the batch that first began.
	// It is first asked about first and first itself. Both go in the same direction.
	CanBatch(first, next Transfer) bool

	// TransferBatch moves every span between memory and the file that first names, or fails
	// for all of them. Every stage of ctx ends as soon as one member is abandoned. If it
	// then fails with EINTR it is called again for the others, so a write must not have begun.
	TransferBatch(ctx context.Context, first Transfer, memory []byte, spans []heap.Span) error
}

// Transfer describes a direct read or write.
type Transfer struct {
	Handle       uint64
	Offset, Size int64
	Write        bool
}

// FillsCache reports whether the kernel made a read to fill its page cache. Only the
// direct reads of a client name a lock owner.
func FillsCache(in *fuse.ReadIn) bool { return in.ReadFlags&fuse.READ_LOCKOWNER == 0 }
