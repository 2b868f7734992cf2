package heap

import (
	"fmt"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// Span pairs Len bytes at Local in a caller's buffer with as many at Remote in a segment.
type Span struct{ Local, Remote, Len int64 }

// Stripe returns the i-th of n nearly equal parts of the span, for moving them side by side.
func (s Span) Stripe(i, n int) Span {
	start := s.Len / int64(n) * int64(i)
	length := s.Len / int64(n)
	if i == n-1 {
		length = s.Len - start
	}
	return Span{Local: s.Local + start, Remote: s.Remote + start, Len: length}
}

// Length is the bytes of all the spans.
func Length(spans []Span) (n int64) {
	for _, span := range spans {
		n += span.Len
	}
	return n
}

// CheckRange fails with ERANGE unless n bytes at off lie within size bytes.
func CheckRange(off, n, size int64) error {
	if off < 0 || n < 0 || off > size || n > size-off {
		return errno.New(unix.ERANGE, "%d bytes at offset %d do not fit in a segment of %d bytes", n, off, size)
	}
	return nil
}

// CheckSpans fails with ERANGE unless every span lies within a segment of size bytes.
func CheckSpans(spans []Span, size int64) error {
	for _, span := range spans {
		if err := CheckRange(span.Remote, span.Len, size); err != nil {
			return err
		}
	}
	return nil
}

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
func (s *Segment) Move(put bool, local []byte, spans []Span) (err error) {
	if put {
		defer s.Ring()
	}
	for len(spans) > 0 && err == nil {
		next := spans[:min(len(spans), lookAhead)]
		s.touch(next)
		for i := 0; i < len(next) && err == nil; i++ {
			if p := local[next[i].Local:][:next[i].Len]; put {
				err = s.write(p, next[i].Remote)
			} else {
				err = s.Load(p, next[i].Remote)
			}
		}
		spans = spans[len(next):]
	}
	return err
}

const lookAhead = 64

// touch starts the cache misses of many scattered rows at once, which copying would meet one by one.
//
//go:noinline
func (s *Segment) touch(spans []Span) (sum byte) {
	for _, span := range spans {
		if span.Len > 0 && span.Len < pageSize && !s.foreign {
			sum += s.mem[span.Remote] + s.mem[span.Remote+span.Len-1]
		}
	}
	return sum
}

// Load fills p from a range that the caller has checked. An aligned word is read whole.
func (s *Segment) Load(p []byte, off int64) error {
	if mem, ok := s.Resident(off, int64(len(p))); ok {
		load(p, mem, off)
	} else if s.foreign {
		return Guard(func() error { load(p, s.mem[off:], off); return nil })
	} else if _, err := s.file.ReadAt(p, off); err != nil { // reading a hole through the mapping would allocate it
		return fmt.Errorf("read %d bytes at offset %d of %s: %w", len(p), off, s.file.Name(), err)
	}
	return nil
}

func load(p, mem []byte, off int64) {
	if len(p) == 8 && off%8 == 0 {
		order.PutUint64(p, atomic.LoadUint64(word[uint64](mem)))
	} else {
		copy(p, mem)
	}
}

// Store writes p to a range that the caller has checked. An aligned word is written
// whole. p must not overlap the range.
func (s *Segment) Store(p []byte, off int64) error {
	defer s.Ring()
	return s.write(p, off)
}

func (s *Segment) write(p []byte, off int64) (err error) {
	if mem, ok := s.Resident(off, int64(len(p))); ok {
		store(mem, p, off)
	} else if s.foreign {
		err = Guard(func() error { store(s.mem[off:], p, off); return nil })
	} else {
		_, err = s.file.WriteAt(p, off) // which fills fresh pages without a fault and without zeroing them first
	}
	return err
}

func store(mem, p []byte, off int64) {
	if len(p) == 8 && off%8 == 0 {
		atomic.StoreUint64(word[uint64](mem), order.Uint64(p))
	} else {
		copy(mem, p)
	}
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
	s.resident.remove(off, n)
	return unix.Fallocate(s.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

// StoreFrom copies checked spans, from their Remote offsets in source to their Local
// offsets in s. It needs a Guard. No span may overlap itself.
func (s *Segment) StoreFrom(source *Segment, spans []Span) error {
	defer s.Ring()
	if !slices.ContainsFunc(spans, func(span Span) bool { return span.Len >= pageSize }) {
		return source.Move(false, s.mem, spans)
	}
	const piece = 4 << 20
	for _, span := range spans {
		for done := int64(0); done < span.Len; done += piece {
			n := min(piece, span.Len-done)
			source.Populate(span.Remote+done, n)
			if err := s.write(source.mem[span.Remote+done:][:n], span.Local+done); err != nil {
				return err
			}
		}
	}
	return nil
}

// ErrCut is the error for a fault on mapped memory.
var ErrCut = errno.New(unix.EIO, "the memory's backing file was truncated, or its file system is full")

// Guard runs use, and turns a fault on mapped memory into an error. That happens
// when someone truncates a backing file, or its file system is full.
func Guard(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch problem := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = ErrCut
		default:
			panic(problem)
		}
	}()
	return use()
}
