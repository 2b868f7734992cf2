package state

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/refs"
	"shmemfs/job/peer"
	"shmemfs/job/state/machine"
	"shmemfs/keyxchg"
)

// Segment is memory of one name and size on every PE. This PE makes its part at first use.
type Segment struct {
	ID        uint64 // the same on every PE, and never used again
	catalogue *Catalogue
	size      atomic.Int64
	current   atomic.Pointer[Extent] // nil until the part is made
	lost      atomic.Bool
	life      context.Context
	remove    context.CancelFunc

	name string // guarded by Catalogue.mu

	mu     sync.Mutex // held while current changes
	sealed bool
}

func (k *Catalogue) newSegment(id uint64, name string, size int64) *Segment {
	s := &Segment{ID: id, catalogue: k, name: name}
	s.life, s.remove = context.WithCancel(context.Background())
	s.size.Store(size)
	return s
}

// segmentOf makes a segment of memory that exists already.
func (k *Catalogue) segmentOf(id uint64, name string, memory *heap.Segment) *Segment {
	s := k.newSegment(id, name, memory.Size())
	s.current.Store(newExtent(id, memory))
	return s
}

// Size is the segment's length in bytes.
func (s *Segment) Size() int64 { return s.size.Load() }

// Ref names the segment, at its present size, to a peer.
func (s *Segment) Ref() peer.Ref { return peer.Ref{ID: s.ID, Size: s.Size()} }

// Life ends when the segment is removed or replaced.
func (s *Segment) Life() context.Context { return s.life }

// Predates reports whether a member has restarted since the segment was made. Its part was then lost.
func (s *Segment) Predates(m keyxchg.Member) bool {
	return m.Restarted && s.ID >= firstFreeID && machine.SegmentIndex(s.ID) < uint64(m.Incarnation)
}

// IsLost reports whether this PE's part was lost in a restart, and has not been made whole since.
func (s *Segment) IsLost() bool { return s.lost.Load() }

// MarkWhole says that every byte of this PE's part has been written.
func (s *Segment) MarkWhole() { s.lost.Store(false) }

// Hold keeps the present extent usable until its Release.
func (s *Segment) Hold() (*Extent, error) {
	if e := s.current.Load(); e != nil && e.Memory.Size() == s.Size() && e.users.Acquire() {
		return e, nil
	}
	name := s.catalogue.Name(s)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return nil, heap.ErrStale
	}
	if err := s.provideLocked(name); err != nil {
		code := syscall.ENOSPC
		if errno.IsOutOfDescriptors(err) {
			code = syscall.EMFILE
		}
		return nil, errno.New(code, "PE %d cannot make its part of segment %q: %v", s.catalogue.net.PE(), name, err)
	}
	e := s.current.Load()
	e.users.Acquire() // It is retired only under the lock.
	return e, nil
}

// provideLocked gives this PE's part the segment's size.
func (s *Segment) provideLocked(name string) (err error) {
	k, old := s.catalogue, s.current.Load()
	var memory *heap.Segment
	switch {
	case old == nil:
		memory, err = heap.New(name, s.Size(), k.memory.Inbox)
	case old.Memory.Size() < s.Size():
		memory, err = old.Memory.Grow(s.Size(), k.memory.Inbox)
	}
	if err != nil {
		return err
	}
	if memory != nil {
		k.memory.Place(memory)
		s.current.Store(newExtent(s.ID, memory))
		k.freeSoon(old)
	}
	if s.sealed {
		return s.current.Load().Memory.Seal()
	}
	return nil
}

// follow takes a new size from the job's state.
func (s *Segment) follow(to machine.Segment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := to.Size != s.Size() || to.Sealed != s.sealed
	s.size.Store(to.Size)
	s.sealed = to.Sealed
	if changed && s.current.Load() != nil {
		_ = s.provideLocked(string(to.Name)) // If that fails, Hold tries again and reports it.
	}
}

// end makes the segment stale, and returns its extent, if it has one, for the caller to free.
func (s *Segment) end() *Extent {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove()
	return s.current.Load()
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
