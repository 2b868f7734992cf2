package heap

import (
	"slices"
	"sync"
)

// The methods in this file take checked spans, and segments that the caller has retained.

// ViewBytes is the most that View shows at once.
const ViewBytes = 1 << 20

var buffers = sync.Pool{New: func() any { return new([ViewBytes]byte) }}

// View calls use with n bytes at off: the memory itself if that is Resident, and otherwise
// a copy. Any goroutine may read them without a Guard until use returns.
func (s *Segment) View(off, n int64, use func([]byte) error) error {
	if mem, ok := s.Resident(off, n); ok {
		return use(mem)
	}
	buffer := buffers.Get().(*[ViewBytes]byte)
	defer buffers.Put(buffer)
	if err := s.Load(buffer[:n], off); err != nil {
		return err
	}
	return use(buffer[:n])
}

// Fill is the reverse of View: the n bytes that produce fills in end up at off.
func (s *Segment) Fill(off, n int64, produce func([]byte) error) error {
	if mem, ok := s.Resident(off, n); ok {
		defer s.Ring()
		return produce(mem)
	}
	buffer := buffers.Get().(*[ViewBytes]byte)
	defer buffers.Put(buffer)
	if err := produce(buffer[:n]); err != nil {
		return err
	}
	return s.Store(buffer[:n], off)
}

// StoreFrom copies spans, in order and each as memmove does, from their Remote offsets in
// source to their Local offsets in s. If the two are the same memory, source must be s.
func (s *Segment) StoreFrom(source *Segment, spans []Span) error {
	defer s.Ring()
	overlaps := func(span Span) bool {
		return source == s && span.Local < span.Remote+span.Len && span.Remote < span.Local+span.Len
	}
	return Guard(func() (err error) {
		for len(spans) > 0 && err == nil {
			rows := slices.IndexFunc(spans, func(span Span) bool { return span.Len >= pageSize || overlaps(span) })
			if rows < 0 {
				source.getSpans(s.mem, spans)
				return nil
			}
			source.getSpans(s.mem, spans[:rows])
			if overlaps(spans[rows]) {
				err = s.shift(spans[rows])
			} else {
				err = s.storeLong(source, spans[rows])
			}
			spans = spans[rows+1:]
		}
		return err
	})
}

// storeLong copies one span run by run. A hole that is copied onto a hole stays one.
func (s *Segment) storeLong(source *Segment, span Span) error {
	const piece = 4 << 20 // that is mapped before it is copied
	source.forgetPunchedPages()
	for span.Len > 0 {
		n, isHole := source.nextRun(span.Remote, min(piece, span.Len))
		n = min(n, span.Len)
		if isHole {
			s.clearData(span.Local, n)
		} else {
			source.Populate(span.Remote, n)
			if err := s.write(source.mem[span.Remote:][:n], span.Local); err != nil {
				return err
			}
		}
		span = Span{Local: span.Local + n, Remote: span.Remote + n, Len: span.Len - n}
	}
	return nil
}

// clearData zeroes the parts of a range that are not holes.
func (s *Segment) clearData(off, n int64) {
	s.forgetPunchedPages()
	for n > 0 {
		length, isHole := s.nextRun(off, n)
		if !isHole {
			clear(s.mem[off:][:length])
		}
		off, n = off+length, n-length
	}
}

// shift copies a span that overlaps itself.
func (s *Segment) shift(span Span) error {
	if s.exists(span.Remote, span.Len) {
		CopySpan(s.mem[span.Local:][:span.Len], s.mem[span.Remote:][:span.Len])
		return nil
	}
	buffer := buffers.Get().(*[ViewBytes]byte)
	defer buffers.Put(buffer)
	for piece := range span.Pieces(ViewBytes, true) {
		s.getSpans(buffer[:], []Span{{Remote: piece.Remote, Len: piece.Len}})
		if err := s.write(buffer[:piece.Len], piece.Local); err != nil {
			return err
		}
	}
	return nil
}

// Carrier is the Get or the Put of a segment on another host. It must Guard its use of local.
type Carrier func(local []byte, spans []Span) error

func localOffset(span Span) int64 { return span.Local }

// Receive has get copy spans, in order, to their Local offsets in s.
func (s *Segment) Receive(spans []Span, get Carrier) error {
	defer s.Ring()
	if err := s.probe(spans, localOffset); err != nil {
		return err
	}
	if len(spans) != 1 || spans[0].Len < pageSize {
		return get(s.mem, spans)
	}
	// Creating pages cannot be interrupted, so it keeps only this far ahead of the bytes.
	const ahead = 32 << 20
	whole := spans[0]
	defer func() { spans[0] = whole }() // each piece borrows its place, which saves an allocation
	for piece := range whole.Pieces(ahead, false) {
		spans[0] = piece
		s.Populate(piece.Local, piece.Len)
		if err := get(s.mem, spans); err != nil {
			return err
		}
	}
	return nil
}

// Send has put copy spans, in order, from their Local offsets in s. If they have
// holes, which put would fill by reading them, it passes them through a buffer.
func (s *Segment) Send(spans []Span, put Carrier) error {
	if err := s.probe(spans, localOffset); err != nil {
		return err
	}
	if s.foreign && len(spans) == 1 && spans[0].Len >= pageSize {
		s.Populate(spans[0].Local, spans[0].Len)
	}
	if !slices.ContainsFunc(spans, func(span Span) bool { return !s.exists(span.Local, span.Len) }) {
		return put(s.mem, spans)
	}
	return s.sendSparse(spans, put)
}

func (s *Segment) sendSparse(spans []Span, put Carrier) error {
	buffer := buffers.Get().(*[ViewBytes]byte)
	defer buffers.Put(buffer)
	var loads, puts []Span // that the buffer is to hold
	used := int64(0)
	flush := func() error {
		local := buffer[:]
		if len(loads) == 1 && s.exists(loads[0].Remote, used) {
			local, puts[0].Local = s.mem, loads[0].Remote
		} else {
			s.getSpans(local, loads)
		}
		err := put(local, puts)
		loads, puts, used = loads[:0], puts[:0], 0
		return err
	}
	for _, span := range spans {
		// A span is divided only if no buffer could hold it, so a word stays whole.
		for piece := range span.Pieces(ViewBytes, false) {
			if used+piece.Len > ViewBytes {
				if err := flush(); err != nil {
					return err
				}
			}
			loads = append(loads, Span{Local: used, Remote: piece.Local, Len: piece.Len})
			puts = append(puts, Span{Local: used, Remote: piece.Remote, Len: piece.Len})
			used += piece.Len
		}
	}
	return flush()
}
