package ctl

import (
	"context"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/job"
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
		first.run == nil && c.run == nil && first.timeout == noTimeout && c.timeout == noTimeout &&
		first.target.Is(c.target) && first.source.Is(c.source)
}

func (b *batch) add(verb string, c *command) {
	if b.lines++; b.lines == 1 {
		b.first, b.verb = *c, verb
	}
	switch {
	case c.source.Segment != nil:
		b.spans = append(b.spans, c.span)
	case c.replies:
		b.ops, b.words = append(b.ops, c.op), append(b.words, c.word)
		b.replies++
	case c.run == nil:
		b.ops, b.words = append(b.ops, c.op), append(b.words, word{})
	}
}

func (b *batch) reset() { *b = batch{ops: b.ops[:0], words: b.words[:0], spans: b.spans[:0]} }

func (b *batch) run(ctx context.Context, j *job.Job, fence *job.Fence) error {
	limit := b.first.timeout
	if limit != noTimeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, errno.New(syscall.ETIMEDOUT, "timeout=%v passed", limit))
		defer cancel()
	}
	if err := fence.Wait(ctx); err != nil {
		return err
	}
	if limit == noTimeout {
		return b.perform(ctx, j)
	}
	return b.performWithin(ctx, j)
}

func (b *batch) perform(ctx context.Context, j *job.Job) error {
	switch c := &b.first; {
	case c.run != nil:
		return c.run(ctx)
	case len(b.spans) > 0:
		return j.CopySpans(ctx, c.target, c.source, b.spans)
	}
	return b.first.target.Apply(ctx, b.ops)
}

// performWithin keeps a timeout even when a transfer to a silent PE cannot be cut short.
func (b *batch) performWithin(ctx context.Context, j *job.Job) error {
	var outcome error
	running, done := *b, make(chan struct{})
	go func() {
		outcome = running.perform(ctx, j)
		close(done)
	}()
	select {
	case <-done:
		return outcome
	case <-ctx.Done():
	}
	// After EINTR the line is sent again, so its fate must be known.
	var giveUp <-chan time.Time
	if ctx.Err() == context.DeadlineExceeded {
		giveUp = time.After(500 * time.Millisecond) // longer than a cancelled call waits to learn its fate
	}
	select {
	case <-done:
		return outcome
	case <-giveUp:
	}
	b.ops, b.spans = nil, nil // the line keeps them
	if target := running.first.target; target.Segment != nil {
		resume := target.Obstruct()
		go func() {
			<-done
			resume()
		}()
		return job.MayHaveHappened(context.Cause(ctx))
	}
	return context.Cause(ctx)
}
