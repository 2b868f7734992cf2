package transporttest

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/transport"
)

// RunStoppable checks the contract of transport.Stoppable, for a transport whose regions have it.
func RunStoppable(t *testing.T, connect func(*testing.T) *Pair) {
	for name, check := range map[string]func(*testing.T, *Pair){
		"CallsToASilentPeerStop":        callsToASilentPeerStop,
		"AStoppedGetLeavesMemoryAlone":  aStoppedGetLeavesMemoryAlone,
		"ALongGetStops":                 aLongGetStops,
		"AnEndedContextSendsNothing":    anEndedContextSendsNothing,
		"ALiveContextCostsNoAllocation": aLiveContextCostsNoAllocation,
	} {
		t.Run(name, func(t *testing.T) { check(t, connect(t)) })
	}
}

var errGivenUp = errors.New("given up by the test")

// wantStop ends call's context after a moment, and checks that it returns the cause promptly.
func wantStop(t *testing.T, what string, call func(context.Context) error) error {
	// The limit leaves room for a busy or emulated host, and is far below any transport's timeout.
	const moment, limit = 50 * time.Millisecond, time.Second
	ctx, cancel := context.WithTimeoutCause(t.Context(), moment, errGivenUp)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	if late := time.Since(start) - moment; !errors.Is(err, errGivenUp) || late > limit {
		t.Errorf("%s gave %v, %v after its context ended", what, err, late)
	}
	return err
}

// wantWorking checks that a region, whose segment holds at least 16 bytes, still carries each kind of call.
func wantWorking(t *testing.T, region transport.Region) {
	t.Helper()
	got := make([]byte, 8)
	must(t, region.Put([]byte{40, 0, 0, 0, 0, 0, 0, 0}, []heap.Span{{Remote: 8, Len: 8}}))
	add := []heap.Op{{Kind: heap.Add, Width: 8, Offset: 8, Args: [3]uint64{2}}}
	must(t, region.Apply(add))
	must(t, region.Get(got, []heap.Span{{Remote: 8, Len: 8}}))
	if add[0].Result != 40 || got[0] != 42 {
		t.Errorf("adding 2 to 40 found %d and left %d", add[0].Result, got[0])
	}
}

// callsToASilentPeerStop makes more calls than a connection has room for. So some wait
// for an answer, some for a new stream, and some for their turn.
func callsToASilentPeerStop(t *testing.T, p *Pair) {
	silence := p.reconnectThroughRelay(t)
	segment, region := p.Segment(t, 4096)
	segment.Bytes()[0] = 7
	stoppable := region.(transport.Stoppable)
	resume := silence()
	var buffers [12][8]byte
	var ops [len(buffers)][1]heap.Op
	var group sync.WaitGroup
	for i := range buffers {
		ops[i][0] = heap.Op{Kind: heap.Fetch, Width: 8}
		group.Go(func() {
			_ = wantStop(t, "get", func(ctx context.Context) error { return stoppable.GetUntil(ctx, buffers[i][:], whole(buffers[i][:])) })
		})
		group.Go(func() {
			_ = wantStop(t, "fetch", func(ctx context.Context) error { return stoppable.ApplyUntil(ctx, ops[i][:]) })
		})
	}
	group.Wait()
	resume()
	// A device gives a connection up by itself if its fabric stays cut for longer than it retries.
	if err := region.Apply([]heap.Op{{Kind: heap.Fetch, Width: 8}}); p.CutFabric == nil || !errors.Is(err, unix.EHOSTDOWN) {
		wantWorking(t, region)
	}
	for i := range buffers {
		if buffers[i][0] != 0 || ops[i][0].Result != 0 {
			t.Errorf("a late answer reached call %d after it had returned", i)
		}
	}
}

// aStoppedGetLeavesMemoryAlone reads into exported memory, which a device may write to directly.
func aStoppedGetLeavesMemoryAlone(t *testing.T, p *Pair) {
	const size = 1 << 20
	silence := p.reconnectThroughRelay(t)
	_, region := p.Segment(t, size)
	ones := bytes.Repeat([]byte{1}, size)
	must(t, region.Put(ones, whole(ones)))
	local := exported(t, p.Initiator, size, nil).Bytes()
	resume := silence()
	err := wantStop(t, "get", func(ctx context.Context) error {
		return region.(transport.Stoppable).GetUntil(ctx, local, whole(local))
	})
	resume()
	if errors.Is(err, unix.EHOSTDOWN) {
		wantErrno(t, "the next get", region.Get(ones, whole(ones)), unix.EHOSTDOWN)
		time.Sleep(300 * time.Millisecond) // for a late answer to come
	} else {
		wantWorking(t, region)
	}
	if bytes.Contains(local, []byte{1}) {
		t.Error("bytes arrived after the get had returned")
	}
}

func aLongGetStops(t *testing.T, p *Pair) {
	const size = 4 << 20
	_, region := p.Segment(t, size)
	local := make([]byte, size)
	spans := slices.Repeat(whole(local), 16_000) // 62 GiB
	_ = wantStop(t, "get", func(ctx context.Context) error { return region.(transport.Stoppable).GetUntil(ctx, local, spans) })
	wantWorking(t, region)
}

func anEndedContextSendsNothing(t *testing.T, p *Pair) {
	segment, region := p.Segment(t, 4096)
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errGivenUp)
	err := region.(transport.Stoppable).ApplyUntil(ctx, []heap.Op{{Kind: heap.Add, Width: 8, Args: [3]uint64{1}}})
	wantWorking(t, region)
	if !errors.Is(err, errGivenUp) || segment.Bytes()[0] != 0 {
		t.Errorf("the add gave %v and left %d", err, segment.Bytes()[0])
	}
}

func aLiveContextCostsNoAllocation(t *testing.T, p *Pair) {
	_, region := p.Segment(t, 4096)
	stoppable := region.(transport.Stoppable)
	local, spans, ops := make([]byte, 8), []heap.Span{{Len: 8}}, []heap.Op{{Kind: heap.Fetch, Width: 8}}
	allocations := func(ctx context.Context) float64 {
		return testing.AllocsPerRun(100, func() {
			must(t, stoppable.GetUntil(ctx, local, spans))
			must(t, stoppable.ApplyUntil(ctx, ops))
		})
	}
	// The averages are rounded down, so they can differ by one where some calls sleep.
	if endless, live := allocations(context.Background()), allocations(t.Context()); live > endless+1 {
		t.Errorf("two calls allocate %v times with a context that can end, and %v times without", live, endless)
	}
}
