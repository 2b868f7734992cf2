//go:build cgo

package rdma

import (
	"context"
	"errors"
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

	posting sync.RWMutex  // read-locked to use qp, and write-locked to retire it
	credits chan struct{} // a semaphore for flights
	asking  chan struct{} // a lock: an initiator has one request out at a time

	// Only a target's endpoint uses these.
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
	e := &endpoint{rail: r, qp: qp, target: target, credits: make(chan struct{}, flightsPerPeer), asking: make(chan struct{}, 1), drained: make(chan struct{}), replying: map[uint64]bool{}}
	e.life, e.end = context.WithCancelCause(context.Background())
	e.markDrained, e.closed = sync.OnceFunc(func() { close(e.drained) }), sync.OnceFunc(e.destroy)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.endpoints[qp.Number] = e
	return e
}

// fail ends the endpoint's life without waiting for the device. e may be nil.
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
	e.posting.Lock() // later calls of use see that life has ended, and post nothing
	e.qp.Halt()
	e.posting.Unlock()
	if e.target {
		// Collect the shared buffers that it had taken, which destroying it would lose.
		select {
		case <-e.drained:
		case <-time.After(20 * time.Millisecond): // not every device reports that it has drained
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

// use runs do on the queue pair. It fails with errBroken if that has failed, or if do does.
func (e *endpoint) use(do func() error) error {
	e.posting.RLock()
	defer e.posting.RUnlock()
	if e.life.Err() != nil {
		return errBroken
	}
	if err := do(); err != nil {
		e.end(err)
		return errBroken
	}
	return nil
}

var (
	// errBroken means that the endpoint's life has ended. failure gives the cause.
	errBroken = errors.New("the endpoint has failed")
	// errStopped means that the caller's context ended while its work was still with the device.
	errStopped = errors.New("the call was given up")
)

// await waits for the slot's completion. It fails with errBroken, or with errStopped,
// after which the slot can be awaited again.
func (e *endpoint) await(ctx context.Context, s *slot) (ibv.Completion, error) {
	r, options := e.rail, &e.rail.owner.options
	var stop <-chan struct{}
	if len(s.done) == 0 && !spin.Until(options.Spin, func() bool { return r.tryPoll() && len(s.done) > 0 }) {
		stop = ctx.Done()
		r.notify(1)
		defer r.sleepers.Add(-1)
		silence := time.AfterFunc(options.Timeout, func() { e.end(errno.Silent("it", options.Timeout)) })
		defer silence.Stop()
	}
	var c ibv.Completion
	select {
	case c = <-s.done:
		s.armed = false
	case <-stop:
		return c, errStopped
	case <-e.life.Done():
		var came bool
		c, came = s.disarm()
		if !came {
			return c, errBroken
		}
	}
	if c.Status != ibv.Success {
		e.end(c.Status)
		return c, errBroken
	}
	return c, nil
}

// finishInBackground waits for work that its caller gave up, and calls release once the
// device has no more use for the slots. That work must touch only the rail's own memory.
func (e *endpoint) finishInBackground(slots []*slot, release func()) {
	e.rail.background.Go(func() {
		defer release()
		for _, s := range slots {
			if !s.armed {
				continue
			}
			if _, err := e.await(context.Background(), s); err != nil {
				e.close()
				return
			}
		}
	})
}

// failure destroys the queue pair, so that buffers can be used again, and says why.
func (e *endpoint) failure() error {
	e.close()
	return e.lost()
}

// lost is the error for an endpoint whose life has ended.
func (e *endpoint) lost() error {
	cause := context.Cause(e.life)
	return transport.Lost(fmt.Errorf("%s: %w", e.rail.choice.Name(), cause))
}
