package rpc

import (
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

// Call runs the method on c's server. If ctx ends, so does the handler's context,
// and the call still gives the handler's result if that comes promptly.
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
		return out, &errno.Error{Code: reply.Errno, Message: reply.Message}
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

	cancelled := ctx.Done()
	var giveUp <-chan time.Time
	for {
		select {
		case f := <-reply:
			return f, nil
		case <-cancelled:
			cancelled, giveUp = nil, time.After(cancelGrace)
			go c.send(frame{ID: call.ID, Cancel: true})
		case <-giveUp:
			return frame{}, context.Cause(ctx)
		case <-c.life.Done():
			if len(reply) > 0 {
				return <-reply, nil
			}
			return frame{}, context.Cause(c.life)
		}
	}
}
