package rma

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

// A PE that restarts has lost its parts of the segments. They must not read as zeros that
// nobody wrote, so only puts may touch such a part, until they have covered all of it or
// its PE has zeroed it. Puts are one-sided, so each writer tells the PE what it has covered.

// ErrLost is the error for reading a lost part.
var ErrLost = errno.New(syscall.EIO, "the part was lost when its PE restarted: write all of it, or allocate it again on that PE")

// lostParts is what this PE knows of parts that were lost.
type lostParts struct {
	mu      sync.RWMutex
	covered map[*state.Segment]*ranges // of its own
	whole   map[partOf]bool            // other PEs' that are known to be whole again
}

type partOf struct {
	segment     *state.Segment
	incarnation int64
}

type coverRequest struct {
	Segment peer.Ref
	Spans   []heap.Span
}

// coverPart tells a PE which spans of its part have been written. It answers whether the part is still lost.
const coverPart rpc.Method[coverRequest, bool] = "cover"

func (f File) lostError() error { return fmt.Errorf("%s: %w", f, ErrLost) }

// isLost asks the file's PE only if that has restarted since the segment was made.
func (f File) isLost(ctx context.Context, link *peer.Link) (bool, error) {
	if link == nil {
		return f.Segment.IsLost(), nil
	}
	if !f.Segment.Predates(link.Member()) {
		return false, nil
	}
	parts, part := &f.engine.lost, partOf{f.Segment, link.Member().Incarnation}
	parts.mu.RLock()
	whole := parts.whole[part]
	parts.mu.RUnlock()
	if whole {
		return false, nil
	}
	lost, err := peer.CallOver(ctx, link, coverPart, coverRequest{Segment: f.Segment.Ref()})
	if err != nil || lost {
		return lost, err
	}
	parts.mu.Lock()
	defer parts.mu.Unlock()
	if parts.whole == nil {
		parts.whole = map[partOf]bool{}
	}
	parts.whole[part] = true
	context.AfterFunc(f.Segment.Life(), func() {
		parts.mu.Lock()
		defer parts.mu.Unlock()
		delete(parts.whole, part)
	})
	return false, nil
}

// cover follows a put to a lost part, which has written the spans at their Remote offsets.
func (f File) cover(a access, spans []heap.Span) error {
	if a.Link == nil {
		f.engine.lost.cover(f.Segment, spans)
		return nil
	}
	for some := range slices.Chunk(spans, batchSpans) {
		if _, err := peer.CallOver(f.engine.net.Life(), a.Link, coverPart, coverRequest{f.Segment.Ref(), some}); err != nil {
			return err
		}
	}
	return nil
}

// applyToLost allows only zeroing, since every other op depends on what was there.
func (f File) applyToLost(a access, ops []heap.Op) error {
	var spans []heap.Span
	for _, op := range ops {
		if op.Kind != heap.Zero {
			return f.lostError()
		}
		spans = append(spans, heap.Span{Remote: op.Offset, Len: int64(op.Args[0])})
	}
	if err := a.Region.Apply(ops); err != nil {
		return MayHaveHappened(err)
	}
	return f.cover(a, spans)
}

func (e *Engine) answerCover(ctx context.Context, r coverRequest) (bool, error) {
	s, err := e.catalogue.Resolve(ctx, r.Segment)
	if err != nil {
		return false, err
	}
	if err := heap.CheckSpans(r.Spans, s.Size()); err != nil {
		return false, err
	}
	e.lost.cover(s, r.Spans)
	return s.IsLost(), nil
}

func (parts *lostParts) cover(s *state.Segment, spans []heap.Span) {
	parts.mu.Lock()
	defer parts.mu.Unlock()
	if !s.IsLost() {
		return
	}
	covered := parts.covered[s]
	if covered == nil {
		if parts.covered == nil {
			parts.covered = map[*state.Segment]*ranges{}
		}
		covered = new(ranges)
		parts.covered[s] = covered
		context.AfterFunc(s.Life(), func() {
			parts.mu.Lock()
			defer parts.mu.Unlock()
			delete(parts.covered, s)
		})
	}
	for _, span := range spans {
		if span.Len > 0 {
			covered.add(uint64(span.Remote), uint64(span.Remote+span.Len-1))
		}
	}
	if len(*covered) == 1 && (*covered)[0] == (byteRange{0, uint64(s.Size() - 1)}) {
		s.MarkWhole()
	}
}
