package state

import (
	"context"

	"shmemfs/heap"
	"shmemfs/job/peer"
	"shmemfs/job/state/machine"
)

// Alloc gives every PE a zeroed segment. One of that name and size is kept as it is,
// except that this PE's part is zeroed if it was lost.
func (k *Catalogue) Alloc(ctx context.Context, name string, size int64) error {
	if name == HeapName && size >= 0 {
		if size != k.heap.Size() {
			return machine.SizeError(name, k.heap.Size(), size)
		}
		return nil
	}
	_, _, err := k.provide(ctx, machine.Change{Kind: machine.Alloc, Name: machine.Name(name), Size: size})
	return err
}

// provide makes a change that leaves a segment. Its memory has been set aside in the job's
// state, and each PE makes its part at first use.
func (k *Catalogue) provide(ctx context.Context, c machine.Change) (_ *Segment, isNew bool, _ error) {
	result, err := k.Group.Propose(ctx, c)
	if err != nil {
		return nil, false, err
	}
	s := k.matching(peer.Ref{ID: result.ID})
	if s == nil { // Another PE has removed it already, so it is like any file that is removed while it is open.
		s = k.newSegment(result.ID, string(c.Name), 0)
		s.end()
		return s, !result.Existed, nil
	}
	if c.Kind == machine.Alloc && s.IsLost() {
		err = s.zeroIfLost()
	}
	return s, !result.Existed, err
}

func (s *Segment) zeroIfLost() error {
	e, err := s.Hold()
	if err != nil {
		return err
	}
	defer e.Release()
	s.mu.Lock() // A second caller must not zero what was written after the first had returned.
	defer s.mu.Unlock()
	if !s.IsLost() {
		return nil
	}
	err = e.Memory.Apply([]heap.Op{{Kind: heap.Zero, Args: [3]uint64{uint64(e.Memory.Size())}}})
	if err == nil {
		s.MarkWhole()
	}
	return err
}

// Flush returns when every change that this PE has given up waiting for has either been made or never will be.
func (k *Catalogue) Flush(ctx context.Context) error {
	_, err := k.Group.Propose(ctx, machine.Change{Kind: machine.Nothing})
	return err
}

// Free removes a segment from every PE.
func (k *Catalogue) Free(ctx context.Context, name string) error {
	_, err := k.Group.Propose(ctx, machine.Change{Kind: machine.Remove, Name: machine.Name(name)})
	return err
}

// Rename renames a segment on every PE.
func (k *Catalogue) Rename(ctx context.Context, name, to string, replace bool) error {
	_, err := k.Group.Propose(ctx, machine.Change{Kind: machine.Rename, Name: machine.Name(name), To: machine.Name(to), Reuse: replace})
	return err
}

// Existing says what Create does about a name that is taken.
type Existing int

// Keep makes Create return the segment that has the name.
const (
	Refuse Existing = iota
	Keep
	Replace
)

// Create gives every PE an empty segment, which may Grow until it is sealed.
func (k *Catalogue) Create(ctx context.Context, name string, existing Existing) (_ *Segment, isNew bool, _ error) {
	c := machine.Change{Kind: machine.Create, Name: machine.Name(name), Reuse: existing == Keep}
	switch {
	case existing == Replace:
		c.Kind = machine.Replace
	case name == HeapName && existing == Keep:
		return k.heap, false, nil
	case name == HeapName:
		return nil, false, machine.ExistsError(name)
	}
	return k.provide(ctx, c)
}

// Growth takes a segment From one Size to another. Reserve sets room aside for more, and Seal fixes the size.
type Growth struct {
	From, Size, Reserve int64
	Seal                bool
}

// Grow changes a segment that Create made, on every PE.
func (k *Catalogue) Grow(ctx context.Context, s *Segment, g Growth) error {
	_, err := k.Group.Propose(ctx, machine.Change{Kind: machine.Grow, ID: s.ID, From: g.From, Size: g.Size, Reserve: g.Reserve, Seal: g.Seal})
	return err
}

// Resize is Alloc for a segment that the caller has open.
func (k *Catalogue) Resize(ctx context.Context, s *Segment, size int64) error {
	name := k.Name(s)
	if k.Lookup(name) != s {
		return heap.ErrStale
	}
	_, _, err := k.provide(ctx, machine.Change{Kind: machine.Alloc, Name: machine.Name(name), Size: size, ID: s.ID})
	return err
}
