package heap

import (
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// Get copies the spans, in order, from the segment to local.
func (s *Segment) Get(local []byte, spans []Span) error { return s.move(false, local, spans) }

// Put copies the spans, in order, from local to the segment.
func (s *Segment) Put(local []byte, spans []Span) error { return s.move(true, local, spans) }

func (s *Segment) move(put bool, local []byte, spans []Span) error {
	if !s.Retain() {
		return ErrStale
	}
	defer s.Release()
	if err := CheckSpans(spans, s.Size()); err != nil {
		return err
	}
	return s.Move(put, local, spans)
}

// Move is Get or Put for a segment that the caller has retained and spans that it has checked.
func (s *Segment) Move(put bool, local []byte, spans []Span) error {
	return s.guard(func() error {
		if put {
			defer s.Ring()
			return s.putSpans(local, spans)
		}
		s.getSpans(local, spans)
		return nil
	})
}

// Load fills p from a range that the caller has checked.
func (s *Segment) Load(p []byte, off int64) error {
	return s.Move(false, p, []Span{{Remote: off, Len: int64(len(p))}})
}

// Store writes p to a range that the caller has checked. p must not overlap the range.
func (s *Segment) Store(p []byte, off int64) error {
	return s.Move(true, p, []Span{{Remote: off, Len: int64(len(p))}})
}

// lookAhead is how many spans are touched before the first of them is copied.
const lookAhead = 64

// touch starts the cache misses of many scattered rows at once, which copying would meet
// one by one. It creates their pages if they are holes.
func (s *Segment) touch(spans []Span) {
	var sum byte
	for _, span := range spans {
		if span.Len > 0 && span.Len < pageSize {
			sum += s.mem[span.Remote] + s.mem[span.Remote+span.Len-1]
		}
	}
	runtime.KeepAlive(sum) // or the compiler would drop the loads
}

func (s *Segment) getSpans(local []byte, spans []Span) {
	s.forgetPunchedPages()
	var last hole
	for len(spans) > 0 {
		batch := spans[:min(len(spans), lookAhead)]
		spans = spans[len(batch):]
		if !s.foreign && !s.resident.containsAll(batch) {
			for _, span := range batch {
				s.readSparse(local[span.Local:][:span.Len], span.Remote, &last)
			}
			continue
		}
		last = hole{}
		s.touch(batch)
		for _, span := range batch {
			CopySpan(local[span.Local:][:span.Len], s.mem[span.Remote:][:span.Len])
		}
	}
}

// hole is the last hole that a get found. It saves a system call for each row that falls in it.
// Reading data forgets it, since that data may be a flag which says that the hole has been filled.
type hole struct{ start, end int64 }

// readSparse fills p from a range that may have holes, and leaves them as holes.
func (s *Segment) readSparse(p []byte, off int64, last *hole) {
	if len(p) > FlagBytes {
		s.readRuns(p, off, last)
		return
	}
	var flag [FlagBytes]byte
	s.readRuns(flag[:len(p)], off, last)
	CopySpan(p, flag[:len(p)])
}

func (s *Segment) readRuns(p []byte, off int64, last *hole) {
	for len(p) > 0 {
		n := int64(len(p))
		if last.start <= off && off < last.end {
			n = min(n, last.end-off)
			clear(p[:n])
		} else if length, isHole := s.nextRun(off, n); isHole {
			*last = hole{off, off + length}
			continue
		} else {
			*last, n = hole{}, length
			CopySpan(p[:n], s.mem[off:][:n])
		}
		p, off = p[n:], off+n
	}
}

func (s *Segment) putSpans(local []byte, spans []Span) error {
	for len(spans) > 0 {
		batch := spans[:min(len(spans), lookAhead)]
		spans = spans[len(batch):]
		s.touch(batch)
		for _, span := range batch {
			if err := s.write(local[span.Local:][:span.Len], span.Remote); err != nil {
				return err
			}
		}
	}
	return nil
}

// write needs a guard, and does not ring.
func (s *Segment) write(p []byte, off int64) error {
	if n := int64(len(p)); n < pageSize || s.foreign || s.exists(off, n) {
		CopySpan(s.mem[off:][:n], p)
		return nil
	}
	// The kernel fills fresh pages without a fault, and without zeroing them first.
	_, err := s.file.WriteAt(p, off)
	if errors.Is(err, unix.EFAULT) { // p is another segment's memory
		return ErrCut
	}
	return err
}

// Pin stops zeroing from giving back the pages of any segment of this PE, in
// every process that maps one. A device that has registered pages would keep
// the old ones while CPUs saw new ones, so Pin must precede registration.
func (s *Segment) Pin() {
	if s.inbox != nil {
		s.inbox.header().pinned.Store(1)
	}
}

func (s *Segment) zero(off, n int64) error {
	if err := CheckRange(off, n, s.Size()); err != nil || n == 0 {
		return err
	}
	if s.foreign || s.inbox != nil && s.inbox.header().pinned.Load() != 0 {
		clear(s.mem[off:][:n])
		return nil
	}
	return s.punch(off, n)
}
