package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"shmemfs/internal/errno"
)

// mostCalls bounds the calls that one client may have running, most of them blocked waits.
const mostCalls = 16384

// Handlers are the methods that a server offers.
type Handlers map[string]func(context.Context, json.RawMessage) (json.RawMessage, error)

// Names lists the methods, in order.
func (h Handlers) Names() []string { return slices.Sorted(maps.Keys(h)) }

// Handle adds the method to h.
func (m Method[In, Out]) Handle(h Handlers, handle func(context.Context, In) (Out, error)) {
	h[string(m)] = func(ctx context.Context, body json.RawMessage) (json.RawMessage, error) {
		var in In
		if err := json.Unmarshal(body, &in); err != nil {
			return nil, errno.New(syscall.EPROTO, "malformed %s call: %v", m, err)
		}
		out, err := handle(ctx, in)
		if err != nil {
			return nil, err
		}
		return json.Marshal(out)
	}
}

// Serve answers calls until conn fails, is silent for timeout, or ctx ends. Then
// it closes conn, cancels the handlers and waits for them.
func Serve(ctx context.Context, conn net.Conn, timeout time.Duration, handlers Handlers) (silent bool) {
	s := &server{channel: channel{conn: conn, timeout: timeout}, handlers: handlers, cancels: map[uint64]context.CancelFunc{}}
	defer s.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	for {
		f, err := s.receive()
		switch {
		case err != nil || ctx.Err() != nil:
			return errors.Is(err, os.ErrDeadlineExceeded)
		case f.ID == 0:
			s.send(frame{})
		case f.Cancel:
			s.cancel(f.ID)
		default:
			s.start(ctx, f)
		}
	}
}

type server struct {
	channel
	handlers Handlers
	running  sync.WaitGroup

	mu      sync.Mutex
	cancels map[uint64]context.CancelFunc
}

func (s *server) cancel(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cancel := s.cancels[id]; cancel != nil {
		cancel()
		delete(s.cancels, id)
	}
}

func (s *server) start(life context.Context, call frame) {
	handle := s.handlers[call.Method]
	if handle == nil {
		s.send(frame{ID: call.ID, Errno: syscall.ENOSYS, Message: "unknown call " + call.Method})
		return
	}
	s.mu.Lock()
	if len(s.cancels) >= mostCalls || s.cancels[call.ID] != nil {
		s.mu.Unlock()
		s.send(frame{ID: call.ID, Errno: syscall.EAGAIN, Message: "too many calls to the PE are in progress"})
		return
	}
	ctx, cancel := context.WithCancel(life)
	s.cancels[call.ID] = cancel
	s.mu.Unlock()
	s.running.Go(func() {
		defer s.cancel(call.ID)
		body, err := handle(ctx, call.Body)
		reply := frame{ID: call.ID, Body: body}
		if err != nil {
			reply.Errno, reply.Message = errno.Of(err), err.Error()
		}
		if life.Err() == nil { // else the client learns of the lost connection, not of a cancellation
			s.send(reply)
		}
	})
}

// Invoke runs the method's handler in this process, as a call from a client would.
func (m Method[In, Out]) Invoke(ctx context.Context, h Handlers, in In) (out Out, err error) {
	body, err := json.Marshal(in)
	if err == nil {
		body, err = h[string(m)](ctx, body)
	}
	if err != nil {
		return out, err
	}
	return out, json.Unmarshal(body, &out)
}
