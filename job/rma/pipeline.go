package rma

import (
	"context"
	"slices"
	"sync"

	"shmemfs/heap"
	"shmemfs/internal/block"
)

// A queue holds about queueBytes at most; a writer then waits.
const (
	batchBytes = 16 << 20
	smallBatch = 256 << 10 // beyond which a batch takes a whole buffer, rather than grow by copying
	batchSpans = 16384
	queueBytes = 4 * batchBytes
)

// queue is the pipelined puts to one PE that have not landed. Its first batch is on its way,
// and the puts that come meanwhile gather in the last. It is never empty, and order.mu guards it.
type queue struct {
	batches []*batch
	bytes   int // of memory
}

// batch is puts from one pipe. Each stays a span of its own, even next to the one before.
// Spans land in order but the bytes of one span do not, and a put may be the flag for the one before it.
type batch struct {
	pipe  *Pipe
	after backlog // the abandoned writes that must land first
	data  []byte
	spans []heap.Span
	done  chan struct{}
}

var batchBuffers = sync.Pool{New: func() any { return new([batchBytes]byte) }}

func (q *queue) last() *batch { return q.batches[len(q.batches)-1] }

// hasRoom reports whether the last batch can take n more bytes from a pipe. q may be nil.
func (q *queue) hasRoom(from *Pipe, n int) bool {
	if q == nil || len(q.batches) == 1 {
		return false
	}
	b := q.last()
	return b.pipe == from && len(b.data)+n <= batchBytes && len(b.spans) < batchSpans
}

func (b *batch) footprint() int {
	const perSpan = 256 // enough for a batch of one, too
	return cap(b.data) + perSpan*len(b.spans)
}

func (b *batch) add(data []byte, off int64) {
	if len(b.data)+len(data) > smallBatch && cap(b.data) != batchBytes {
		b.data = append(batchBuffers.Get().(*[batchBytes]byte)[:0], b.data...)
	}
	b.spans = append(b.spans, heap.Span{Local: int64(len(b.data)), Remote: off, Len: int64(len(data))})
	b.data = append(b.data, data...)
}

// Pipe is a file whose writes return before they land. They land in order, and
// none lands after one that failed.
type Pipe struct {
	File
	fence *Fence

	// Guarded by order.mu.
	err      error
	reported bool
}

// Pipe opens a pipe to the file.
func (f File) Pipe() *Pipe { return &Pipe{File: f, fence: f.engine.NewFence()} }

// Write queues a copy of data.
func (p *Pipe) Write(ctx context.Context, data []byte, off int64) error {
	if p.engine.net.IsNear(p.PE) {
		return p.File.Write(ctx, data, off)
	}
	for {
		full, err := p.enqueue(data, off)
		if full == nil {
			return err
		}
		if err := block.Until(ctx, full); err != nil {
			return err
		}
	}
}

// enqueue accepts a put or, if the queue is full, gives a channel that is closed when it has more room.
func (p *Pipe) enqueue(data []byte, off int64) (full <-chan struct{}, _ error) {
	o := &p.engine.order
	o.mu.Lock()
	defer o.mu.Unlock()
	if p.err != nil {
		return nil, p.reportLocked()
	}
	q, after := o.queues[p.PE], o.abandonedLocked(p.PE, nil)
	if !q.hasRoom(p, len(data)) || after != nil && !slices.Equal(after, q.last().after) {
		if q == nil {
			q = new(queue)
			o.queues[p.PE] = q
			o.unlanded.Add(1)
			p.engine.net.Go(func() { o.drain(p.PE, q) })
		} else if q.bytes > queueBytes-batchBytes {
			return q.batches[0].done, nil
		}
		q.batches = append(q.batches, &batch{pipe: p, after: after, done: make(chan struct{})})
	}
	b := q.last()
	q.bytes -= b.footprint()
	b.add(data, off)
	q.bytes += b.footprint()
	return nil, nil
}

func (p *Pipe) reportLocked() error {
	if !p.reported {
		p.reported = true
		p.engine.order.unreported--
	}
	return p.err
}

// Sync waits for all of this PE's pipelined puts, and reports any failure.
func (p *Pipe) Sync(ctx context.Context) error {
	err := p.fence.Wait(ctx)
	p.engine.order.mu.Lock()
	defer p.engine.order.mu.Unlock()
	if p.err != nil {
		return p.reportLocked()
	}
	return err
}

// drain sends a queue's batches, one at a time, until there is none.
func (o *order) drain(pe int, q *queue) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(q.batches) > 0 {
		b := q.batches[0]
		if b.pipe.err == nil {
			o.mu.Unlock()
			err := b.send()
			o.mu.Lock()
			if err != nil {
				b.pipe.err, o.lastLoss = err, err
				o.losses.Add(1)
				o.unreported++
			}
		}
		q.batches, q.bytes = slices.Delete(q.batches, 0, 1), q.bytes-b.footprint()
		if cap(b.data) == batchBytes {
			batchBuffers.Put((*[batchBytes]byte)(b.data[:batchBytes]))
		}
		close(b.done)
	}
	delete(o.queues, pe)
	o.unlanded.Add(-1)
}

func (b *batch) send() error {
	life := b.pipe.engine.net.Life()
	if err := b.after.wait(life); err != nil {
		return err
	}
	a, err := b.pipe.reach(life)
	if err != nil {
		return err
	}
	return a.done(b.pipe.put(a, b.data, b.spans))
}
