package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/transport"
	"shmemfs/transport/transporttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func connect(t testing.TB, initiatorEncrypts, targetEncrypts bool) *transporttest.Pair {
	options := func(encrypt bool) Options {
		return Options{Encrypt: encrypt, Spin: 50 * time.Microsecond, Timeout: 10 * time.Second}
	}
	return transporttest.Connect(t, New(options(initiatorEncrypts)), New(options(targetEncrypts)))
}

func TestConformance(t *testing.T) {
	for _, encrypt := range []bool{true, false} {
		t.Run(fmt.Sprint("encrypt=", encrypt), func(t *testing.T) {
			transporttest.Run(t, func(t *testing.T) *transporttest.Pair { return connect(t, encrypt, encrypt) })
			transporttest.RunStoppable(t, func(t *testing.T) *transporttest.Pair { return connect(t, encrypt, encrypt) })
			transporttest.RunOrder(t, func(t *testing.T) *transporttest.Pair { return connect(t, encrypt, encrypt) })
		})
	}
}

func TestEitherEndCanInsistOnEncryption(t *testing.T) {
	for _, ends := range [][2]bool{{true, false}, {false, true}, {false, false}} {
		l := connect(t, ends[0], ends[1]).Conn.(*conn).idle[0]
		if got, want := l.tls != nil, ends[0] || ends[1]; got != want {
			t.Errorf("ends %v: encrypted is %v, want %v", ends, got, want)
		}
	}
}

// One copy of a flag and its data keeps their order on most CPUs, so a watcher would seldom notice it.
func TestAFlagIsNeverCopiedTogetherWithItsNeighbours(t *testing.T) {
	var spans []heap.Span
	for _, n := range []int64{100, 20, 8, 1, 4, 50, 9} {
		spans = append(spans, heap.Span{Local: heap.Length(spans), Len: n})
	}
	local := make([]byte, heap.Length(spans))
	var lengths []int
	for len(spans) > 0 {
		run, count := nextRun(local, spans)
		lengths, spans = append(lengths, len(run)), spans[count:]
	}
	if want := []int{120, 8, 1, 4, 59}; !slices.Equal(lengths, want) {
		t.Errorf("the copies have lengths %v, want %v", lengths, want)
	}
}

func TestRequestsShareALaneWhenNoOtherCanBeOpened(t *testing.T) {
	pair := connect(t, true, true)
	_, region := pair.Segment(t, 8)
	c := pair.Conn.(*conn)
	dialled := make(chan struct{}, 2)
	dial := c.peer.Dial
	c.peer.Dial = func(context.Context) (transport.Stream, error) {
		dialled <- struct{}{}
		return nil, unix.EMFILE
	}
	get := func() error { return region.Get(make([]byte, 8), []heap.Span{{Len: 8}}) }
	borrow := func() *lane {
		l, err := c.borrow(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		return l
	}

	only := borrow()
	result := make(chan error)
	go func() { result <- get() }()
	<-dialled
	if err := errors.Join(c.giveBack(only, verbGet), <-result); err != nil {
		t.Errorf("waiting for the only lane gave %v", err)
	}

	only = borrow()
	only.err = heap.ErrCut // which loses this lane alone
	_ = c.giveBack(only, verbGet)
	if err := get(); errno.Of(err) != unix.EMFILE || !strings.Contains(err.Error(), "ulimit -n") {
		t.Errorf("with no lane, a get gave %v", err)
	}
	c.peer.Dial = dial
	if err := get(); err != nil {
		t.Errorf("with descriptors again, a get gave %v", err)
	}
}

func TestAParkedLaneStillAnswers(t *testing.T) {
	segment, region := connect(t, true, true).Segment(t, 1)
	time.Sleep(1100 * time.Millisecond)
	if err := region.Put([]byte{7}, []heap.Span{{Len: 1}}); err != nil || segment.Bytes()[0] != 7 {
		t.Errorf("put gave %v and left %v", err, segment.Bytes())
	}
}

func BenchmarkGet(b *testing.B) {
	for _, encrypt := range []bool{true, false} {
		for _, size := range []int64{8, 4 << 10, 128 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("encrypt=%v/%d", encrypt, size), func(b *testing.B) {
				segment, region := connect(b, encrypt, encrypt).Segment(b, size)
				segment.Populate(0, size)
				local, spans := make([]byte, size), []heap.Span{{Len: size}}
				b.SetBytes(size)
				b.ReportAllocs()
				for b.Loop() {
					if err := region.Get(local, spans); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

// FuzzServe sends anything at all down a lane. The target must neither crash nor
// allocate much, and must go on serving others.
func FuzzServe(f *testing.F) {
	request := func(v verb, entries uint32, words ...uint64) []byte {
		data := order.AppendUint64(order.AppendUint32(order.AppendUint32(nil, uint32(v)), entries), 2)
		for _, word := range words {
			data = order.AppendUint64(data, word)
		}
		return data
	}
	f.Add(request(verbGet, 1, 0, 4096))
	f.Add(request(verbGet, 1, 1, 1<<63-1))
	f.Add(request(verbGet, 1<<32-1))
	f.Add(request(verbPut, 1, 0, 1<<40, 7))
	f.Add(request(verbPut, 2, 1<<64-1, 8, 0, 1<<64-8, 7))
	f.Add(request(verbApply, 1, uint64(heap.Zero), 8, 1<<64-1, 0, 0))
	f.Add(request(verbApply, 1, uint64(heap.Post), 1<<62, 0, 0, 0))
	f.Add(request(verbApply, 1, uint64(heap.Add)|3<<32, 0, 0, 0, 0))
	f.Fuzz(func(t *testing.T, data []byte) {
		pair := connect(t, false, false)
		_, region := pair.Segment(t, 4096)
		l, err := pair.Conn.(*conn).dial(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = l.socket.Close() }()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		l.write(data[:min(len(data), 4096)])
		l.flush()
		_ = unix.Shutdown(l.socket.fd, unix.SHUT_WR)
		_, _ = io.Copy(io.Discard, l.in)
		runtime.ReadMemStats(&after)
		if after.TotalAlloc-before.TotalAlloc > 4<<20 {
			t.Errorf("%d bytes were allocated", after.TotalAlloc-before.TotalAlloc)
		}
		if err := region.Get(make([]byte, 8), []heap.Span{{Len: 8}}); err != nil {
			t.Error(err)
		}
	})
}
