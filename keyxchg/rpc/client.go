package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"shmemfs/internal/errno"
)

// None stands for no argument or no result.
type None struct{}

// Method names a call that takes an In and gives an Out.
type Method[In, Out any] string

// Client makes calls over one connection.
type Client struct {
	channel
	life context.Context
	end  context.CancelCauseFunc

	mu      sync.Mutex
	last    uint64
	waiting map[uint64]chan frame
}

// NewClient takes over conn. It gives the server up after timeout of silence;
// name is what errors then call the server.
func NewClient(conn net.Conn, name string, timeout time.Duration) *Client {
	c := &Client{channel: channel{conn: conn, timeout: timeout}, waiting: map[uint64]chan frame{}}
	c.life, c.end = context.WithCancelCause(context.Background())
	go c.beat()
	go func() {
		if err := c.deliver(); errors.Is(err, os.ErrDeadlineExceeded) {
			c.Close(errno.Silent(name, timeout))
		} else {
			c.Close(errno.New(syscall.EHOSTDOWN, "the connection to %s was lost: %v", name, err))
		}
	}()
	return c
}

// Life ends with the connection. Its cause is what calls fail with from then on.
func (c *Client) Life() context.Context { return c.life }

// Close ends the connection. Only the first cause counts.
func (c *Client) Close(cause error) {
	c.end(cause)
	_ = c.conn.Close()
}

func (c *Client) beat() {
	const beatsPerTimeout = 8
	ticker := time.NewTicker(c.timeout / beatsPerTimeout)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			c.send(frame{})
		case <-c.life.Done():
			return
		}
	}
}

func (c *Client) deliver() error {
	for {
		f, err := c.receive()
		if err != nil {
			return err
		}
		c.mu.Lock()
		if reply := c.waiting[f.ID]; reply != nil {
			reply <- f
			delete(c.waiting, f.ID)
		}
		c.mu.Unlock()
	}
}

// cancelGrace is how long a cancelled call waits to learn whether it took effect.
const cancelGrace = 400 * time.Millisecond

// Unanswered is the error of a cancelled call whose server has not said whether it took effect.
type Unanswered struct {
	error
	// Await blocks until the server answers or the connection ends, and gives the call's real error.
	Await func() error
}

func (u *Unanswered) Unwrap() error { return u.error }

// Call runs the method on c's server. If ctx ends, so does the handler's context. The call
// still gives the handler's result if that comes promptly, and otherwise fails as Unanswered.
func (m Method[In, Out]) Call(ctx context.Context, c *Client, in In) (out Out, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	reply, err := c.exchange(ctx, frame{Method: string(m), Body: body})
	switch {
	case err != nil:
		return out, err
	case reply.Errno == syscall.EINTR && ctx.Err() != nil:
		return out, context.Cause(ctx)
	case reply.Errno != 0:
		return out, reply.failure()
	}
	return out, json.Unmarshal(reply.Body, &out)
}

func (c *Client) exchange(ctx context.Context, call frame) (frame, error) {
	reply := make(chan frame, 1)
	c.mu.Lock()
	c.last++
	call.ID = c.last
	c.waiting[call.ID] = reply
	c.mu.Unlock()
	c.send(call)

	if f, answered, err := c.awaitReply(reply, ctx.Done()); answered {
		return f, err
	}
	go c.send(frame{ID: call.ID, Cancel: true})
	grace, cancel := context.WithTimeout(context.Background(), cancelGrace)
	defer cancel()
	if f, answered, err := c.awaitReply(reply, grace.Done()); answered {
		return f, err
	}
	return frame{}, &Unanswered{context.Cause(ctx), func() error {
		f, _, err := c.awaitReply(reply, nil)
		return cmp.Or(err, f.failure())
	}}
}

// awaitReply counts the end of the connection as an answer.
func (c *Client) awaitReply(reply <-chan frame, giveUp <-chan struct{}) (_ frame, answered bool, _ error) {
	select {
	case f := <-reply:
		return f, true, nil
	case <-giveUp:
		return frame{}, false, nil
	case <-c.life.Done():
		if len(reply) > 0 {
			return <-reply, true, nil
		}
		return frame{}, true, context.Cause(c.life)
	}
}

// failure is the error that a reply carries, or nil.
func (f frame) failure() error {
	if f.Errno == 0 {
		return nil
	}
	return &errno.Error{Code: f.Errno, Message: f.Message}
}
