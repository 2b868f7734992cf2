package state

import (
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
)

// plan is what a change means for this PE's catalogue. Committing it cannot fail.
type plan struct {
	change
	vote
	finished chan struct{}

	target *Segment      // kept, perhaps with a new name or size; nil if there is none yet
	victim *Segment      // removed
	memory *heap.Segment // for a new or a longer target
}

// check finds what is wrong with a change whatever the catalogue holds.
func (c change) check() error {
	if c.Size < 0 || c.Reserve < 0 {
		return errno.New(syscall.EINVAL, "SIZE: %d is negative", min(c.Size, c.Reserve))
	}
	if c.Kind == resizing {
		return nil
	}
	names := []string{string(c.Name)}
	if c.Kind == renaming {
		names = append(names, string(c.To))
	}
	for _, name := range names {
		if err := CheckName(name); err != nil {
			return err
		}
		if name == HeapName && c.Kind != allocating && c.Kind != creating {
			return errno.New(syscall.EPERM, "%s cannot be replaced, renamed or removed", HeapName)
		}
	}
	return nil
}

// missing is the error, if it is one, when no PE has the segment.
func (c change) missing() error {
	switch c.Kind {
	case resizing:
		return heap.ErrStale
	case removing, renaming:
		return errno.New(syscall.ENOENT, "NAME: there is no segment %q", c.Name)
	}
	return nil
}

func (k *Catalogue) plan(c change) (*plan, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	p := &plan{change: c, finished: make(chan struct{})}
	k.mu.RLock()
	named, numbered, other := k.byName[string(c.Name)], k.byID[c.ID], k.byName[string(c.To)]
	k.mu.RUnlock()
	taken := func(name []byte) error { return errno.New(syscall.EEXIST, "segment %q exists", name) }

	if c.Kind != resizing && c.missing() == nil && (c.ID < firstFreeID || numbered != nil) {
		return nil, errno.New(syscall.EINVAL, "segment number %d is taken", c.ID)
	}
	switch c.Kind {
	case creating:
		if p.target = named; named != nil && !c.Reuse {
			return nil, taken(c.Name)
		}
	case replacing:
		p.victim = named
	case allocating:
		// An empty one may be another PE's `truncate`, caught between open and ftruncate.
		if p.target = named; named != nil && named.Size() != c.Size && (named.Size() > 0 || named.current.Load().Memory.Fixed()) {
			return nil, errno.New(syscall.EEXIST, "SIZE: segment %q exists with %d bytes, not %d: free it first", c.Name, named.Size(), c.Size)
		}
	case resizing:
		if p.target = numbered; c.ID < firstFreeID {
			return nil, errno.New(syscall.EPERM, "%s cannot be resized", HeapName)
		} else if numbered != nil && numbered.Size() != c.Size && (numbered.Size() != c.From || c.Size < c.From) {
			return nil, errno.New(syscall.EEXIST, "another PE gave the segment %d bytes, not %d", numbered.Size(), c.Size)
		}
	case removing:
		if p.victim = named; named != nil {
			p.Existing = named.ID
		}
	case renaming:
		if p.target = named; other != nil && !c.Reuse {
			return nil, taken(c.To)
		} else if other != named {
			p.victim = other
		}
	default:
		return nil, errno.New(syscall.EINVAL, "unknown change %q", c.Kind)
	}
	if p.target != nil {
		p.Existing = p.target.ID
	}
	err := k.provide(p)
	p.Retires = p.victim != nil || p.target != nil && p.memory != nil
	return p, err
}

// provide finds the memory that a plan needs.
func (k *Catalogue) provide(p *plan) (err error) {
	isNew := p.target == nil && p.missing() == nil
	if !isNew && (p.target == nil || p.target.ID == heapID) {
		return nil
	}
	k.mu.RLock()
	need, count := max(p.Size, p.Reserve), len(k.byName)
	if !isNew {
		need -= p.target.reserved
	}
	k.mu.RUnlock()
	if err := k.checkRoom(need); err != nil {
		return err
	}
	switch inbox := k.memory.Inbox; {
	case isNew && p.victim == nil && count >= MostSegments:
		return errno.New(syscall.ENOSPC, "a job can have at most %d segments", MostSegments)
	case isNew:
		p.memory, err = heap.New(string(p.Name), p.Size, inbox)
	case p.Size > p.target.Size():
		p.memory, err = p.target.current.Load().Memory.Grow(p.Size, inbox)
	}
	if errno.IsOutOfDescriptors(err) {
		return errno.New(syscall.EMFILE, "PE %d cannot make the segment: %v", k.net.PE(), err)
	} else if err != nil {
		return errno.New(syscall.ENOSPC, "PE %d cannot make the segment: %v", k.net.PE(), err)
	}
	if p.memory != nil {
		k.memory.Place(p.memory)
	}
	return nil
}

func (k *Catalogue) checkRoom(need int64) error {
	if need <= 0 {
		return nil
	}
	if _, free := k.Space(); need > free {
		limit := k.memory.Limit
		return errno.New(syscall.ENOSPC, "SIZE: PE %d needs %d more bytes and has room for %d: %s has %d bytes for %d PEs",
			k.net.PE(), need, free, limit.Of, limit.Bytes, len(k.net.Near()))
	}
	return nil
}

// commit applies a plan. A new segment gets id. It returns the extents that it retired.
func (k *Catalogue) commit(p *plan, id uint64) (retired []*Extent) {
	k.mu.Lock()
	defer k.mu.Unlock()
	defer func() {
		for _, e := range retired {
			e.retire()
		}
		k.memory.Inbox.Ring() // for those who wait on a word in them
	}()
	if s := p.victim; s != nil {
		delete(k.byName, s.name)
		delete(k.byID, s.ID)
		k.reserved -= s.reserved
		s.remove()
		retired = append(retired, s.current.Load())
	}
	s := p.target
	switch {
	case s == nil && p.memory == nil, s != nil && s.ID == heapID:
		return retired
	case s == nil:
		s = newSegment(id, string(p.Name), p.memory)
		k.byName[s.name], k.byID[id] = s, s
		k.reserved += s.reserved
	case p.memory != nil:
		retired = append(retired, s.current.Swap(newExtent(s.ID, p.memory)))
	}
	reserved := max(s.reserved, p.Reserve, s.Size())
	if p.Seal || p.Kind == allocating && p.target == nil {
		reserved = s.Size()
		if err := s.current.Load().Memory.Seal(); err != nil {
			k.net.Log().Warn("cannot seal a segment", "name", s.name, "error", err)
		}
	}
	k.reserved += reserved - s.reserved
	s.reserved = reserved
	if p.Kind == renaming {
		delete(k.byName, s.name)
		s.name = string(p.To)
		k.byName[s.name] = s
	} else if p.Kind != resizing {
		s.stamp.Store(p.Stamp)
	}
	return retired
}
