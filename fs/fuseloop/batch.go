package fuseloop

import (
	"math"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
)

const (
	mostInBatch    = 32
	largestInBatch = 16 << 10

	// Each member of a batch has a slot in its worker's input buffer, for its header and its data.
	slotSize  = largestInBatch + 128
	batchRoom = mostInBatch * slotSize

	// quickBatch is the longest that a worker stays the reader while its batch is under way.
	quickBatch = time.Millisecond
)

// requestBatch is several small reads, or several small writes, that share one transfer.
// Each worker has at most one, which it reuses.
type requestBatch struct {
	calls     [mostInBatch]call
	transfers [mostInBatch]Transfer
	members   []int       // the slots that await their reply
	spans     []heap.Span // one for each member

	// When slow fires, it gives up the worker's role of reader and then sends on gaveUp.
	slow   *time.Timer
	gaveUp chan struct{}

	mu     sync.Mutex
	source *interrupt.Source // of the shared transfer; only the worker replaces it
}

func newRequestBatch(l *Loop) *requestBatch {
	b := &requestBatch{gaveUp: make(chan struct{}, 1), source: interrupt.New(l.life)}
	b.slow = time.AfterFunc(math.MaxInt64, func() {
		l.stopReading()
		b.gaveUp <- struct{}{}
	})
	for i := range b.calls {
		b.calls[i].init(l)
		b.calls[i].batch = b
	}
	return b
}

// smallTransfer describes a request, and reports whether it is of a kind that may be batched.
func smallTransfer(request []byte) (Transfer, bool) {
	opcode := view[fuse.InHeader](request).Opcode
	if opcode != opRead && opcode != opWrite {
		return Transfer{}, false
	}
	in := view[fuse.ReadIn](request) // a write starts with the same fields
	t := Transfer{Handle: in.Fh, Offset: int64(in.Offset), Size: int64(in.Size), Write: opcode == opWrite}
	return t, t.Size <= largestInBatch && (t.Write || !FillsCache(in))
}

// gatherBatch reads the waiting requests that can join the one in the first slot, and returns
// nil if there are none. The worker must be the reader.
func (w *worker) gatherBatch() *requestBatch {
	l := w.loop
	first, ok := smallTransfer(w.in)
	if !ok || !l.handler.CanBatch(first, first) {
		return nil
	}
	length := 1
	for ; length < mostInBatch; length++ {
		slot := w.in[length*slotSize:]
		n, code := l.read(slot, 0)
		if code != 0 {
			break
		}
		if next, ok := smallTransfer(slot); !ok || next.Write != first.Write || !l.handler.CanBatch(first, next) {
			l.unread(slot[:n])
			break
		}
	}
	if length == 1 {
		return nil
	}
	b := w.batch.Load()
	if b == nil {
		b = newRequestBatch(l)
		w.batch.Store(b)
	}
	b.members = b.members[:0]
	for i := range length {
		slot := w.in[i*slotSize:]
		b.transfers[i], _ = smallTransfer(slot)
		b.calls[i].begin(view[fuse.InHeader](slot))
		b.calls[i].markRepeatable()
		b.members = append(b.members, i)
	}
	l.batches.Add(1)
	l.batchedRequests.Add(int64(length))
	return b
}

// serveBatch transfers a batch and answers its members. While round trips are quick, the
// worker stays the reader meanwhile. The requests that arrive then wait and form the next
// batch, where otherwise each would wake a worker of its own.
func (w *worker) serveBatch(b *requestBatch) {
	l, start := w.loop, time.Now()
	staysReader := l.lastBatchWasQuick.Load() && len(l.unreadRequest) == 0
	if staysReader {
		b.slow.Reset(quickBatch)
	} else {
		l.stopReading()
	}
	err := w.transferBatch(b)
	l.lastBatchWasQuick.Store(time.Since(start) < quickBatch)
	if staysReader && !b.slow.Stop() {
		<-b.gaveUp
		staysReader = false
	}
	w.isReader = staysReader || l.startReading()
	for _, i := range b.members {
		w.answerMember(b, i, err)
	}
	if b.source.Context().Err() != nil {
		b.renewContext(l)
	}
}

// transferBatch runs the shared transfer. One caller's signal must not fail the requests of
// the others, so if it stops the transfer, that caller leaves and the rest start again.
func (w *worker) transferBatch(b *requestBatch) error {
	l := w.loop
	for {
		b.spans = b.spans[:0]
		for _, i := range b.members {
			b.spans = append(b.spans, heap.Span{Local: int64(i*slotSize + writeInSize), Remote: b.transfers[i].Offset, Len: b.transfers[i].Size})
		}
		ctx := b.source.Context()
		err := l.handler.TransferBatch(ctx, b.transfers[b.members[0]], w.in, b.spans)
		if errno.Of(err) != syscall.EINTR || ctx.Err() == nil || l.life.Err() != nil {
			return err
		}
		b.renewContext(l) // first, so that a member abandoned from now on ends the new one
		remaining := b.members[:0]
		for _, i := range b.members {
			if interrupt.Abandoned(b.calls[i].source.Context()).Err() != nil {
				w.answerMember(b, i, err)
			} else {
				remaining = append(remaining, i)
			}
		}
		b.members = remaining
		if len(remaining) == 0 {
			return err
		}
	}
}

func (w *worker) answerMember(b *requestBatch, i int, err error) {
	unique, t := b.calls[i].unique.Load(), b.transfers[i]
	if needsReply := b.calls[i].finish(); !needsReply {
		return
	}
	if t.Write {
		w.send(w.writeReply(unique, int(t.Size), err), nil)
	} else {
		w.send(w.readReply(unique, w.in[i*slotSize+writeInSize:][:t.Size], err))
	}
}

// abandon tells the shared transfer that a member's caller is about to be answered.
func (b *requestBatch) abandon() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.source.EndUpTo(interrupt.StageAbandoned, nil)
}

func (b *requestBatch) renewContext(l *Loop) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.source.Close()
	b.source = interrupt.New(l.life)
}

// find returns nil if the batch does not hold the request.
func (b *requestBatch) find(unique uint64) *call {
	for i := range b.calls {
		if b.calls[i].unique.Load() == unique {
			return &b.calls[i]
		}
	}
	return nil
}

func (b *requestBatch) close() {
	b.slow.Stop()
	b.source.Close()
	for i := range b.calls {
		b.calls[i].source.Close()
	}
}
