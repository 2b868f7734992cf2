package fuseloop

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/internal/interrupt"
	"shmemfs/internal/proc"
)

// The package comment says what these times are for. Together they keep a blocked caller
// killable within a second.
const (
	abandonAfter     = 450 * time.Millisecond
	answerAfter      = 200 * time.Millisecond
	presumeDeadAfter = 200 * time.Millisecond
)

// call is a request in progress. One call serves many requests, one after another, and
// makes a new context only when signals may have ended the last one.
type call struct {
	loop   *Loop
	batch  *requestBatch // that it is a member of, or nil
	unique atomic.Uint64 // the kernel's number for the request; 0 between requests

	// Only the worker changes these, and only between requests.
	source *interrupt.Source
	caller proc.Thread
	opcode uint32

	mu    sync.Mutex
	state callState
}

// callState starts from zero for each request.
type callState struct {
	watched     bool // a goroutine is following the caller's signals
	interrupted bool // the kernel has sent an INTERRUPT
	repeatable  bool // the caller may safely send the request again
	answered    bool // the loop has replied, although the handler is still running
}

type callKey struct{}

// callOf returns nil for a context that is not a request's.
func callOf(ctx context.Context) *call {
	c, _ := ctx.Value(callKey{}).(*call)
	return c
}

// MarkRepeatable says that no harm is done if the caller sends the request again while its
// handler is still running. The loop may then answer any signal with EINTR, not only a fatal one.
func MarkRepeatable(ctx context.Context) {
	if c := callOf(ctx); c != nil {
		c.markRepeatable()
	}
}

// WatchIfSlow follows the caller's signals even without an INTERRUPT, once the request has
// taken 100 ms. FLUSH needs this, because the kernel sends no INTERRUPT for the files that a
// killed process closes. Call stop before the handler returns.
func WatchIfSlow(ctx context.Context) (stop func() bool) {
	c := callOf(ctx)
	if c == nil {
		return func() bool { return false }
	}
	unique := c.unique.Load()
	return time.AfterFunc(100*time.Millisecond, func() { c.watch(unique, false) }).Stop
}

func (c *call) init(l *Loop) {
	c.loop = l
	c.renewContext()
}

func (c *call) renewContext() {
	c.source = interrupt.New(context.WithValue(c.loop.life, callKey{}, c))
}

func (c *call) begin(header *fuse.InHeader) {
	c.caller, c.opcode = proc.Thread(header.Pid), header.Opcode
	c.unique.Store(header.Unique)
}

func (c *call) markRepeatable() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.repeatable = true
}

// finish ends the request, and reports whether it still needs its reply.
func (c *call) finish() (needsReply bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unique.Store(0)
	if c.state.watched {
		c.source.Close()
		c.renewContext()
	}
	needsReply = !c.state.answered
	c.state = callState{}
	return needsReply
}

// watch follows the signals of the request's caller from now until the request ends.
func (c *call) watch(unique uint64, interrupted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unique.Load() != unique {
		return
	}
	c.state.interrupted = c.state.interrupted || interrupted
	if !c.state.watched {
		c.state.watched = true
		w := &signalWatch{call: c, unique: unique, caller: c.caller}
		c.loop.Go(w.run)
	}
}

// signalWatch is what is known of the signals of one request's caller.
type signalWatch struct {
	call   *call
	unique uint64
	caller proc.Thread

	urgency     proc.Urgency // the highest so far
	risenAt     time.Time    // when urgency last rose
	abandonedAt time.Time    // when StageAbandoned ended, if it has
}

// run looks often just after a signal, and less often as time goes by.
func (w *signalWatch) run() {
	for pause := time.Millisecond; w.call.loop.life.Err() == nil; {
		before := w.urgency
		if done := w.step(w.caller.Urgency()); done {
			return
		}
		switch {
		case w.urgency > before:
			pause = time.Millisecond
		case w.urgency > proc.Calm:
			pause = min(2*pause, 25*time.Millisecond)
		default:
			pause = min(2*pause, 100*time.Millisecond)
		}
		time.Sleep(pause)
	}
}

// step acts on one look at the caller, and reports whether there is nothing more to do.
func (w *signalWatch) step(urgency proc.Urgency, visible bool) (done bool) {
	c := w.call
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unique.Load() != w.unique {
		return true
	}
	if !visible {
		urgency = w.presumedUrgency(c.state.interrupted)
	}
	if urgency > w.urgency {
		w.urgency, w.risenAt = urgency, time.Now()
		stage := interrupt.StageSignalled
		if urgency >= proc.Terminating {
			stage = interrupt.StageTerminated
		}
		c.source.EndUpTo(stage, nil)
	}
	switch {
	case !w.mayAbandonLocked():
	case w.abandonedAt.IsZero():
		w.abandonedAt = time.Now()
		c.source.EndUpTo(interrupt.StageAbandoned, nil)
		if c.batch != nil {
			c.batch.abandon()
		}
	case time.Since(w.abandonedAt) >= answerAfter:
		code := syscall.EINTR
		if !visible && !c.state.repeatable {
			code = syscall.ECANCELED
		}
		c.state.answered = true
		c.loop.refuse(w.unique, code)
		return true
	}
	return false
}

// presumedUrgency stands in for the signals of a caller that /proc does not show.
func (w *signalWatch) presumedUrgency(interrupted bool) proc.Urgency {
	switch {
	case !interrupted:
		return proc.Calm
	case w.urgency > proc.Calm && time.Since(w.risenAt) >= presumeDeadAfter:
		return proc.Dying
	}
	return proc.Signalled
}

func (w *signalWatch) mayAbandonLocked() bool {
	c := w.call
	switch {
	case !w.abandonedAt.IsZero():
		return true
	case w.urgency == proc.Calm || time.Since(w.risenAt) < abandonAfter:
		return false
	case c.opcode == opOpen || c.opcode == opCreate:
		return false
	}
	return w.urgency == proc.Dying || c.state.repeatable
}
