package ctl

import (
	"context"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job"
	"shmemfs/job/collective"
	"shmemfs/job/rma"
)

// batch is neighbouring lines that go to a PE in one message and run there in order:
// atomics on one file, or plain copies between the same two. Any other line is alone.
type batch struct {
	first   command
	verb    string
	lines   int
	ops     []heap.Op
	words   []word // the type of each op's reply; with no width if it gives none
	replies int
	spans   []heap.Span
}

const mostInBatch = 4096

func (b *batch) accepts(c *command) bool {
	first := &b.first
	return b.lines == 0 || b.lines < mostInBatch &&
		!first.isAlone() && !c.isAlone() && first.timeout == noTimeout && c.timeout == noTimeout &&
		first.target.Is(c.target) && first.source.Is(c.source)
}

func (b *batch) add(verb string, c *command) {
	b.lines++
	if b.lines == 1 {
		b.first, b.verb = *c, verb
	}
	switch {
	case c.source.Segment != nil:
		b.spans = append(b.spans, c.span)
	case c.replies:
		b.ops, b.words = append(b.ops, c.op), append(b.words, c.word)
		b.replies++
	case !c.isAlone():
		b.ops, b.words = append(b.ops, c.op), append(b.words, word{})
	}
}

func (b *batch) reset() { *b = batch{ops: b.ops[:0], words: b.words[:0], spans: b.spans[:0]} }

// After its timeout, a transfer gets finishingTime to end by itself, which is longer than a cancelled
// call waits to learn its fate. Then it is abandoned, and gets stoppingTime to stop touching this host's memory.
const finishingTime, stoppingTime = 500 * time.Millisecond, 300 * time.Millisecond

func (b *batch) run(ctx context.Context, j *job.Job, fence *rma.Fence) error {
	limit := b.first.timeout
	if limit == noTimeout {
		return b.perform(ctx, j, fence)
	}
	timed, tooLate := interrupt.New(ctx), errno.New(syscall.ETIMEDOUT, "timeout=%v passed", limit)
	defer timed.Close()
	defer time.AfterFunc(limit, func() { timed.EndUpTo(interrupt.StageTerminated, tooLate) }).Stop()
	if b.first.collective != nil { // which knows when it is safe to stop waiting
		return b.perform(timed.Context(), j, fence)
	}

	// A write to a silent PE cannot be cut short, so it runs apart from its writer.
	running, outcome := *b, make(chan error, 1)
	go func() { outcome <- running.perform(timed.Context(), j, fence) }()
	for _, patience := range []time.Duration{max(limit, limit+finishingTime), stoppingTime} {
		select {
		case err := <-outcome:
			return err
		case <-time.After(patience):
			timed.EndUpTo(interrupt.StageAbandoned, tooLate)
		}
	}
	b.ops, b.spans = nil, nil // the write that goes on keeps them
	if b.first.target.Segment == nil {
		return tooLate
	}
	return rma.MayHaveHappened(tooLate)
}

func (b *batch) perform(ctx context.Context, j *job.Job, fence *rma.Fence) error {
	c := &b.first
	if c.collective != nil {
		return c.collective(ctx, collective.Call{Timed: c.timeout != noTimeout, Fence: fence})
	}
	if err := fence.Wait(ctx); err != nil {
		return err
	}
	switch {
	case c.run != nil:
		return c.run(ctx)
	case len(b.spans) > 0:
		return j.RMA.CopySpans(ctx, c.target, c.source, b.spans)
	}
	return c.target.Apply(ctx, b.ops)
}
