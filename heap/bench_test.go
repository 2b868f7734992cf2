package heap

import (
	"fmt"
	"math/rand/v2"
	"testing"
)

func BenchmarkGather(b *testing.B) {
	const size = 256 << 20
	for _, written := range []bool{true, false} {
		s, err := New("test", size, nil)
		if err != nil {
			b.Fatal(err)
		}
		if written {
			s.Populate(0, size)
		}
		for _, shape := range []struct{ rows, row int64 }{{1, 8}, {100_000, 8}, {100_000, 64}} {
			b.Run(fmt.Sprintf("written=%v/%dx%d", written, shape.rows, shape.row), func(b *testing.B) {
				local, spans := make([]byte, shape.rows*shape.row), make([]Span, shape.rows)
				for i := range spans {
					spans[i] = Span{Local: int64(i) * shape.row, Remote: rand.Int64N(size/shape.row) * shape.row, Len: shape.row}
				}
				for b.Loop() {
					if err := s.Get(local, spans); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
		s.Close()
	}
}
