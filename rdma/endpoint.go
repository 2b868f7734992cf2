//go:build cgo

package rdma

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"shmemfs/internal/errno"
	"shmemfs/internal/spin"
	"shmemfs/rdma/internal/ibv"
	"shmemfs/transport"
)

// endpoint is one end of a connection on one rail.
type endpoint struct {
	rail    *rail
	qp      *ibv.QueuePair
	target  bool
	longest int64 // message that both ends can carry
	life    context.Context
	end     context.CancelCauseFunc
	closed  func()

	posting sync.RWMutex // read-locked to use qp, and write-locked to retire it
	credits chan struct{}
	asking  sync.Mutex // an initiator has one request out at a time

	// A target's.
	markDrained func()
	drained     chan struct{}
	mu          sync.Mutex
	replying    map[uint64]bool // the inbound buffers that it is sending back
}

// flightsPerPeer leaves most of a rail's flights for others when one peer is slow.
const flightsPerPeer = 8

func shape(target bool) ibv.Shape {
	if target {
		return ibv.Shape{Sends: 16, Target: true}
	}
	return ibv.Shape{Sends: flightsPerPeer*ibv.MostWork + 4}
}

func (r *rail) adopt(qp *ibv.QueuePair, target bool) *endpoint {
	e := &endpoint{rail: r, qp: qp, target: target, credits: make(chan struct{}, flightsPerPeer), drained: make(chan struct{}), replying: map[uint64]bool{}}
	e.life, e.end = context.WithCancelCause(context.Background())
	e.markDrained, e.closed = sync.OnceFunc(func() { close(e.drained) }), sync.OnceFunc(e.destroy)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.endpoints[qp.Number] = e
	return e
}

// fail does not block. e may be nil.
func (e *endpoint) fail(cause error) {
	if e != nil {
		e.end(cause)
	}
}

// close returns when the device no longer touches memory for this endpoint.
func (e *endpoint) close() {
	e.end(net.ErrClosed)
	e.closed()
}

func (e *endpoint) destroy() {
	e.posting.Lock() // whoever comes later finds its life over
	e.qp.Halt()
	e.posting.Unlock()
	if e.target {
		// Collect the shared buffers that it had taken, which destroying it would lose.
		select {
		case <-e.drained:
		case <-time.After(20 * time.Millisecond): // not every device says
		}
		e.rail.notify(0)
	}
	e.rail.mu.Lock()
	delete(e.rail.endpoints, e.qp.Number)
	e.rail.mu.Unlock()
	e.qp.Close()
	for index := range uint64(messageCount) {
		e.replied(index)
	}
}

// use runs do on the queue pair, unless that has failed.
func (e *endpoint) use(do func() error) bool {
	e.posting.RLock()
	defer e.posting.RUnlock()
	if e.life.Err() != nil {
		return false
	}
	if err := do(); err != nil {
		e.end(err)
		return false
	}
	return true
}

// await reports whether the slot's completion came, and was a success.
func (e *endpoint) await(s *slot) (ibv.Completion, bool) {
	r, options := e.rail, &e.rail.owner.options
	if len(s.done) == 0 && !spin.Until(options.Spin, func() bool { return r.tryPoll() && len(s.done) > 0 }) {
		r.notify(1)
		defer r.sleepers.Add(-1)
		silence := time.AfterFunc(options.Timeout, func() { e.end(errno.Silent("it", options.Timeout)) })
		defer silence.Stop()
	}
	var c ibv.Completion
	select {
	case c = <-s.done:
		s.armed = false
	case <-e.life.Done():
		var came bool
		if c, came = s.disarm(); !came {
			return c, false
		}
	}
	if c.Status != ibv.Success {
		e.end(c.Status)
	}
	return c, c.Status == ibv.Success
}

// failure destroys the queue pair, so that buffers can be used again, and says why.
func (e *endpoint) failure() error {
	e.close()
	cause := context.Cause(e.life)
	return transport.Lost(fmt.Errorf("%s: %w", e.rail.choice.Name(), cause))
}
