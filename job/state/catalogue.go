// Package state is what every PE of a job must agree on: the catalogue of segments.
// It holds this PE's part of each, and the changes that PE 0 puts in order.
package state

import (
	"context"
	"slices"
	"strings"
	"sync"
	"syscall"
	"unicode"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
)

// HeapName is the segment that every job starts with.
const HeapName = "heap"

// Every PE has these segments from its start. Only the heap has a name.
const (
	heapID      uint64 = 1
	inboxID     uint64 = peer.InboxID
	stageID     uint64 = 3
	firstFreeID uint64 = 4
)

const stageSize = 16 << 20

// Limits of the catalogue.
const (
	LongestName  = 255
	MostSegments = 16384
)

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

	net     *peer.Network
	memory  Memory
	changes changes

	mu       sync.RWMutex
	byName   map[string]*Segment
	byID     map[uint64]*Segment
	reserved int64 // by all segments but the heap
}

// New starts a catalogue that holds only the heap. It takes the memory over.
func New(net *peer.Network, memory Memory) (*Catalogue, error) {
	stage, err := heap.New("stage", stageSize, memory.Inbox)
	if err != nil {
		return nil, err
	}
	first := newSegment(heapID, HeapName, memory.Heap)
	k := &Catalogue{net: net, memory: memory, Inbox: newSegment(inboxID, "", memory.Inbox.Segment), Stage: newSegment(stageID, "", stage)}
	k.byName = map[string]*Segment{HeapName: first}
	k.byID = map[uint64]*Segment{heapID: first, inboxID: k.Inbox, stageID: k.Stage}
	k.changes.ordering = block.NewMutex()

	net.OfferMemory(k.withMemory)
	peer.Handle(net, proposeChange, k.order)
	peer.Handle(net, prepareChange, k.prepare)
	peer.Handle(net, finishChange, k.finish)
	peer.Handle(net, purgeChange, k.purge)
	peer.Handle(net, recallVerdict, k.recall)
	return k, nil
}

// StageBytes is the memory of this PE's stage, which lasts until Close.
func (k *Catalogue) StageBytes() []byte { return k.Stage.current.Load().Memory.Bytes() }

// Close frees every segment. No other call may be in progress.
func (k *Catalogue) Close() {
	k.abandonChange()
	k.freeRetired()
	for _, s := range k.byID {
		k.free(s.current.Load())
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
func (k *Catalogue) Scratch(size int64) (_ *Segment, free func(), _ error) {
	if err := k.checkRoom(size); err != nil {
		return nil, nil, err
	}
	memory, err := heap.New("scratch", size, nil)
	if err != nil {
		return nil, nil, err
	}
	s := newSegment(0, "", memory)
	return s, func() { k.free(s.current.Load()) }, nil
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

// Lookup finds a segment in this PE's copy of the catalogue, or gives nil.
func (k *Catalogue) Lookup(name string) *Segment {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return k.byName[name]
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

// Has reports whether a PE has the segment: one that restarted since it was allocated does not.
func (k *Catalogue) Has(pe int, s *Segment) bool {
	return pe == k.net.PE() || k.net.Member(pe).Incarnation < s.stamp.Load()
}

// Space returns the bytes that segments may take on each PE, and how many of them are free.
func (k *Catalogue) Space() (total, free int64) {
	total = k.memory.Limit.Bytes / int64(len(k.net.Near()))
	k.mu.RLock()
	defer k.mu.RUnlock()
	return total, max(total-k.reserved, 0)
}

// Resolve finds the segment that a peer means. The peer may be a step ahead in a change.
func (k *Catalogue) Resolve(ctx context.Context, r peer.Ref) (*Segment, error) {
	for {
		finished := k.changes.finished()
		k.mu.RLock()
		s := k.byID[r.ID]
		k.mu.RUnlock()
		if s != nil && s.Size() >= r.Size {
			return s, nil
		}
		if finished == nil {
			return nil, heap.ErrStale
		}
		patient, cancel := context.WithTimeoutCause(ctx, k.net.Timeout(), heap.ErrStale)
		err := block.Until(patient, finished)
		cancel()
		if err != nil {
			return nil, err
		}
	}
}

// CheckName fails unless a segment may have that name.
func CheckName(name string) error {
	switch {
	case len(name) > LongestName:
		return errno.New(syscall.ENAMETOOLONG, "NAME has %d bytes, and the limit is %d", len(name), LongestName)
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") || strings.ContainsFunc(name, unicode.IsSpace):
		return errno.New(syscall.EINVAL, "NAME %q must be a file name with no white space", name)
	}
	return nil
}
