package fuseloop_test

import (
	"context"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"go.uber.org/goleak"

	"shmemfs/fs/fuseloop"
	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/heap"
	"shmemfs/internal/block"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// handler is a file system whose byte at offset n is byte(n). A test sets the hooks that it needs.
type handler struct {
	fuse.RawFileSystem
	loop *fuseloop.Loop

	onWrite   func(ctx context.Context, data []byte) error
	onOpen    func(ctx context.Context)
	onFlush   func(ctx context.Context) error
	onBatch   func(ctx context.Context, first fuseloop.Transfer, memory []byte, spans []heap.Span) error
	onRelease func()
	onGetAttr atomic.Pointer[func()] // the only one that is set while the loop runs
}

func start(t *testing.T, h *handler) *fusetest.Kernel {
	h.RawFileSystem = fuse.NewDefaultRawFileSystem()
	return fusetest.Start(t, h)
}

func (h *handler) Start(loop *fuseloop.Loop, _ uint64)             { h.loop = loop }
func (h *handler) ReadNow(*fuse.ReadIn, []byte) (int, bool, error) { return 0, false, nil }

func fill(buffer []byte, offset int64) []byte {
	for i := range buffer {
		buffer[i] = byte(offset + int64(i))
	}
	return buffer
}

func (h *handler) ReadFile(_ context.Context, in *fuse.ReadIn, buffer []byte, reply func([]byte, error)) {
	reply(fill(buffer, int64(in.Offset)), nil)
}

func (h *handler) WriteFile(ctx context.Context, _ *fuse.WriteIn, data []byte) (int, error) {
	if h.onWrite == nil {
		return len(data), nil
	}
	return len(data), h.onWrite(ctx, data)
}

func (h *handler) CanBatch(first, next fuseloop.Transfer) bool {
	return h.onBatch != nil && first.Handle == next.Handle
}

func (h *handler) TransferBatch(ctx context.Context, first fuseloop.Transfer, memory []byte, spans []heap.Span) error {
	return h.onBatch(ctx, first, memory, spans)
}

func (h *handler) Open(_ <-chan struct{}, in *fuse.OpenIn, _ *fuse.OpenOut) fuse.Status {
	h.onOpen(h.loop.Context(&in.InHeader))
	return fuse.OK
}

func (h *handler) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	return h.loop.Status(h.onFlush(h.loop.Context(&in.InHeader)))
}

func (h *handler) Release(<-chan struct{}, *fuse.ReleaseIn) { h.onRelease() }

func (h *handler) GetAttr(<-chan struct{}, *fuse.GetAttrIn, *fuse.AttrOut) fuse.Status {
	(*h.onGetAttr.Load())()
	return fuse.OK
}

func readIn(thread int, handle uint64, offset, size int) fuse.ReadIn {
	return fuse.ReadIn{InHeader: fusetest.From(thread, 2), Fh: handle, Offset: uint64(offset), Size: uint32(size), ReadFlags: fuse.READ_LOCKOWNER}
}

func read(k *fusetest.Kernel, thread int, handle uint64, offset, size int) *fusetest.Request {
	return fusetest.Send(k, fusetest.Read, readIn(thread, handle, offset, size), nil)
}

func write(k *fusetest.Kernel, thread, offset int, data string) *fusetest.Request {
	in := fuse.WriteIn{InHeader: fusetest.From(thread, 2), Fh: 1, Offset: uint64(offset), Size: uint32(len(data))}
	return fusetest.Send(k, fusetest.Write, in, []byte(data))
}

// pause keeps the reader busy, so that the requests which follow wait in the queue until resume.
func pause(t *testing.T, k *fusetest.Kernel, h *handler) (resume func()) {
	began, resumed := make(chan struct{}), make(chan struct{})
	h.onGetAttr.Store(new(func() {
		close(began)
		_ = block.Until(k.Loop.Life(), resumed)
	}))
	fusetest.Send(k, fusetest.GetAttr, fuse.GetAttrIn{InHeader: fusetest.From(1, 2)}, nil)
	receive(t, began)
	return func() { close(resumed) }
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(fusetest.Patience):
		t.Fatal("it never came")
	}
	return value
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestBlockedRequestsHoldUpNoOther(t *testing.T) {
	unblock := make(chan struct{})
	k := start(t, &handler{onWrite: func(ctx context.Context, _ []byte) error { return block.Until(ctx, unblock) }})
	var blocked []*fusetest.Request
	for thread := range 100 {
		blocked = append(blocked, write(k, thread, 0, "abc"))
	}
	expect(t, "the read", string(read(k, 1, 1, 'A', 3).Bytes()), "ABC")
	expect(t, "a write has ended", blocked[0].AnsweredWithin(0), false)
	close(unblock)
	for _, request := range blocked {
		expect(t, "bytes written", fusetest.Result[fuse.WriteOut](request).Size, 3)
	}
}

func TestStoppingIsNoReasonToRetry(t *testing.T) {
	began := make(chan struct{})
	k := start(t, &handler{onWrite: func(ctx context.Context, _ []byte) error {
		close(began)
		return block.Until(ctx, nil)
	}})
	request := write(k, 1, 0, "x")
	receive(t, began)
	k.Loop.Stop()
	expect(t, "the write", request.Errno(), syscall.ENOTCONN)
}

func TestReadsWritesAndBatchesAllocateNothing(t *testing.T) {
	socket, loop := fusetest.Connect(t, &handler{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		onBatch:       func(context.Context, fuseloop.Transfer, []byte, []heap.Span) error { return nil },
	})
	var crowd [][]byte
	for thread := range 20 {
		crowd = append(crowd, fusetest.Encode(t, fusetest.Read, uint64(thread+2), readIn(thread+1, 1, 0, 8), nil))
	}
	written := fusetest.Encode(t, fusetest.Write, 2, fuse.WriteIn{InHeader: fusetest.From(1, 2), Size: 8}, make([]byte, 8))
	expect(t, "allocations for a read", fusetest.CountAllocations(t, socket, crowd[0]), 0)
	expect(t, "allocations for a write", fusetest.CountAllocations(t, socket, written), 0)
	expect(t, "allocations for 20 reads", fusetest.CountAllocations(t, socket, crowd...), 0)
	if batches, _ := loop.Batches(); batches == 0 {
		t.Error("there was no batch")
	}
}
