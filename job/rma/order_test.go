package rma_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/heap"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/parallel"
	"shmemfs/job/jobtest"
	"shmemfs/job/rma"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = jobtest.Must

const heapSize = 1 << 16

func background(do func() error) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- do() }()
	return outcome
}

// mustWait fails the test unless do is still blocked after a short while.
func mustWait(t *testing.T, what string, do func(context.Context) error) {
	t.Helper()
	s := interrupt.New(t.Context())
	defer s.Close()
	time.AfterFunc(20*time.Millisecond, func() { s.EndUpTo(interrupt.StageSignalled, nil) })
	if err := do(s.Context()); !errors.Is(err, context.Canceled) {
		t.Errorf("%s did not wait, and gave %v", what, err)
	}
}

func TestTheDataPathAllocatesNothing(t *testing.T) {
	me := jobtest.Start(t, 2, heapSize)[0]
	request := interrupt.New(t.Context())
	defer request.Close()
	ctx, buffer, ops := request.Context(), make([]byte, 1<<15), []heap.Op{{Kind: heap.Add, Width: 8}}
	for pe := range 2 {
		file := me.Heap(pe)
		if n := testing.AllocsPerRun(200, func() {
			view, err := file.Read(ctx, buffer, 0)
			view.Release()
			must(t, err)
			must(t, file.Write(ctx, buffer, 0))
			must(t, file.Apply(ctx, ops))
		}); n > allocationSlack {
			t.Errorf("PE %d: %v allocations", pe, n)
		}
	}
}

// earlyReturns are the writes that can return before they land. Each puts a 1 in byte 0 of PE 1's heap.
var earlyReturns = map[string]func(context.Context, *jobtest.PE) error{
	"pipelined put": func(ctx context.Context, me *jobtest.PE) error { return me.Heap(1).Pipe().Write(ctx, []byte{1}, 0) },
	"put":           func(ctx context.Context, me *jobtest.PE) error { return me.Heap(1).Write(ctx, []byte{1}, 0) },
	"atomic": func(ctx context.Context, me *jobtest.PE) error {
		return me.Heap(1).Apply(ctx, []heap.Op{{Kind: heap.Swap, Width: 8, Args: [3]uint64{1}}})
	},
	"shared put": func(ctx context.Context, me *jobtest.PE) error {
		return me.Heap(1).Share(ctx, true, []byte{1}, []heap.Span{{Len: 1}})
	},
	"copy": func(ctx context.Context, me *jobtest.PE) error {
		me.Bytes[64] = 1
		return me.RMA.Copy(ctx, rma.Place{File: me.Heap(1)}, rma.Place{File: me.Heap(0), Offset: 64}, 1)
	},
	"scatter": func(ctx context.Context, me *jobtest.PE) error {
		me.Bytes[64] = 1
		return me.RMA.Scatter(ctx, rma.Indexed{Table: me.Heap(1), Packed: rma.Place{File: me.Heap(0), Offset: 64}, Index: rma.Place{File: me.Heap(0), Offset: 128}, Count: 1, Size: 8})
	},
}

func TestNothingOvertakesAWriteThatHasReturned(t *testing.T) {
	for name, write := range earlyReturns {
		t.Run(name, func(t *testing.T) {
			pes := jobtest.Start(t, 3, heapSize)
			me, word := pes[0], make([]byte, 1)
			caught, resume := me.Stall(t, 0)
			caller := interrupt.New(t.Context())
			first := background(func() error { return write(caller.Context(), me) })
			<-caught
			if name != "pipelined put" {
				must(t, me.Heap(1).Get(t.Context(), word, 0)) // while its caller waits, it holds nobody up
			}
			caller.Close()

			mustWait(t, "a get", func(ctx context.Context) error { return me.Heap(1).Get(ctx, word, 0) })
			mustWait(t, "a put", func(ctx context.Context) error { return me.Heap(1).Write(ctx, []byte{9}, 0) })
			mustWait(t, "a fence", me.RMA.NewFence().Wait)
			mustWait(t, "a broadcast", func(ctx context.Context) error { return me.RMA.Everywhere(me.Heap(0).Segment).Write(ctx, word, 8) })
			must(t, me.Heap(2).Write(t.Context(), word, 0)) // another PE is not held up
			pipe := me.Heap(1).Pipe()
			must(t, pipe.Write(t.Context(), []byte{2}, 0))
			mustWait(t, "a pipelined put", pipe.Sync)

			resume()
			must(t, <-first)
			must(t, me.Heap(1).Get(t.Context(), word, 0))
			if word[0] != 2 {
				t.Errorf("the byte is %d, not the later put's", word[0])
			}
		})
	}
}

func TestAnAbandonedGatherStopsAndLeavesThePEWorking(t *testing.T) {
	pes := jobtest.Start(t, 2, heapSize)
	me := pes[0]
	copy(pes[1].Bytes, "late row")
	binary.LittleEndian.PutUint64(me.Bytes, heapSize/8) // the first row of PE 1, and then row 0
	caught, _ := me.Stall(t, 0)
	caller := interrupt.New(t.Context())
	gathered := background(func() error {
		return me.RMA.Gather(caller.Context(), rma.Indexed{Table: me.Heap(rma.EveryPE), Packed: rma.Place{File: me.Heap(0), Offset: 4096}, Index: rma.Place{File: me.Heap(0)}, Count: 2, Size: 8})
	})
	<-caught
	caller.EndUpTo(interrupt.StageTerminated, nil)
	select {
	case err := <-gathered:
		t.Fatalf("a signal ended it half way, with %v", err)
	case <-time.After(20 * time.Millisecond):
	}
	caller.Close()
	if _, uncertain := errors.AsType[*rma.Uncertain](<-gathered); !uncertain {
		t.Error("it did not say that it may have happened")
	}
	row := make([]byte, 8)
	must(t, me.Heap(0).Get(t.Context(), row, 4096))
	if !bytes.Equal(row, make([]byte, 8)) {
		t.Errorf("the row is %q", row)
	}
}

func TestALostPutIsReportedOnceToEachDescriptor(t *testing.T) {
	pes := jobtest.Start(t, 2, heapSize)
	me := pes[0]
	pipe, before := me.Heap(1).Pipe(), me.RMA.NewFence()
	caught, resume := me.Stall(t, 0)
	must(t, pipe.Write(t.Context(), []byte{1}, 0))
	<-caught
	pes[1].Peers.Leave()
	resume()
	lost := func(f *rma.Fence) bool {
		_, is := errors.AsType[*rma.LostPut](f.Wait(t.Context()))
		return is
	}
	if got := []bool{lost(before), lost(before), lost(me.RMA.NewFence())}; !slices.Equal(got, []bool{true, false, true}) {
		t.Errorf("before its writer had heard: %v", got)
	}
	if pipe.Sync(t.Context()) == nil || pipe.Write(t.Context(), []byte{1}, 0) == nil || lost(me.RMA.NewFence()) {
		t.Error("the pipe must stay failed, and later descriptors must not hear of it")
	}
}

func TestRacingBroadcastsLeaveEveryPartTheSame(t *testing.T) {
	pes := jobtest.Start(t, 5, heapSize)
	for round := range 100 {
		must(t, parallel.Each(3, func(i int) error {
			all := pes[i].RMA.Everywhere(pes[i].Heap(i).Segment)
			if i == 2 {
				return all.Zero(t.Context(), 6, 4)
			}
			return all.Write(t.Context(), bytes.Repeat([]byte{byte(2*round + i)}, 8), int64(4*i))
		}))
		var parts [5][16]byte
		for pe := range parts {
			must(t, pes[0].Heap(pe).Get(t.Context(), parts[pe][:], 0))
			if parts[pe] != parts[0] {
				t.Fatalf("round %d: PE 0 has %v and PE %d has %v", round, parts[0], pe, parts[pe])
			}
		}
	}
}

func TestALongOverlappingCopyIsAMemmove(t *testing.T) {
	const size = 40 << 20
	me := jobtest.Start(t, 1, size)[0]
	for i := 0; i < size; i += 4096 {
		binary.LittleEndian.PutUint32(me.Bytes[i:], uint32(i))
	}
	want := bytes.Clone(me.Bytes)
	for _, c := range [][2]int64{{4100, 0}, {0, 8200}} {
		copy(want[c[0]:], want[c[1]:][:size-8200])
		must(t, me.RMA.Copy(t.Context(), rma.Place{File: me.Heap(0), Offset: c[0]}, rma.Place{File: me.Heap(0), Offset: c[1]}, size-8200))
		if !bytes.Equal(me.Bytes, want) {
			t.Errorf("from %d to %d, the bytes differ", c[1], c[0])
		}
	}
}
