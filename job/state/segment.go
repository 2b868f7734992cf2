package state

import (
	"context"
	"math"
	"sync/atomic"

	"shmemfs/heap"
	"shmemfs/internal/refs"
	"shmemfs/job/peer"
)

// Segment is memory of one name and size on every PE.
type Segment struct {
	ID      uint64 // the same on every PE, and never used again
	current atomic.Pointer[Extent]
	stamp   atomic.Int64 // of the last change that gave it to every PE
	life    context.Context
	remove  context.CancelFunc

	// Guarded by Catalogue.mu.
	name     string
	reserved int64 // what it may grow to without asking for memory
}

func newSegment(id uint64, name string, memory *heap.Segment) *Segment {
	s := &Segment{ID: id, name: name, reserved: memory.Size()}
	s.life, s.remove = context.WithCancel(context.Background())
	s.stamp.Store(math.MaxInt64)
	s.current.Store(newExtent(id, memory))
	return s
}

// Size is the segment's length in bytes.
func (s *Segment) Size() int64 { return s.current.Load().Memory.Size() }

// Ref names the segment, at its present size, to a peer.
func (s *Segment) Ref() peer.Ref { return s.current.Load().Ref() }

// Life ends when the segment is removed or replaced.
func (s *Segment) Life() context.Context { return s.life }

// Predates reports whether the segment was allocated before a PE of that incarnation started, which then has no part of it.
func (s *Segment) Predates(incarnation int64) bool { return incarnation > s.stamp.Load() }

// Hold keeps the present extent usable until its Release.
func (s *Segment) Hold() (*Extent, error) {
	for {
		if e := s.current.Load(); e.users.Acquire() {
			return e, nil
		} else if s.current.Load() == e {
			return nil, heap.ErrStale
		}
	}
}

// Extent is a segment at one size. Growing a segment retires its extent for a new one.
type Extent struct {
	Memory *heap.Segment    // this PE's part
	Parts  peer.Attachments // the other PEs' parts

	id      uint64
	users   refs.Count
	drained chan struct{} // closed once it is retired and unused
}

func newExtent(id uint64, memory *heap.Segment) *Extent {
	return &Extent{id: id, Memory: memory, drained: make(chan struct{})}
}

// Ref names the extent to a peer.
func (e *Extent) Ref() peer.Ref { return peer.Ref{ID: e.id, Size: e.Memory.Size()} }

// Release undoes one Hold.
func (e *Extent) Release() {
	if e.users.Release() {
		e.detach()
	}
}

func (e *Extent) retire() {
	if e.users.Close() {
		e.detach()
	}
}

func (e *Extent) detach() {
	e.Parts.Close()
	close(e.drained)
}
