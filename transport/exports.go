package transport

import (
	"sync"

	"shmemfs/heap"
)

// Exports numbers the segments that peers may name in requests. It never reuses
// a number. The zero value is empty.
type Exports struct {
	mu       sync.RWMutex
	last     uint64
	numbers  map[*heap.Segment]uint64
	segments map[uint64]*heap.Segment
}

// Add returns the number of s, giving it one if need be.
func (e *Exports) Add(s *heap.Segment) uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.numbers == nil {
		e.numbers, e.segments = map[*heap.Segment]uint64{}, map[uint64]*heap.Segment{}
	}
	if e.numbers[s] == 0 {
		e.last++
		e.numbers[s], e.segments[e.last] = e.last, s
	}
	return e.numbers[s]
}

// Remove forgets s.
func (e *Exports) Remove(s *heap.Segment) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.segments, e.numbers[s])
	delete(e.numbers, s)
}

// Retain returns a segment, which the caller must Release, or heap.ErrStale.
func (e *Exports) Retain(number uint64) (*heap.Segment, error) {
	e.mu.RLock()
	defer e.mu.RUnlock()
	if s := e.segments[number]; s != nil && s.Retain() {
		return s, nil
	}
	return nil, heap.ErrStale
}
