package heap

import (
	"errors"
	"math/bits"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A segment's pages are created when they are first written. Reading a hole through the
// mapping would create its page too, so reads first find out whether the page exists.
// A bitmap answers for the pages that are known to, and the kernel for the rest.

var (
	pageSize  = int64(os.Getpagesize())
	pageShift = uint(bits.TrailingZeros64(uint64(pageSize)))
)

// Resident returns a checked range of the memory if that is safe to use directly:
// it has no holes, and no backing file that could be cut short.
func (s *Segment) Resident(off, n int64) ([]byte, bool) {
	if s.foreign || !s.exists(off, n) {
		return nil, false
	}
	return s.mem[off:][:n], true
}

// exists reports whether a checked range has no holes.
func (s *Segment) exists(off, n int64) bool {
	s.forgetPunchedPages()
	for n > 0 {
		length, isHole := s.nextRun(off, n)
		if isHole {
			return false
		}
		off, n = off+length, n-length
	}
	return true
}

// nextRun says whether the byte at off is in a hole, and gives a length above 0 for which
// that stays so. A hole's length may be more than n; that of data is not.
func (s *Segment) nextRun(off, n int64) (length int64, isHole bool) {
	if s.foreign {
		return n, false
	}
	if known := s.resident.prefix(off, n); known > 0 {
		return known, false
	}
	// Unlike mincore, this does not take a page in swap for a hole.
	switch data, err := unix.Seek(s.fd, off, unix.SEEK_DATA); {
	case errors.Is(err, unix.ENXIO):
		return s.Size() - off, true
	case err == nil && data > off:
		return data - off, true
	}
	return min(n, s.mapRunAround(off, n)-off), false
}

// mapRunAround maps the page at off, which exists, and those next to it that exist too.
// They are likely to be wanted, and are far cheaper to map together. It returns where they end.
func (s *Segment) mapRunAround(off, n int64) (end int64) {
	const blockPages = 64
	var inCore [8 * blockPages]byte
	block := blockPages * pageSize
	base := off &^ (block - 1)
	limit := min(roundUp(off+n, block), base+int64(len(inCore))*pageSize, s.Size())
	mincore(s.mem[base:limit], inCore[:])
	first := (off - base) >> pageShift
	last := first
	for first > 0 && inCore[first-1]&1 != 0 {
		first--
	}
	for last+1 < int64(len(inCore)) && inCore[last+1]&1 != 0 {
		last++
	}
	start, end := base+first*pageSize, min(base+(last+1)*pageSize, limit)
	s.Populate(start, end-start)
	return end
}

// Populate creates and maps the pages of a checked range in one call, which spares a
// fault for each. It is for ranges that exist, or are about to be written.
func (s *Segment) Populate(off, n int64) {
	if s.resident.prefix(off, n) == n {
		return
	}
	// Shared memory that is mapped for reading is mapped for writing too, and in batches.
	// If this fails, as before Linux 5.14, the pages are faulted in one by one.
	_ = unix.Madvise(s.mem[off&^(pageSize-1):off+n], unix.MADV_POPULATE_READ)
	s.resident.add(off, n)
}

// punch gives a range's pages back, and tells every process that maps this PE's segments.
func (s *Segment) punch(off, n int64) error {
	s.resident.remove(off, n)
	err := unix.Fallocate(s.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
	s.resident.remove(off, n) // a reader may have found them again meanwhile
	if s.inbox != nil {
		count := s.inbox.header().punches.Add(1)
		s.punchesSeen.CompareAndSwap(count-1, count) // this bitmap is right already
	}
	return err
}

// forgetPunchedPages empties the bitmap if a hole has been punched through another mapping.
func (s *Segment) forgetPunchedPages() {
	if s.inbox == nil {
		return
	}
	if count := s.inbox.header().punches.Load(); count != s.punchesSeen.Load() {
		s.resident.remove(0, s.Size())
		s.punchesSeen.Store(count)
	}
}

// pageSet remembers which pages exist and are mapped in this process. A wrong bit never gives
// wrong bytes. One that is wrongly clear costs a system call, and one that is wrongly set a page.
type pageSet []atomic.Uint64

func newPageSet(size int64) pageSet { return make(pageSet, size/pageSize/64+1) }

// words yields the index of each word that covers the range, with the range's bits in it.
func (p pageSet) words(off, n int64) func(func(int64, uint64) bool) {
	return func(yield func(int64, uint64) bool) {
		for page, end := off>>pageShift, (off+n-1)>>pageShift+1; n > 0 && page < end; {
			count := min(64-page%64, end-page)
			if !yield(page/64, ^uint64(0)>>(64-count)<<(page%64)) {
				return
			}
			page += count
		}
	}
}

// prefix is how many bytes at the start of the range are on pages of the set.
func (p pageSet) prefix(off, n int64) int64 {
	for i, wanted := range p.words(off, n) {
		if missing := wanted &^ p[i].Load(); missing != 0 {
			page := 64*i + int64(bits.TrailingZeros64(missing))
			return max(page<<pageShift-off, 0)
		}
	}
	return n
}

// containsAll reports whether the spans' Remote ranges are all on pages of the set.
func (p pageSet) containsAll(spans []Span) bool {
	shift := pageShift % 64 // which spares the compiler a check for each span
	for _, span := range spans {
		page := uint64(span.Remote) >> shift
		if page == uint64(span.Remote+span.Len-1)>>shift {
			if p[page/64].Load()>>(page%64)&1 == 0 {
				return false
			}
		} else if p.prefix(span.Remote, span.Len) < span.Len {
			return false
		}
	}
	return true
}

func (p pageSet) add(off, n int64) {
	for i, pages := range p.words(off, n) {
		p[i].Or(pages)
	}
}

func (p pageSet) remove(off, n int64) {
	for i, pages := range p.words(off, n) {
		if p[i].Load()&pages != 0 { // a store would make the untouched part of a large bitmap take memory
			p[i].And(^pages)
		}
	}
}
