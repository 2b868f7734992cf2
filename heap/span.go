package heap

import (
	"iter"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// Span pairs Len bytes at Local in a caller's buffer with as many at Remote in a segment.
type Span struct{ Local, Remote, Len int64 }

// Pieces cuts the span into spans of at most size bytes, to be copied from Remote to Local.
// If those are in the same memory, it orders them so that none overwrites a later one's source.
func (s Span) Pieces(size int64, sameMemory bool) iter.Seq[Span] {
	return func(yield func(Span) bool) {
		for done := int64(0); done < s.Len; done += size {
			skip, n := done, min(size, s.Len-done)
			if sameMemory && s.Local > s.Remote {
				skip = s.Len - done - n
			}
			if !yield(Span{Local: s.Local + skip, Remote: s.Remote + skip, Len: n}) {
				return
			}
		}
	}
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

// FlagBytes is the length up to which a span may be a flag for the spans before it.
const FlagBytes = 8

// CopySpan copies one span of a list, as the built-in copy does. Both slices have its length.
//
// If the span is short enough to be a flag, no CPU sees it before the spans that were copied
// earlier. An aligned word of 4 or 8 bytes is read in one load, and written in one store.
func CopySpan(to, from []byte) {
	if len(from) > FlagBytes {
		copy(to, from)
	} else {
		copyFlag(to, from)
	}
}

func copyFlag(to, from []byte) {
	if runtime.GOARCH != "amd64" { // which keeps stores in order by itself
		fence()
	}
	// The stores are plain, since atomic ones would make a gather wait for each row's cache miss.
	switch len(from) {
	case 8:
		var value uint64
		if address(from)%8 == 0 {
			value = atomic.LoadUint64(word[uint64](from))
		} else {
			value = order.Uint64(from)
		}
		if address(to)%8 == 0 {
			*word[uint64](to) = value
		} else {
			order.PutUint64(to, value)
		}
	case 4:
		var value uint32
		if address(from)%4 == 0 {
			value = atomic.LoadUint32(word[uint32](from))
		} else {
			value = order.Uint32(from)
		}
		if address(to)%4 == 0 {
			*word[uint32](to) = value
		} else {
			order.PutUint32(to, value)
		}
	default:
		copy(to, from)
	}
}

// fence makes every CPU see this one's earlier loads and stores before its later ones.
// Go has no fence as such, but an atomic store followed by an atomic load acts as one.
func fence() {
	var cell atomic.Uint32
	cell.Store(1)
	cell.Load()
}
