// Package state is what every PE of a job must agree on: the roster and the catalogue of
// segments. Beneath it, machine defines that state, replica keeps the PEs' copies in step,
// and group connects the replicas. This package gives each segment its memory.
package state

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/job/peer"
	"shmemfs/job/state/group"
	"shmemfs/job/state/machine"
)

// HeapName is the segment that every job starts with.
const HeapName = machine.HeapName

// Every PE has these segments from its start. Only the heap has a name.
const (
	heapID      uint64 = 1
	inboxID     uint64 = peer.InboxID
	stageID     uint64 = 3
	firstFreeID uint64 = 4
)

const stageSize = 16 << 20

const revocationDelay = 250 * time.Millisecond

// Limits of the catalogue.
const (
	LongestName  = machine.LongestName
	MostSegments = machine.MostSegments
)

// CheckName fails unless a segment may have that name.
func CheckName(name string) error { return machine.CheckName(name) }

// Memory is what a PE starts with.
type Memory struct {
	Inbox *heap.Inbox
	Heap  *heap.Segment
	Limit heap.Limit
	// Place is given each new segment, before its pages exist.
	Place func(*heap.Segment)
}

// Catalogue is this PE's copy of the list of segments. It is safe for concurrent use.
type Catalogue struct {
	// Inbox takes other PEs' notes. Stage holds the chunks of broadcasts that this PE passes on.
	Inbox, Stage *Segment
	Group        *group.Group

	net     *peer.Network
	memory  Memory
	heap    *Segment
	freeing sync.WaitGroup

	mu     sync.RWMutex
	byName map[string]*Segment
	byID   map[uint64]*Segment
}

// New starts a catalogue that holds only the heap. It takes the memory over.
func New(net *peer.Network, memory Memory) (_ *Catalogue, err error) {
	k := &Catalogue{net: net, memory: memory}
	if k.Group, err = group.New(net, group.Config{Budget: memory.Limit.Bytes, BudgetOf: memory.Limit.Of, Applied: k.follow}); err != nil {
		return nil, err
	}
	stage, err := heap.New("stage", stageSize, memory.Inbox)
	if err != nil {
		return nil, err
	}
	k.heap, k.Inbox, k.Stage = k.segmentOf(heapID, HeapName, memory.Heap), k.segmentOf(inboxID, "", memory.Inbox.Segment), k.segmentOf(stageID, "", stage)
	k.byName = map[string]*Segment{HeapName: k.heap}
	k.byID = map[uint64]*Segment{heapID: k.heap, inboxID: k.Inbox, stageID: k.Stage}
	net.OfferMemory(k.withMemory)
	return k, nil
}

// follow brings the catalogue into line with the job's state.
func (k *Catalogue) follow(state *machine.State, touched machine.Touched) {
	k.mu.Lock()
	defer k.mu.Unlock()
	ids := touched.Segments
	if touched.Everything {
		ids = nil
		for id := range k.byID {
			if id >= firstFreeID {
				ids = append(ids, id)
			}
		}
		for id := range state.Segments {
			ids = append(ids, id)
		}
	}
	for _, id := range ids {
		s := k.byID[id]
		now, exists := state.Segments[id]
		if s != nil && k.byName[s.name] == s {
			delete(k.byName, s.name)
		}
		switch {
		case !exists && s != nil:
			delete(k.byID, id)
			k.freeSoon(s.end())
		case exists && s == nil:
			s = k.newSegment(id, "", now.Size)
			s.lost.Store(now.Size > 0 && s.Predates(state.Members[k.net.PE()].Member))
			k.byID[id] = s
		}
		if exists {
			s.name = string(now.Name)
			k.byName[s.name] = s
			s.follow(now)
		}
	}
}

// StageBytes is the memory of this PE's stage, which lasts until Close.
func (k *Catalogue) StageBytes() []byte { return k.Stage.current.Load().Memory.Bytes() }

// Close frees every segment. No other call may be in progress.
func (k *Catalogue) Close() {
	k.freeing.Wait()
	for _, s := range k.byID {
		if e := s.end(); e != nil {
			k.free(e)
		}
	}
}

// freeSoon retires an extent, which may be nil, and frees it in the background.
func (k *Catalogue) freeSoon(e *Extent) {
	if e != nil {
		e.retire()
		k.memory.Inbox.Ring() // for those who wait on a word in it
		k.freeing.Go(func() {
			// Other PEs learn of the change a little later. An RDMA transfer that meets a revoked
			// key breaks its whole connection, so they get the time to stop by themselves.
			if slices.Contains(k.net.Node().Self().Transports, "verbs") {
				_ = block.For(k.net.Life(), revocationDelay)
			}
			k.free(e)
		})
	}
}

// free revokes an extent's keys and returns its memory, once nobody uses it.
func (k *Catalogue) free(e *Extent) {
	e.retire()
	<-e.drained
	k.net.Revoke(e.Memory)
	e.Memory.Close()
}

// Scratch makes a segment that only this PE knows of.
func (k *Catalogue) Scratch(size int64) (_ *Segment, free func(), err error) {
	k.Group.View(func(state *machine.State) { err = state.CheckRoom(size) })
	if err != nil {
		return nil, nil, err
	}
	memory, err := heap.New("scratch", size, nil)
	if err != nil {
		return nil, nil, err
	}
	s := k.segmentOf(0, "", memory)
	return s, func() { k.free(s.end()) }, nil
}

func (k *Catalogue) withMemory(ctx context.Context, r peer.Ref, use func(*heap.Segment)) error {
	s, err := k.Resolve(ctx, r)
	if err != nil {
		return err
	}
	e, err := s.Hold()
	if err != nil {
		return err
	}
	defer e.Release()
	use(e.Memory)
	return nil
}

// Lookup finds a segment in this PE's copy of the catalogue, which may be behind, or gives nil.
func (k *Catalogue) Lookup(name string) *Segment {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return k.byName[name]
}

// Find gives the segment that has a name now, or nil. Rather than give a stale answer, it fails with EHOSTDOWN.
func (k *Catalogue) Find(ctx context.Context, name string) (*Segment, error) {
	if name == HeapName {
		return k.heap, nil
	}
	if err := k.Group.Sync(ctx); err != nil {
		return nil, err
	}
	return k.Lookup(name), nil
}

// FindNow is Find for a caller that cannot wait. known is false if only Find can tell.
func (k *Catalogue) FindNow(name string) (_ *Segment, known bool) {
	if name == HeapName {
		return k.heap, true
	}
	if !k.Group.HasLease() {
		return nil, false
	}
	return k.Lookup(name), true
}

// FindPart is Find for the PEs' parts, which stay usable when there is no majority. It then
// goes by the names that this PE last knew, but still never claims that one does not exist.
func (k *Catalogue) FindPart(ctx context.Context, name string) (*Segment, error) {
	if s, known := k.FindNow(name); known {
		return s, nil
	}
	if k.Lookup(name) != nil {
		if err := k.Group.TrySync(ctx); err != nil {
			return nil, err
		}
		if s := k.Lookup(name); s != nil {
			return s, nil
		}
	}
	return k.Find(ctx, name)
}

// CatchUp lets this PE learn that a segment has been removed or has grown, if it has had warning of a change.
func (k *Catalogue) CatchUp(ctx context.Context, s *Segment) error {
	if s.ID < firstFreeID {
		return nil
	}
	return k.Group.CatchUp(ctx)
}

// Refresh brings Segments up to date, for a listing. For the PEs' parts it makes do without a majority, as FindPart does.
func (k *Catalogue) Refresh(ctx context.Context, forParts bool) error {
	if isNew, err := k.Group.IsNew(ctx); isNew || err != nil {
		return err
	}
	if forParts && k.net.Member(k.net.PE()).Incarnation != 0 {
		return k.Group.TrySync(ctx)
	}
	return k.Group.Sync(ctx)
}

// Name is what a segment is called now, or was called last.
func (k *Catalogue) Name(s *Segment) string {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return s.name
}

// Segments lists the named segments, in order of name.
func (k *Catalogue) Segments() []*Segment {
	k.mu.RLock()
	defer k.mu.RUnlock()
	segments := make([]*Segment, 0, len(k.byName))
	for _, s := range k.byName {
		segments = append(segments, s)
	}
	slices.SortFunc(segments, func(a, b *Segment) int { return strings.Compare(a.name, b.name) })
	return segments
}

// Space returns the bytes that segments may take on each PE, and how many of them are free.
func (k *Catalogue) Space() (total, free int64) {
	total, free = k.memory.Limit.Bytes, k.memory.Limit.Bytes
	k.Group.View(func(state *machine.State) {
		total = min(total, state.Room().Bytes)
		free = max(total-state.Reserved(), 0)
	})
	return total, free
}

// Resolve finds the segment that a peer means. The peer may know of a change that this PE has yet to apply.
func (k *Catalogue) Resolve(ctx context.Context, r peer.Ref) (*Segment, error) {
	if s := k.matching(r); s != nil {
		return s, nil
	}
	if err := k.Group.Sync(ctx); err != nil {
		return nil, err
	}
	if s := k.matching(r); s != nil {
		return s, nil
	}
	return nil, heap.ErrStale
}

func (k *Catalogue) matching(r peer.Ref) *Segment {
	k.mu.RLock()
	defer k.mu.RUnlock()
	if s := k.byID[r.ID]; s != nil && s.Size() >= r.Size {
		return s
	}
	return nil
}
