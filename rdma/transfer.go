//go:build cgo

package rdma

import (
	"context"
	"errors"
	"fmt"
	"time"

	"shmemfs/heap"
	"shmemfs/rdma/internal/ibv"
	"shmemfs/transport"
)

const (
	depth = 4 // flights of one transfer in the air at once

	// A flight from registered memory is kept short so that progress shows within the timeout.
	directFlightBytes = 1 << 20

	// The last byte of a slot takes the READ that follows a put.
	bouncedFlightBytes = flightBytes - 64

	// landingTime is how long a get that was given up waits for each flight of READs
	// into the caller's memory, before it ends the endpoint to stop them.
	landingTime = 80 * time.Millisecond
)

// transfer is one get or put on one rail. It goes out in flights: chains of
// requests of which only the last reports its completion.
type transfer struct {
	*endpoint
	put    bool
	local  []byte
	lkey   uint32 // of local if direct; otherwise the bytes pass through slots
	direct bool
	base   uint64
	rkey   uint32

	air              [depth]*slot // a ring of the flights that have not landed
	launched, landed int
}

// cursor is a place in a list of spans.
type cursor struct {
	spans []heap.Span
	done  int64 // of the first
}

func (c *cursor) more() bool {
	for len(c.spans) > 0 && c.done == c.spans[0].Len {
		c.spans, c.done = c.spans[1:], 0
	}
	return len(c.spans) > 0
}

// flight calls each for the pieces of the next flight, with each one's offset among them.
func (t *transfer) flight(c *cursor, each func(piece heap.Span, packed int64)) {
	room := int64(bouncedFlightBytes)
	if t.direct {
		room = directFlightBytes
	}
	for pieces, packed := 0, int64(0); pieces < ibv.MostWork-1 && packed < room && c.more(); pieces++ {
		span := c.spans[0]
		n := min(span.Len-c.done, room-packed, t.longest)
		if n < span.Len && span.Len <= heap.FlagBytes {
			return // a word must not be divided between two flights
		}
		each(heap.Span{Local: span.Local + c.done, Remote: span.Remote + c.done, Len: n}, packed)
		c.done += n
		packed += n
	}
}

// run moves the spans. Only a get may be given a context that ends.
func (t *transfer) run(ctx context.Context, spans []heap.Span) error {
	if t.life.Err() != nil {
		return t.failure()
	}
	defer func() {
		for t.landed < t.launched {
			t.retireOldest()
		}
	}()
	switch err := t.fly(ctx, spans); {
	case err == nil:
		return nil
	case errors.Is(err, errBroken):
		return t.explainFailure()
	case errors.Is(err, errStopped):
		return t.abandon(context.Cause(ctx))
	default:
		return t.abandon(err)
	}
}

// fly keeps up to depth flights in the air, until all have landed or something fails.
func (t *transfer) fly(ctx context.Context, spans []heap.Span) (err error) {
	toLaunch, toLand := cursor{spans: spans}, cursor{spans: spans}
	for err == nil && (toLaunch.more() || t.landed < t.launched) {
		var s *slot
		switch {
		case ctx.Err() != nil:
			return errStopped
		case t.landed == t.launched:
			// Only a transfer that holds no slot may wait for one, or two could deadlock.
			s, err = t.borrow(ctx)
		case toLaunch.more() && t.launched-t.landed < depth:
			s = t.tryBorrow()
		}
		if s != nil {
			t.air[t.launched%depth] = s
			t.launched++
			err = t.launch(s, &toLaunch)
		} else if err == nil {
			err = t.land(ctx, &toLand)
		}
	}
	return err
}

// abandon ends a get early. When it returns, the device no longer writes to t.local.
func (t *transfer) abandon(cause error) error {
	if t.direct {
		if err := t.awaitDirectFlights(); err != nil {
			return fmt.Errorf("%w; %w", cause, err)
		}
		return cause
	}
	e := t.endpoint
	for ; t.landed < t.launched; t.landed++ {
		s := t.air[t.landed%depth]
		e.finishInBackground([]*slot{s}, func() { e.giveBack(s) })
	}
	return cause
}

func (t *transfer) awaitDirectFlights() error {
	for t.landed < t.launched {
		ctx, cancel := context.WithTimeout(context.Background(), landingTime)
		_, err := t.await(ctx, t.air[t.landed%depth])
		cancel()
		if err != nil {
			return t.cancelFlights()
		}
		t.retireOldest()
	}
	return nil
}

// cancelFlights ends the endpoint, which is the only way to take READs back. It avoids waiting
// for the queue pair to be destroyed, which takes Soft-RoCE seconds while a link is down.
func (t *transfer) cancelFlights() error {
	_ = t.use(func() error {
		t.qp.Halt()
		return errors.New("a get was given up while the PE was not answering")
	})
	// A halted queue pair completes its work in order, and has then finished with the memory.
	last := t.air[(t.launched-1)%depth]
	for start := time.Now(); time.Since(start) < landingTime; time.Sleep(time.Millisecond) {
		t.rail.notify(0)
		if len(last.done) > 0 {
			return t.lost()
		}
	}
	return t.failure()
}

// explainFailure tells a transfer whose own key was revoked from those that failed along with it.
func (t *transfer) explainFailure() error {
	err := t.failure()
	cause, _ := errors.AsType[workError](context.Cause(t.life))
	for i := t.landed; i < t.launched; i++ {
		if cause == (workError{ibv.AccessDenied, t.air[i%depth].index}) {
			return heap.ErrStale
		}
	}
	return err
}

// borrow waits for a slot. It fails with errStopped.
func (e *endpoint) borrow(ctx context.Context) (*slot, error) {
	if transport.Acquire(ctx, e.credits) != nil {
		return nil, errStopped
	}
	s, err := takeSlot(ctx, e.rail.flights)
	if err != nil {
		<-e.credits
		return nil, errStopped
	}
	return s, nil
}

// tryBorrow gives nil if no slot is free.
func (t *transfer) tryBorrow() *slot {
	select {
	case t.credits <- struct{}{}:
	default:
		return nil
	}
	select {
	case s := <-t.rail.flights:
		return s
	default:
		<-t.credits
		return nil
	}
}

func (e *endpoint) giveBack(s *slot) {
	s.disarm()
	e.rail.flights <- s
	<-e.credits
}

func (t *transfer) retireOldest() {
	t.giveBack(t.air[t.landed%depth])
	t.landed++
}

// launch posts the next flight. It fails with errBroken.
func (t *transfer) launch(s *slot, c *cursor) error {
	var chain [ibv.MostWork]ibv.Work
	work := chain[:0]
	err := heap.Guard(func() error {
		t.flight(c, func(piece heap.Span, packed int64) {
			mine := t.local[piece.Local:][:piece.Len]
			w := ibv.Work{ID: workID(unawaited, s.index, 0), Opcode: ibv.Read, Local: ibv.Address(mine), LKey: t.lkey, Length: uint32(piece.Len), Remote: t.base + uint64(piece.Remote), RKey: t.rkey}
			if !t.direct {
				w.Local, w.LKey = ibv.Address(s.buffer[packed:]), t.rail.region.LKey
			}
			if t.put {
				w.Opcode = ibv.Write
				if !t.direct {
					heap.CopySpan(s.buffer[packed:][:piece.Len], mine)
				}
				if !t.direct && int(piece.Len) <= t.qp.Inline {
					w.Flags = ibv.Inline
				}
			}
			work = append(work, w)
		})
		return nil
	})
	if err != nil {
		t.end(err)
		return errBroken
	}
	if last := work[len(work)-1]; t.put && !c.more() {
		// A WRITE's completion says only that the peer's NIC has the bytes. A READ
		// behind it makes the NIC push them to memory.
		work = append(work, ibv.Work{
			Opcode: ibv.Read, Local: ibv.Address(s.buffer[flightBytes-1:]), LKey: t.rail.region.LKey,
			Length: 1, Remote: last.Remote + uint64(last.Length) - 1, RKey: t.rkey,
		})
	}
	last := &work[len(work)-1]
	last.ID, last.Flags = s.arm(), last.Flags|ibv.Signaled
	return t.use(func() error { return t.qp.Post(work) })
}

// land waits for the oldest flight. It fails as await does, or with heap.ErrCut.
func (t *transfer) land(ctx context.Context, c *cursor) error {
	s := t.air[t.landed%depth]
	if _, err := t.await(ctx, s); err != nil {
		return err
	}
	defer t.retireOldest()
	if t.put || t.direct {
		return nil
	}
	return heap.Guard(func() error {
		t.flight(c, func(piece heap.Span, packed int64) {
			heap.CopySpan(t.local[piece.Local:][:piece.Len], s.buffer[packed:][:piece.Len])
		})
		return nil
	})
}
