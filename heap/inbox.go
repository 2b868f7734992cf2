package heap

import (
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// Note is a small message from one PE to another.
type Note [3]uint64

// Inbox is a segment that holds a PE's bell and one ring of notes for each sender.
// PEs on the same host map it, so they signal each other through memory alone.
type Inbox struct{ *Segment }

const ringSize = 1024 // also the room for the header

type header struct {
	armed  uint32 // a futex: 1 while the owner may be asleep
	pinned atomic.Uint32
	_      [120]byte // keeps punches, which every get reads, off the cache line that waiters write
	// punches counts the holes that have been made in any segment of the PE.
	punches atomic.Uint64
}

type ring struct {
	posted, taken atomic.Uint64
	notes         [(ringSize - 16) / 24]Note
}

// ErrInboxFull means that a Post must be tried again later.
var ErrInboxFull = errno.New(unix.EAGAIN, "the PE's inbox is full")

// NewInbox makes the inbox of a PE in a job of npes.
func NewInbox(npes int) (*Inbox, error) {
	s, err := New("inbox", int64(npes+1)*ringSize, nil)
	if err != nil {
		return nil, err
	}
	s.inbox = s
	return &Inbox{s}, nil
}

// MapInbox maps another PE's inbox, taking over file.
func MapInbox(file *os.File, size int64) (*Inbox, error) {
	if err := CheckRange(0, ringSize, size); err != nil {
		_ = file.Close()
		return nil, err
	}
	s, err := Map(file, size, nil)
	if err != nil {
		return nil, err
	}
	s.inbox = s
	return &Inbox{s}, nil
}

func (s *Segment) header() *header     { return word[header](s.mem) }
func (s *Segment) ring(pe int64) *ring { return word[ring](s.mem[(pe+1)*ringSize:]) }

func (s *Segment) post(from int64, note Note) error {
	if from < 0 || from >= s.Size()/ringSize-1 {
		return errno.New(unix.ERANGE, "the inbox has no ring for PE %d", from)
	}
	s.posting.Lock()
	defer s.posting.Unlock()
	r := s.ring(from)
	next := r.posted.Load()
	if next-r.taken.Load() >= uint64(len(r.notes)) {
		return ErrInboxFull
	}
	r.notes[next%uint64(len(r.notes))] = note
	r.posted.Store(next + 1)
	return nil
}

// Take removes the oldest note from a PE. Calls must not overlap.
func (in *Inbox) Take(from int) (Note, bool) {
	r := in.ring(int64(from))
	next := r.taken.Load()
	if next == r.posted.Load() {
		return Note{}, false
	}
	note := r.notes[next%uint64(len(r.notes))]
	r.taken.Store(next + 1)
	return note, true
}

// Ring makes this goroutine's stores visible to every CPU, and wakes the segment's owner if
// it waits for a change. Only stores to memory that Resident or Bytes gave need a call.
func (s *Segment) Ring() {
	fence()
	if s.inbox == nil {
		return
	}
	armed := &s.inbox.header().armed
	if atomic.LoadUint32(armed) == 1 && atomic.CompareAndSwapUint32(armed, 1, 0) {
		wake(armed)
	}
}

// Arm makes the next Ring end the next Sleep. Look at the memory between the two.
func (in *Inbox) Arm() { atomic.StoreUint32(&in.header().armed, 1) }

// Sleep blocks until the bell has rung since Arm, or for limit. It reports whether
// it rang. Stores through mappings and by RDMA do not ring.
func (in *Inbox) Sleep(limit time.Duration) (rang bool) {
	armed := &in.header().armed
	sleepWhile(armed, 1, limit)
	return atomic.SwapUint32(armed, 0) == 0
}
