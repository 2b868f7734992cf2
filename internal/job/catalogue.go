package job

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unicode"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/refs"
	"shmemfs/job/rma/locks"
	"shmemfs/transport"
)

// HeapName is the segment that every job starts with.
const HeapName = "heap"

// Every PE has these segments from its start. Only the heap has a name.
const (
	heapID uint64 = iota + 1
	inboxID
	stageID
	firstFreeID
)

// Limits of the catalogue.
const (
	LongestName  = 255
	MostSegments = 16384
)

// Segment is memory of one name and size on every PE.
type Segment struct {
	ID      uint64 // the same on every PE, and never used again
	current atomic.Pointer[extent]
	stamp   atomic.Int64 // PE 0's clock when every PE last had it
	locks   locks.Table

	// Guarded by catalogue.mu.
	name     string
	reserved int64 // what it may grow to without asking for memory
}

// Size is the segment's length in bytes.
func (s *Segment) Size() int64 { return s.current.Load().memory.Size() }

// extent is a segment at one size, with the peers' parts that this PE has attached.
// Growing a segment retires its extent for a new one.
type extent struct {
	id      uint64
	memory  *heap.Segment
	users   refs.Count
	drained chan struct{} // closed once it is retired and unused

	mu       sync.RWMutex
	attached map[int]*attachment
}

type attachment struct {
	link      *link
	transport transport.Transport
	region    transport.Region
}

// ref names a segment to a peer, which must have it at least that long.
type ref struct {
	ID   uint64
	Size int64
}

func (e *extent) ref() ref  { return ref{e.id, e.memory.Size()} }
func (s *Segment) ref() ref { return s.current.Load().ref() }

func newSegment(id uint64, name string, memory *heap.Segment) *Segment {
	s := &Segment{ID: id, name: name, reserved: memory.Size()}
	s.stamp.Store(math.MaxInt64)
	s.current.Store(newExtent(id, memory))
	return s
}

func newExtent(id uint64, memory *heap.Segment) *extent {
	return &extent{id: id, memory: memory, drained: make(chan struct{}), attached: map[int]*attachment{}}
}

// hold keeps the present extent usable until its release.
func (s *Segment) hold() (*extent, error) {
	for {
		if e := s.current.Load(); e.users.Acquire() {
			return e, nil
		} else if s.current.Load() == e {
			return nil, heap.ErrStale
		}
	}
}

func (e *extent) release() {
	if e.users.Release() {
		e.detach()
	}
}

func (e *extent) retire() {
	if e.users.Close() {
		e.detach()
	}
}

func (e *extent) detach() {
	for _, a := range e.attached {
		a.region.Close()
	}
	e.attached = nil
	close(e.drained)
}

// free revokes an extent's keys and returns its memory.
func (j *Job) free(e *extent) {
	e.retire()
	<-e.drained
	for _, t := range j.config.Transports {
		t.Revoke(e.memory)
	}
	e.memory.Close()
}

// catalogue is this PE's copy of the list of segments.
type catalogue struct {
	inbox, stage *Segment

	mu       sync.RWMutex
	byName   map[string]*Segment
	byID     map[uint64]*Segment
	reserved int64 // by all segments but the heap
}

func (j *Job) startCatalogue() error {
	memory := j.config.Memory
	stage, err := heap.New("stage", stageSlots*chunkSize, memory.Inbox)
	if err != nil {
		return err
	}
	j.slots = make(chan int64, stageSlots)
	for slot := range int64(stageSlots) {
		j.slots <- slot * chunkSize
	}
	c, first := &j.catalogue, newSegment(heapID, HeapName, memory.Heap)
	c.inbox, c.stage = newSegment(inboxID, "", memory.Inbox.Segment), newSegment(stageID, "", stage)
	c.byName = map[string]*Segment{HeapName: first}
	c.byID = map[uint64]*Segment{heapID: first, inboxID: c.inbox, stageID: c.stage}
	return nil
}

func (j *Job) closeCatalogue() {
	j.abandonChange()
	j.freeRetired()
	for _, s := range j.catalogue.byID {
		j.free(s.current.Load())
	}
}

// Lookup finds a segment in this PE's copy of the catalogue, or gives nil.
func (j *Job) Lookup(name string) *Segment {
	j.catalogue.mu.RLock()
	defer j.catalogue.mu.RUnlock()
	return j.catalogue.byName[name]
}

// Name is what a segment is called now, or was called last.
func (j *Job) Name(s *Segment) string {
	j.catalogue.mu.RLock()
	defer j.catalogue.mu.RUnlock()
	return s.name
}

// Segments lists the named segments, in order of name.
func (j *Job) Segments() []*Segment {
	j.catalogue.mu.RLock()
	defer j.catalogue.mu.RUnlock()
	segments := make([]*Segment, 0, len(j.catalogue.byName))
	for _, s := range j.catalogue.byName {
		segments = append(segments, s)
	}
	slices.SortFunc(segments, func(a, b *Segment) int { return strings.Compare(a.name, b.name) })
	return segments
}

// Has reports whether a PE has the segment: one that restarted since it was allocated does not.
func (j *Job) Has(pe int, s *Segment) bool {
	return pe == j.PE() || j.node.Member(pe).Incarnation < s.stamp.Load()
}

// Space returns the bytes that segments may take on each PE, and how many of them are free.
func (j *Job) Space() (total, free int64) {
	total = j.config.Memory.Limit.Bytes / int64(len(j.Near()))
	j.catalogue.mu.RLock()
	defer j.catalogue.mu.RUnlock()
	return total, max(total-j.catalogue.reserved, 0)
}

// resolve finds the segment that a peer means. The peer may be a step ahead in a change.
func (j *Job) resolve(ctx context.Context, r ref) (*Segment, error) {
	for {
		settled := j.changes.settled()
		j.catalogue.mu.RLock()
		s := j.catalogue.byID[r.ID]
		j.catalogue.mu.RUnlock()
		if s != nil && s.Size() >= r.Size {
			return s, nil
		}
		if settled == nil {
			return nil, heap.ErrStale
		}
		patient, cancel := context.WithTimeoutCause(ctx, j.config.Timeout, heap.ErrStale)
		err := await(patient, settled)
		if cancel(); err != nil {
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
