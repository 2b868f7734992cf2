package tcp

import (
	"context"
	"errors"
	"net"
	"sync"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/transport"
)

// mostLanes bounds the connections to one peer, and so the requests in flight to it.
const mostLanes = 8

// conn is the lanes to one peer. It lends each to one request at a time, and dials
// another when all are busy.
type conn struct {
	options  Options
	peer     transport.Peer
	requests chan struct{} // a semaphore, held from borrow to giveBack
	life     context.Context
	end      context.CancelCauseFunc

	mu       sync.Mutex
	idle     []*lane
	busy     map[*lane]bool
	returned chan struct{} // if not nil, it is closed when a lane is next given back
}

func (c *conn) dial(ctx context.Context) (*lane, error) {
	// ctx is not the parent, or the dialer could report its deadline just before ctx
	// itself does, and that would look like a peer that cannot be reached.
	dialing, cancel := context.WithTimeout(c.life, c.options.Timeout)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	stream, err := c.peer.Dial(dialing)
	if err != nil {
		return nil, errno.ExplainDescriptors(err)
	}
	return newLane(dialing, stream, ask, c.options)
}

// borrow returns a lane whose reads and writes fail once ctx has ended.
func (c *conn) borrow(ctx context.Context) (*lane, error) {
	if err := transport.Acquire(ctx, c.requests); err != nil {
		return nil, err
	}
	l, err := c.findLane(ctx)
	if err != nil {
		<-c.requests
		return nil, err
	}
	l.socket.request = ctx
	return l, nil
}

func (c *conn) findLane(ctx context.Context) (*lane, error) {
	if l, err := c.takeIdle(); l != nil || err != nil {
		return l, err
	}
	l, err := c.dial(ctx)
	switch {
	case err == nil:
		return c.addBusy(l)
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case errno.IsOutOfDescriptors(err):
		return c.awaitIdle(ctx, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return nil, c.failLocked(err)
}

// takeIdle gives nil and no error if every lane is busy.
func (c *conn) takeIdle() (*lane, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.takeIdleLocked()
}

func (c *conn) takeIdleLocked() (*lane, error) {
	if c.life.Err() != nil {
		return nil, transport.Lost(context.Cause(c.life))
	}
	if len(c.idle) == 0 {
		return nil, nil
	}
	l := c.idle[len(c.idle)-1] // the one whose far end is likeliest to be polling
	c.idle = c.idle[:len(c.idle)-1]
	c.busy[l] = true
	return l, nil
}

func (c *conn) addBusy(l *lane) (*lane, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		_ = l.socket.Close()
		return nil, transport.Lost(context.Cause(c.life))
	}
	c.busy[l] = true
	return l, nil
}

// awaitIdle waits for one of the lanes that exist, when no other can be opened.
// If there are none, it fails with the reason for that, dialErr.
func (c *conn) awaitIdle(ctx context.Context, dialErr error) (*lane, error) {
	for {
		c.mu.Lock()
		l, err := c.takeIdleLocked()
		if err == nil && len(c.busy) == 0 {
			err = dialErr
		}
		if c.returned == nil {
			c.returned = make(chan struct{})
		}
		returned := c.returned
		c.mu.Unlock()
		if l != nil || err != nil {
			return l, err
		}
		select {
		case <-returned:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// giveBack ends a request, and returns the error that the lane met, if any.
func (c *conn) giveBack(l *lane, request verb) error {
	ctx := l.socket.request
	l.socket.request = context.Background()
	c.mu.Lock()
	defer c.mu.Unlock()
	<-c.requests
	delete(c.busy, l)
	if c.returned != nil {
		close(c.returned)
		c.returned = nil
	}
	if l.err == nil && c.life.Err() == nil {
		c.idle = append(c.idle, l)
		return nil
	}
	// A lane that stopped in mid-message cannot be used again. The other lanes can, unless
	// the peer may still run something that must not come after their requests.
	_ = l.socket.Close()
	switch {
	case l.err == nil:
		return nil
	case ctx.Err() != nil && errors.Is(l.err, errStopped):
		return context.Cause(ctx)
	case request == verbGet && errors.Is(l.err, heap.ErrCut):
		return heap.ErrCut
	}
	return c.failLocked(l.err)
}

// failLocked ends every lane, and returns the error for calls that find the connection so.
func (c *conn) failLocked(cause error) error {
	c.end(cause)
	for _, l := range c.idle {
		_ = l.socket.Close()
	}
	c.idle = nil
	for l := range c.busy {
		l.socket.interrupt()
	}
	return transport.Lost(context.Cause(c.life))
}

func (c *conn) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.failLocked(net.ErrClosed)
}
