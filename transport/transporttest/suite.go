package transporttest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/transport"
)

// Run checks the contract of package transport. connect makes a fresh Pair for each check.
func Run(t *testing.T, connect func(*testing.T) *Pair) {
	for name, check := range map[string]func(*testing.T, *Pair){
		"SpansAgreeWithAModel":     spansAgreeWithAModel,
		"ManyRows":                 manyRows,
		"BadRequestsAreRefused":    badRequestsAreRefused,
		"AtomicsLoseNothing":       atomicsLoseNothing,
		"OpsRunInOrder":            opsRunInOrder,
		"ZeroIsSeenByLaterGets":    zeroIsSeenByLaterGets,
		"NotesWakeTheOwner":        notesWakeTheOwner,
		"RevokedKeysAreStale":      revokedKeysAreStale,
		"CloseEndsWorkInProgress":  closeEndsWorkInProgress,
		"HangupFencesTheInitiator": hangupFencesTheInitiator,
	} {
		t.Run(name, func(t *testing.T) { check(t, connect(t)) })
	}
}

func whole(p []byte) []heap.Span { return []heap.Span{{Len: int64(len(p))}} }

func wantErrno(t *testing.T, what string, err error, codes ...unix.Errno) {
	t.Helper()
	if !slices.ContainsFunc(codes, func(code unix.Errno) bool { return errors.Is(err, code) }) {
		t.Errorf("%s: got %v, want one of %v", what, err, codes)
	}
}

// spansAgreeWithAModel moves overlapping spans to and from both ordinary and exported memory.
func spansAgreeWithAModel(t *testing.T, p *Pair) {
	const size = 5<<20 + 13
	segment, region := p.Segment(t, size)
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	model := make([]byte, size)
	for _, local := range [][]byte{make([]byte, size), exported(t, p.Initiator, size, nil).Bytes()} {
		_, _ = source.Read(local)
		localModel := bytes.Clone(local)
		for step := range 40 {
			spans := make([]heap.Span, random.IntN(6))
			for i := range spans {
				n := random.Int64N(1 << random.IntN(23))
				spans[i] = heap.Span{Local: random.Int64N(size - n + 1), Remote: random.Int64N(size - n + 1), Len: n}
			}
			put := step%2 == 0
			for _, s := range spans {
				if mine, theirs := localModel[s.Local:][:s.Len], model[s.Remote:][:s.Len]; put {
					copy(theirs, mine)
				} else {
					copy(mine, theirs)
				}
			}
			if put {
				must(t, region.Put(local, spans))
			} else {
				must(t, region.Get(local, spans))
			}
			if !bytes.Equal(local, localModel) || !bytes.Equal(segment.Bytes(), model) {
				t.Fatalf("step %d: memory differs from the model after %v", step, spans)
			}
		}
		must(t, region.Put(local, whole(local)))
		copy(model, local)
	}
}

func manyRows(t *testing.T, p *Pair) {
	const rows, row = 20_000, 24
	segment, region := p.Segment(t, rows*row)
	local, back := make([]byte, rows*row), make([]byte, rows*row)
	_, _ = rand.NewChaCha8([32]byte{2}).Read(local)
	spans := make([]heap.Span, rows)
	for i, to := range rand.New(rand.NewPCG(1, 2)).Perm(rows) {
		spans[i] = heap.Span{Local: int64(i) * row, Remote: int64(to) * row, Len: row}
	}
	must(t, region.Put(local, spans))
	for _, s := range spans {
		if !bytes.Equal(segment.Bytes()[s.Remote:][:row], local[s.Local:][:row]) {
			t.Fatalf("row %v is wrong", s)
		}
	}
	must(t, region.Get(back, spans))
	if !bytes.Equal(back, local) {
		t.Fatal("the rows came back changed")
	}
}

func badRequestsAreRefused(t *testing.T, p *Pair) {
	segment, region := p.Segment(t, 4096)
	local := bytes.Repeat([]byte{7}, 16)
	for _, bad := range []heap.Span{{Remote: 4090, Len: 16}, {Remote: -1, Len: 1}, {Remote: math.MaxInt64, Len: 16}} {
		wantErrno(t, "put", region.Put(local, []heap.Span{{Len: 8}, bad}), unix.ERANGE)
		wantErrno(t, "get", region.Get(local, []heap.Span{bad}), unix.ERANGE)
	}
	wantErrno(t, "misaligned word", region.Apply([]heap.Op{{Kind: heap.Add, Width: 8, Offset: 4}}), unix.EINVAL)
	wantErrno(t, "word past the end", region.Apply([]heap.Op{{Kind: heap.Add, Width: 8, Offset: 4096}}), unix.ERANGE)
	wantErrno(t, "unknown kind", region.Apply([]heap.Op{{Kind: 99, Width: 8}}), unix.EINVAL)
	if !bytes.Equal(segment.Bytes(), make([]byte, 4096)) {
		t.Error("a refused request changed memory")
	}
	must(t, region.Put(local, whole(local)))

	_, empty := p.Segment(t, 0)
	must(t, empty.Get(nil, whole(nil)))
}

func atomicsLoseNothing(t *testing.T, p *Pair) {
	const workers, adds = 12, 100
	segment, region := p.Segment(t, 4096)
	var group sync.WaitGroup
	var drawn [workers * adds]atomic.Int32
	for w := range workers {
		through := []transport.Region{region, region, segment}[w%3]
		group.Go(func() {
			for range adds {
				ops := []heap.Op{{Kind: heap.Add, Width: 8, Offset: 64, Args: [3]uint64{1}}}
				if err := through.Apply(ops); err != nil {
					t.Error(err)
					return
				}
				drawn[ops[0].Result].Add(1)
			}
		})
	}
	group.Wait()
	for ticket := range drawn {
		if n := drawn[ticket].Load(); n != 1 {
			t.Fatalf("ticket %d was drawn %d times", ticket, n)
		}
	}
}

func opsRunInOrder(t *testing.T, p *Pair) {
	segment, region := p.Segment(t, 4096)
	ops := make([]heap.Op, 20_000)
	for i := range ops {
		ops[i] = heap.Op{Kind: heap.Swap, Width: 4, Offset: 4, Args: [3]uint64{uint64(i + 1)}}
	}
	must(t, region.Apply(ops))
	for i, op := range ops {
		if op.Result != uint64(i) {
			t.Fatalf("op %d found %d", i, op.Result)
		}
	}
	ops[1].Offset = 4096
	wantErrno(t, "second op", region.Apply(ops), unix.ERANGE)
	if got := binary.LittleEndian.Uint32(segment.Bytes()[4:]); got != 1 {
		t.Errorf("the word is %d; only the first op should have run", got)
	}
}

func zeroIsSeenByLaterGets(t *testing.T, p *Pair) {
	const size = 1 << 16
	segment, region := p.Segment(t, size)
	want, got := bytes.Repeat([]byte{9}, size), make([]byte, size)
	must(t, region.Put(want, whole(want)))
	must(t, region.Apply([]heap.Op{{Kind: heap.Zero, Offset: 100, Args: [3]uint64{40_000}}}))
	clear(want[100:40_100])
	want[20_000], segment.Bytes()[20_000] = 5, 5
	must(t, region.Get(got, whole(got)))
	if !bytes.Equal(got, want) {
		t.Error("a get after zeroing does not show the owner's memory")
	}
}

func notesWakeTheOwner(t *testing.T, p *Pair) {
	region := p.attach(t, p.Inbox.Segment)
	post := func(n uint64) error {
		return region.Apply([]heap.Op{{Kind: heap.Post, Offset: 2, Args: heap.Note{n, 2, 3}}})
	}
	p.Inbox.Arm()
	posted := uint64(0)
	for ; posted < 1000 && post(posted) == nil; posted++ {
	}
	wantErrno(t, "post to a full ring", post(posted), unix.EAGAIN)
	if !p.Inbox.Sleep(time.Second) {
		t.Error("the bell did not ring")
	}
	for n := range posted {
		if note, ok := p.Inbox.Take(2); !ok || note != (heap.Note{n, 2, 3}) {
			t.Fatalf("note %d is %v, %v", n, note, ok)
		}
	}
	must(t, post(0))
}

func revokedKeysAreStale(t *testing.T, p *Pair) {
	segment := exported(t, p.Target, 4096, p.Inbox)
	key, err := p.Target.Export(segment)
	must(t, err)
	p.Target.Revoke(segment)
	region, err := p.Conn.Attach(key)
	if err == nil {
		defer region.Close()
		wantErrno(t, "atomic", region.Apply([]heap.Op{{Kind: heap.Add, Width: 8, Args: [3]uint64{1}}}), unix.ESTALE)
		err = region.Put([]byte{1}, []heap.Span{{Len: 1}})
	}
	wantErrno(t, "put", err, unix.ESTALE)
	if segment.Bytes()[0] != 0 {
		t.Error("a revoked key changed memory")
	}
}

func closeEndsWorkInProgress(t *testing.T, p *Pair) {
	_, region := p.Segment(t, 1<<20)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			local := make([]byte, 1<<20)
			var err error
			for err == nil {
				err = region.Get(local, whole(local))
			}
			wantErrno(t, "get", err, unix.EHOSTDOWN, unix.ESTALE)
		})
	}
	time.Sleep(20 * time.Millisecond)
	p.Conn.Close()
	group.Wait()
}

func hangupFencesTheInitiator(t *testing.T, p *Pair) {
	segment, region := p.Segment(t, 4096)
	must(t, region.Put([]byte{1}, []heap.Span{{Len: 1}}))
	p.Hangup()
	err := region.Put([]byte{2}, []heap.Span{{Len: 1}})
	want := byte(2) // a mapping needs no target, and has nothing in flight to fence
	if _, mapped := region.(*heap.Segment); !mapped {
		wantErrno(t, "put", err, unix.EHOSTDOWN)
		want = 1
	}
	if got := segment.Bytes()[0]; got != want {
		t.Errorf("the byte is %d, want %d", got, want)
	}
}
