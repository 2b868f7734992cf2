// Package jobtest starts whole jobs inside one process, for the unit tests of the layers above the transports.
package jobtest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/job"
	"shmemfs/job/peer"
	"shmemfs/job/rma"
	"shmemfs/job/state"
	"shmemfs/keyxchg"
	"shmemfs/transport"
	"shmemfs/transport/tcp"
)

// Timeout is the jobs' timeout.
const Timeout = 5 * time.Second

// PE is one PE of a job whose PEs reach each other over TCP.
type PE struct {
	*job.Job
	Bytes []byte // its heap
	valve *valve
}

// Start joins that many PEs, each with a heap of size bytes. They leave when the test ends.
func Start(t testing.TB, npes int, size int64) []*PE {
	t.Helper()
	terms, key := keyxchg.Terms{Job: rand.Text(), NPEs: npes, Size: size}, keyxchg.NewKey()
	pes := make([]*PE, npes)
	for i := range pes {
		inbox, err := heap.NewInbox(npes)
		Must(t, err)
		memory, err := heap.New(state.HeapName, size, inbox)
		Must(t, err)
		pe := &PE{Bytes: memory.Bytes(), valve: &valve{Transport: tcp.New(tcp.Options{Timeout: Timeout})}}
		pe.Job, err = job.New(
			peer.Config{Terms: terms, PE: i, Key: key, Timeout: Timeout, Log: slog.New(slog.DiscardHandler), Transports: []transport.Transport{pe.valve}},
			state.Memory{Inbox: inbox, Heap: memory, Limit: heap.Limit{Bytes: 1 << 28}, Place: func(*heap.Segment) {}})
		Must(t, err)
		t.Cleanup(pe.Close)
		Must(t, pe.Join(t.Context()))
		pes[i] = pe
	}
	for _, pe := range pes {
		Must(t, pe.AwaitEveryone(t.Context()))
	}
	return pes
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Heap is a PE's part of the heap, as this PE reaches it.
func (p *PE) Heap(pe int) rma.File { return p.RMA.File(pe, p.Catalogue.Lookup(state.HeapName)) }

// Stall holds up one transfer, as a silent peer would: the PE's next after skipping that many.
// caught is closed when it has begun, and resume lets it go on.
func (p *PE) Stall(t testing.TB, skip int) (caught <-chan struct{}, resume func()) {
	s := &stall{caught: make(chan struct{}), resumed: make(chan struct{})}
	s.skip.Store(int64(skip))
	resume = sync.OnceFunc(func() { close(s.resumed) })
	t.Cleanup(resume)
	p.valve.stall.Store(s)
	return s.caught, resume
}

type stall struct {
	skip            atomic.Int64
	caught, resumed chan struct{}
}

// valve is a transport whose transfers can be held up.
type valve struct {
	transport.Transport
	stall atomic.Pointer[stall]
}

func (v *valve) pass(ctx context.Context) error {
	s := v.stall.Load()
	if s == nil || s.skip.Add(-1) != -1 {
		return nil
	}
	close(s.caught)
	return block.Until(ctx, s.resumed)
}

func (v *valve) Connect(ctx context.Context, p transport.Peer) (transport.Conn, error) {
	conn, err := v.Transport.Connect(ctx, p)
	return valveConn{conn, v}, err
}

type valveConn struct {
	transport.Conn
	valve *valve
}

func (c valveConn) Attach(key transport.Key) (transport.Region, error) {
	region, err := c.Conn.Attach(key)
	if err != nil {
		return nil, err
	}
	return valveRegion{region, region.(transport.Stoppable), c.valve}, nil
}

// valveRegion lets notes and loads through, so that a stall counts only transfers of data.
type valveRegion struct {
	transport.Region
	transport.Stoppable
	valve *valve
}

func (r valveRegion) Put(local []byte, spans []heap.Span) error {
	_ = r.valve.pass(context.Background())
	return r.Region.Put(local, spans)
}

func (r valveRegion) Apply(ops []heap.Op) error {
	_ = r.valve.pass(context.Background())
	return r.Region.Apply(ops)
}

func (r valveRegion) GetUntil(ctx context.Context, local []byte, spans []heap.Span) error {
	if err := r.valve.pass(ctx); err != nil {
		return err
	}
	return r.Stoppable.GetUntil(ctx, local, spans)
}
