package collective

import (
	"bytes"
	"context"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"

	"shmemfs/internal/errno"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// span is a range of one of this PE's own files. The zero value is empty.
type span struct {
	rma.Place
	length int64
}

func (s span) end() int64 { return s.Offset + s.length }

// overlap is the bytes that are in both spans.
func (s span) overlap(other span) span {
	start, end := max(s.Offset, other.Offset), min(s.end(), other.end())
	if s.Segment != other.Segment || start >= end {
		return span{}
	}
	return span{rma.Place{File: s.File, Offset: start}, end - start}
}

// spoiled remembers the inputs that a collective overwrote before it failed. Such a buffer holds
// a mixture of input and result, and reducing it again would give a wrong result with success.
//
// The daemon cannot see a program refill a buffer through a mapping. So it writes a random
// mark into every page of the buffer, and takes the buffer as refilled once the marks have gone.
// A hash of the bytes would not do, since the new input may well equal the spoiled one.
type spoiled struct {
	inUse atomic.Bool // spans is not empty

	mu     sync.Mutex
	marker []byte
	spans  map[*state.Segment][]span
}

const (
	markEvery  = 4096
	markLength = 16
)

// marks calls do for the place and the bytes of each mark of a buffer that lies within part.
func (sp *spoiled) marks(buffer, part span, do func(off int64, mark []byte) (more bool)) {
	skipped := (part.Offset - buffer.Offset + markEvery - 1) / markEvery
	for off := buffer.Offset + skipped*markEvery; off < part.end(); off += markEvery {
		mark := sp.marker[:min(markLength, buffer.end()-off)]
		if off+int64(len(mark)) > part.end() || !do(off, mark) {
			return
		}
	}
}

func (sp *spoiled) mark(buffer span) {
	sp.mu.Lock()
	defer sp.mu.Unlock()
	for len(sp.marker) < markLength { // each word is a NaN, as f32 and as f64
		sp.marker = binary.LittleEndian.AppendUint32(sp.marker, 0x7ff80000|rand.Uint32())
	}
	sp.marks(buffer, buffer, func(off int64, mark []byte) bool {
		return buffer.Write(context.Background(), mark, off) == nil // if it fails, so does reading the buffer
	})
	if sp.spans == nil {
		sp.spans = map[*state.Segment][]span{}
	}
	spans := []span{buffer}
	for _, old := range sp.spans[buffer.Segment] {
		if old.overlap(buffer).length < old.length && sp.isMarked(old, old) {
			spans = append(spans, old)
		}
	}
	sp.spans[buffer.Segment] = spans
	sp.inUse.Store(true)
}

func (sp *spoiled) isMarked(buffer, part span) (marked bool) {
	var found [markLength]byte
	sp.marks(buffer, part, func(off int64, mark []byte) bool {
		marked = buffer.Get(context.Background(), found[:len(mark)], off) == nil && bytes.Equal(found[:len(mark)], mark)
		return !marked
	})
	return marked
}

// check fails if input still holds a mark.
func (sp *spoiled) check(input span) error {
	if !sp.inUse.Load() {
		return nil
	}
	sp.mu.Lock()
	defer sp.mu.Unlock()
	var left []span
	for _, buffer := range sp.spans[input.Segment] {
		part := buffer.overlap(input)
		if part.length > 0 && sp.isMarked(buffer, part) {
			return errno.New(syscall.EINVAL, "SRC: a collective that failed had overwritten some of the %d bytes at offset %d of %v: write the input there again",
				buffer.length, buffer.Offset, buffer.File)
		} else if part.length < buffer.length {
			left = append(left, buffer)
		}
	}
	if sp.spans[input.Segment] != nil {
		sp.spans[input.Segment] = left
	}
	maps.DeleteFunc(sp.spans, func(s *state.Segment, spans []span) bool { return len(spans) == 0 || s.Life().Err() != nil })
	sp.inUse.Store(len(sp.spans) > 0)
	return nil
}
