package rma

import (
	"context"
	"sync"
	"sync/atomic"

	"shmemfs/internal/block"
	"shmemfs/internal/interrupt"
)

// EveryPE stands for all the PEs where one could be named: in what an operation touches,
// and as the PE of a table whose rows are numbered across the job.
const EveryPE = -1

// order knows every write that may return, or has returned, before it lands.
type order struct {
	// unlanded is len(queues) + len(writes). While it is 0, operations start without taking mu.
	unlanded atomic.Int32
	losses   atomic.Int64 // pipelined puts that have failed; changed only under mu

	mu     sync.Mutex
	queues map[int]*queue // for each PE to which pipelined puts are on their way
	writes []*write       // in progress, abandoned or not

	lastLoss   error
	unreported int // pipes that have failed and not yet told their own writer
}

// write is an operation in progress that changes the memory or the locks of one PE, or of EveryPE.
type write struct {
	pe        int
	abandoned context.Context
	index     int           // in order.writes
	done      chan struct{} // made only if another operation has to wait
}

var spareWrites = sync.Pool{New: func() any { return new(write) }}

// backlog is the writes that an operation must let land before it starts.
type backlog []<-chan struct{}

func (b backlog) wait(ctx context.Context) error {
	for _, done := range b {
		if err := block.Until(ctx, done); err != nil {
			return err
		}
	}
	return nil
}

// backlog lists the writes to a PE, or to EveryPE, that have returned and not landed.
func (o *order) backlog(pe int) (b backlog) {
	if o.unlanded.Load() == 0 {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if pe == EveryPE {
		for _, q := range o.queues {
			b = append(b, q.last().done)
		}
	} else if q := o.queues[pe]; q != nil {
		b = append(b, q.last().done)
	}
	return o.abandonedLocked(pe, b)
}

// abandonedLocked adds the abandoned writes to a PE, or to EveryPE, to b.
func (o *order) abandonedLocked(pe int, b backlog) backlog {
	for _, w := range o.writes {
		if (pe == EveryPE || w.pe == EveryPE || w.pe == pe) && w.abandoned.Err() != nil {
			if w.done == nil {
				w.done = make(chan struct{})
			}
			b = append(b, w.done)
		}
	}
	return b
}

// track makes later operations on pe wait for a write, from when abandoned ends until untrack.
//
// Callers take their backlog first and track themselves second. An operation then waits only
// for those that were tracked before it, so no two can wait for each other.
func (o *order) track(abandoned context.Context, pe int) *write {
	w := spareWrites.Get().(*write)
	o.mu.Lock()
	defer o.mu.Unlock()
	*w = write{pe: pe, abandoned: abandoned, index: len(o.writes)}
	o.writes = append(o.writes, w)
	o.unlanded.Add(1)
	return w
}

// untrack says that a write has landed or never will. w may be nil.
func (o *order) untrack(w *write) {
	if w == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	last := o.writes[len(o.writes)-1]
	o.writes[w.index], last.index = last, w.index
	o.writes = o.writes[:len(o.writes)-1]
	o.unlanded.Add(-1)
	if w.done != nil {
		close(w.done)
	}
	*w = write{}
	spareWrites.Put(w)
}

// beginRead applies the rule of order to an operation that reads the file.
func (f File) beginRead(ctx context.Context) error {
	if f.unordered {
		return nil
	}
	if err := f.engine.catalogue.CatchUp(ctx, f.Segment); err != nil {
		return err
	}
	return f.engine.order.backlog(f.PE).wait(ctx)
}

// beginWrite applies the rule of order to an operation that changes the file. Pass its result to endWrite.
func (f File) beginWrite(ctx context.Context) (*write, error) {
	if err := f.beginRead(ctx); err != nil || f.unordered {
		return nil, err
	}
	abandoned := interrupt.Abandoned(ctx)
	w := f.engine.order.track(abandoned, f.PE)
	if abandoned.Err() != nil { // a later operation may have started already, without seeing this one
		f.endWrite(w)
		return nil, context.Cause(abandoned)
	}
	return w, nil
}

func (f File) endWrite(w *write) { f.engine.order.untrack(w) }

// Unordered returns the file for use in one step of an operation that has already waited for earlier writes.
func (f File) Unordered() File {
	f.unordered = true
	return f
}

// Fence waits for the writes to all PEs, on behalf of one descriptor. It reports a failed
// pipelined put once, if that failed during the descriptor's life, or failed earlier and
// has not been reported to its own writer.
type Fence struct {
	order *order
	seen  atomic.Int64 // of order.losses
}

// NewFence starts a fence for a descriptor that has just been opened.
func (e *Engine) NewFence() *Fence {
	f := &Fence{order: &e.order}
	if e.order.losses.Load() > 0 {
		e.order.mu.Lock()
		defer e.order.mu.Unlock()
		f.seen.Store(e.order.losses.Load() - int64(min(e.order.unreported, 1)))
	}
	return f
}

// Wait blocks until every write that has returned has landed.
func (f *Fence) Wait(ctx context.Context) error {
	if err := f.order.backlog(EveryPE).wait(ctx); err != nil {
		return err
	}
	return f.takeLoss()
}

func (f *Fence) takeLoss() error {
	o := f.order
	if f.seen.Load() == o.losses.Load() {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	f.seen.Store(o.losses.Load())
	return &LostPut{o.lastLoss}
}

// LostPut is the error of a pipelined put, as other descriptors hear of it.
type LostPut struct{ cause error }

func (l *LostPut) Error() string { return "a pipelined put failed: " + l.cause.Error() }
func (l *LostPut) Unwrap() error { return l.cause }
