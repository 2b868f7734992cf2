package fuseloop_test

import (
	"context"
	"fmt"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/proc/proctest"
)

func fillSpans(memory []byte, spans []heap.Span) {
	for _, span := range spans {
		fill(memory[span.Local:][:span.Len], span.Remote)
	}
}

func TestWaitingReadsOfOneFileShareATransfer(t *testing.T) {
	h := &handler{onBatch: func(_ context.Context, _ fuseloop.Transfer, memory []byte, spans []heap.Span) error {
		fillSpans(memory, spans)
		return nil
	}}
	k := start(t, h)
	resume := pause(t, k, h)
	var requests []*fusetest.Request
	var want [][]byte
	queue := func(count int, handle uint64, size int) {
		for range count {
			n := len(requests)
			requests, want = append(requests, read(k, n+1, handle, n, size)), append(want, fill(make([]byte, size), int64(n)))
		}
	}
	queue(40, 1, 100)     // a full batch of 32, and one of 8
	queue(1, 2, 8)        // another file, alone
	queue(1, 1, 16<<10+1) // too large
	queue(2, 1, 16<<10)
	resume()
	for n, request := range requests {
		expect(t, fmt.Sprint("read ", n), string(request.Bytes()), string(want[n]))
	}
	batches, members := k.Loop.Batches()
	expect(t, "batches and their requests", [2]int64{batches, members}, [2]int64{3, 42})
}

func TestABatchHasOneDirectionAndOneOutcome(t *testing.T) {
	written := make(chan string, 1)
	h := &handler{onBatch: func(_ context.Context, first fuseloop.Transfer, memory []byte, spans []heap.Span) error {
		if !first.Write {
			return syscall.EHOSTDOWN
		}
		file := []byte("........")
		for _, span := range spans {
			copy(file[span.Remote:], memory[span.Local:][:span.Len])
		}
		written <- string(file)
		return nil
	}}
	k := start(t, h)
	resume := pause(t, k, h)
	first, second := write(k, 1, 5, "one"), write(k, 2, 0, "four")
	reads := []*fusetest.Request{read(k, 3, 1, 0, 8), read(k, 4, 1, 0, 8)}
	resume()
	expect(t, "the file", receive(t, written), "four.one")
	expect(t, "the first write", fusetest.Result[fuse.WriteOut](first).Size, 3)
	expect(t, "the second write", fusetest.Result[fuse.WriteOut](second).Size, 4)
	for _, request := range reads {
		expect(t, "a read", request.Errno(), syscall.EHOSTDOWN)
	}
}

func TestAnAbandonedMemberLeavesItsBatchAndTheRestGoOn(t *testing.T) {
	t.Parallel()
	began := make(chan struct{})
	h := &handler{onBatch: func(ctx context.Context, _ fuseloop.Transfer, memory []byte, spans []heap.Span) error {
		if len(spans) == 3 {
			close(began)
			return block.Until(interrupt.Abandoned(ctx), nil)
		}
		fillSpans(memory, spans)
		return ctx.Err()
	}}
	k, caller := start(t, h), proctest.Stopped(t)
	resume := pause(t, k, h)
	signalled, second, third := read(k, caller, 1, 'A', 2), read(k, 2, 1, 'C', 2), read(k, 3, 1, 'E', 2)
	resume()
	receive(t, began)
	proctest.Signal(t, caller, syscall.SIGALRM)
	signalled.Interrupt()
	expect(t, "the signalled read", signalled.Errno(), syscall.EINTR)
	expect(t, "the others", string(second.Bytes())+string(third.Bytes()), "CDEF")
}
