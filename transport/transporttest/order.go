package transporttest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"shmemfs/heap"
)

// RunOrder checks that a flag is never seen before its data, nor in part, by a CPU that maps the memory.
func RunOrder(t *testing.T, connect func(*testing.T) *Pair) {
	for _, width := range []int64{1, 4, 8} {
		for _, length := range []int64{120, 3000, 40_000} {
			// A copy may move its last bytes first, or its first bytes last, so the flag goes on each side.
			after := []heap.Span{{Len: length}, {Local: length, Remote: length, Len: width}}
			before := []heap.Span{{Local: 8, Remote: 8, Len: length}, {Len: width}}
			t.Run(fmt.Sprintf("FlagOf%dFollows%dBytes", width, length), func(t *testing.T) {
				p := connect(t)
				for _, spans := range [][]heap.Span{after, before} {
					putsKeepOrder(t, p, spans)
					getsKeepOrder(t, p, spans)
				}
			})
		}
	}
}

const orderBytes = 64 << 10

func putsKeepOrder(t *testing.T, p *Pair, spans []heap.Span) {
	segment, region := p.Segment(t, orderBytes)
	watchOrder(t, segment, spans, func(source []byte) error { return region.Put(source, spans) })
}

func getsKeepOrder(t *testing.T, p *Pair, spans []heap.Span) {
	segment, region := p.Segment(t, orderBytes)
	mine := exported(t, p.Initiator, orderBytes, nil)
	watchOrder(t, mine, spans, func(source []byte) error {
		if err := segment.Store(source, 0); err != nil {
			return err
		}
		return mine.Receive(spans, region.Get)
	})
}

// watchOrder has send deliver spans, data and then flag, with the round's number in every byte.
// Meanwhile it polls the flag, and checks the data as soon as that changes.
func watchOrder(t *testing.T, watched *heap.Segment, spans []heap.Span, send func(source []byte) error) {
	data, flag := watched.Bytes()[spans[0].Remote:][:spans[0].Len], spans[1]
	flagWord := (*atomic.Uint64)(unsafe.Pointer(&watched.Bytes()[flag.Remote]))
	var checked atomic.Int32
	var done atomic.Bool
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer done.Store(true)
	watcher.Go(func() {
		for polls := 1; !done.Load(); polls++ {
			word := flagWord.Load()
			if round := byte(word); round != byte(checked.Load()) {
				early := data[len(data)-1] != round || data[len(data)/2] != round || bytes.Count(data, []byte{round}) != len(data)
				torn := bytes.Count(binary.LittleEndian.AppendUint64(nil, word), []byte{round}) < int(flag.Len)
				if round != 0 && torn || early {
					t.Errorf("%v: flag %#x was seen in part, or before its data", spans, word)
				}
				checked.Add(1)
			} else if polls%100_000 == 0 {
				runtime.Gosched()
			}
		}
	})
	for round, start := int32(1), time.Now(); round <= 1000 && time.Since(start) < 30*time.Millisecond && !t.Failed(); round++ {
		must(t, send(bytes.Repeat([]byte{byte(round)}, orderBytes)))
		for checked.Load() != round {
			runtime.Gosched()
		}
	}
}
