package heap

import (
	"bytes"
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyWrittenPagesCostMemory(t *testing.T) {
	const size = 8 << 20
	s, err := New("test", size, nil)
	must(t, err)
	defer s.Close()
	used := func() int64 {
		var info unix.Stat_t
		must(t, unix.Fstat(s.fd, &info))
		return info.Blocks * 512
	}
	buffer, all := make([]byte, size), []Span{{Len: size}}
	must(t, s.Get(buffer, all))
	if used() != 0 {
		t.Errorf("reading allocated %d bytes", used())
	}
	must(t, s.Put(buffer, all))
	if used() != size {
		t.Errorf("writing allocated %d bytes", used())
	}
	must(t, s.Get(buffer, all))
	must(t, s.Apply([]Op{{Kind: Zero, Args: [3]uint64{size}}}))
	must(t, s.Get(buffer, all))
	if used() != 0 {
		t.Errorf("%d bytes are left after zeroing", used())
	}
}

func TestClosingWaitsForUsers(t *testing.T) {
	s, err := New("test", 1, nil)
	must(t, err)
	s.Retain()
	s.Close()
	s.Bytes()[0] = 1
	if err := s.Get(nil, nil); !errors.Is(err, unix.ESTALE) {
		t.Errorf("got %v from a closed segment", err)
	}
	s.Release()
	if err := Guard(func() error { s.Bytes()[0] = 2; return nil }); !errors.Is(err, unix.EIO) {
		t.Errorf("got %v after the last release", err)
	}
}

// A backing file is its bytes and nothing else, in every release.
func TestABackingFileOpensWhole(t *testing.T) {
	path, stored := filepath.Join(t.TempDir(), "heap"), []byte("bytes that a user stored")
	must(t, os.WriteFile(path, stored, 0o600))
	s, undo, err := OpenFile(path, 4, nil)
	must(t, err)
	if !bytes.Equal(s.Bytes(), stored) {
		t.Errorf("it holds %q", s.Bytes())
	}
	s.Close()
	undo()
	if after, _ := os.ReadFile(path); !bytes.Equal(after, stored) {
		t.Errorf("it was left as %q", after)
	}
}

func TestMinAndMaxKeepANaN(t *testing.T) {
	for _, op := range []string{"min", "max"} {
		r, err := NewReduction(op, "f64")
		must(t, err)
		a, b := make([]byte, 16), make([]byte, 16)
		elements[float64](a)[0], elements[float64](b)[1] = math.NaN(), math.NaN()
		r.Combine(a, a, b)
		if !math.IsNaN(elements[float64](a)[0]) || !math.IsNaN(elements[float64](a)[1]) {
			t.Errorf("%s gave %v", op, elements[float64](a))
		}
	}
}
