package heap

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func newSegment(t *testing.T, size int64, inbox *Inbox) *Segment {
	s, err := New("test", size, inbox)
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

func usedBytes(t *testing.T, s *Segment) int64 {
	var info unix.Stat_t
	must(t, unix.Fstat(s.fd, &info))
	return info.Blocks * 512
}

// contents reads the file, and so does not depend on the code under test.
func contents(t *testing.T, s *Segment) []byte {
	p := make([]byte, s.Size())
	_, err := s.file.ReadAt(p, 0)
	must(t, err)
	return p
}

// TestSparseMemoryAgreesWithAModel changes memory through one mapping and reads it through
// another, as two PEs on a host do. No way of reading may give wrong bytes or create a page.
func TestSparseMemoryAgreesWithAModel(t *testing.T) {
	const size = 3<<20 + 24
	noise := rand.NewChaCha8([32]byte{3})
	random := rand.New(noise)
	inbox, err := NewInbox(1)
	must(t, err)
	defer inbox.Close()
	writer, other := newSegment(t, size, inbox), newSegment(t, size, nil)
	reader, err := writer.Grow(size, inbox)
	must(t, err)
	defer reader.Close()
	model, otherModel := make([]byte, size), make([]byte, size)
	anySpan := func() Span {
		n := random.Int64N(min(int64(1)<<random.IntN(23), size))
		return Span{Local: random.Int64N(size - n + 1), Remote: random.Int64N(size - n + 1), Len: n}
	}
	for step := range 160 {
		switch span := anySpan(); step % 4 {
		case 0:
			span = Span{Remote: random.Int64N(size / 2), Len: random.Int64N(size / 2)}
			must(t, writer.Apply([]Op{{Kind: Zero, Offset: span.Remote, Args: [3]uint64{uint64(span.Len)}}}))
			clear(model[span.Remote:][:span.Len])
		case 1:
			span.Local = min(max(span.Remote+random.Int64N(2*span.Len+1)-span.Len, 0), size-span.Len)
			must(t, reader.StoreFrom(reader, []Span{span}))
			copy(model[span.Local:], model[span.Remote:][:span.Len])
		default:
			_, _ = noise.Read(model[span.Remote:][:span.Len])
			must(t, writer.Store(model[span.Remote:][:span.Len], span.Remote))
		}
		before := usedBytes(t, writer)
		spans := make([]Span, 1+random.IntN(5))
		for i := range spans {
			spans[i] = anySpan()
			copy(otherModel[spans[i].Local:], model[spans[i].Remote:][:spans[i].Len])
		}
		switch random.IntN(3) {
		case 0:
			must(t, other.StoreFrom(reader, spans))
		case 1:
			must(t, other.Receive(spans, reader.Get))
		default:
			for i, span := range spans {
				spans[i].Local, spans[i].Remote = span.Remote, span.Local
			}
			must(t, reader.Send(spans, other.Put))
		}
		for range 20 {
			off := random.Int64N(size/8) * 8
			want := order.Uint64(model[off:])
			ops := []Op{{Kind: Fetch, Width: 8, Offset: off, Result: 1}, {Kind: CompareSwap, Width: 8, Offset: off, Args: [3]uint64{5, want + 1}, Result: 1}}
			must(t, reader.Apply(ops))
			must(t, reader.View(off, 8, func(p []byte) error {
				if ops[0].Result != want || ops[1].Result != want || order.Uint64(p) != want {
					t.Fatalf("step %d: word %d reads as %+v and %v, want %d", step, off, ops, p, want)
				}
				return nil
			}))
		}
		if !bytes.Equal(contents(t, writer), model) || !bytes.Equal(contents(t, other), otherModel) {
			t.Fatalf("step %d: memory differs from the model after %v", step, spans)
		}
		if after := usedBytes(t, writer); after != before {
			t.Fatalf("step %d: reading took the memory from %d to %d bytes", step, before, after)
		}
	}
}

func TestACompareSwapThatExpectsZeroFillsAHole(t *testing.T) {
	s := newSegment(t, 4096, nil)
	// A 4-byte word ignores the upper half of what it expects.
	must(t, s.Apply([]Op{{Kind: CompareSwap, Width: 4, Args: [3]uint64{7, 1 << 32}}}))
	if got := contents(t, s)[0]; got != 7 {
		t.Errorf("the word is %d", got)
	}
}

func TestEveryMethodSurvivesACutBackingFile(t *testing.T) {
	const size = 1 << 20
	path := filepath.Join(t.TempDir(), "heap")
	cut, _, err := OpenFile(path, size, nil)
	must(t, err)
	defer cut.Close()
	must(t, os.Truncate(path, 0))
	buffer := make([]byte, size)
	leaveAlone := func([]byte) error { return nil }
	for _, n := range []int64{1, 8, 100, size / 2} {
		fresh, written := newSegment(t, size, nil), newSegment(t, size, nil)
		must(t, written.Store(slices.Repeat([]byte{1}, size), 0))
		spans := []Span{{Local: 8, Len: n}}
		for name, err := range map[string]error{
			"Get":              cut.Get(buffer, spans),
			"Put":              cut.Put(buffer, spans),
			"Check":            cut.Check(spans),
			"View":             cut.View(0, n, leaveAlone),
			"Fill":             cut.Fill(0, n, leaveAlone),
			"Send":             cut.Send(spans, written.Put),
			"Receive":          cut.Receive(spans, written.Get),
			"Fetch":            cut.Apply([]Op{{Kind: Fetch, Width: 8}}),
			"Zero":             cut.Apply([]Op{{Kind: Zero, Args: [3]uint64{uint64(n)}}}),
			"copy onto holes":  fresh.StoreFrom(cut, spans),
			"copy onto data":   written.StoreFrom(cut, spans),
			"copy from holes":  cut.StoreFrom(fresh, spans),
			"copy from data":   cut.StoreFrom(written, spans),
			"copy onto itself": cut.StoreFrom(cut, spans),
		} {
			if !errors.Is(err, ErrCut) {
				t.Errorf("%s of %d bytes gave %v", name, n, err)
			}
		}
	}
	if _, ok := cut.Resident(0, 8); ok {
		t.Error("Resident gave out memory that can fault")
	}
}
