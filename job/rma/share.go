package rma

import (
	"context"

	"shmemfs/heap"
)

// MayShare reports whether a transfer that begins now would gain by sharing a round trip
// with others: it crosses a network, depends on no lock, and has no earlier write to wait for.
func (f File) MayShare() bool {
	return !f.locks.holdsAny() && !f.engine.net.IsNear(f.PE) && f.engine.order.backlog(f.PE) == nil
}

// SharesWith reports whether transfers on f and other would succeed or fail alike.
func (f File) SharesWith(other File) bool { return f.Is(other) && f.incarnation == other.incarnation }

// Share makes the gets or puts of several callers in one round trip, one for each span.
// MayShare must have held for each caller's file.
func (f File) Share(ctx context.Context, put bool, local []byte, spans []heap.Span) error {
	f, way, start := f.Under(nil), getting, clock()
	var err error
	if put {
		way, err = putting, f.putSpans(ctx, local, spans)
	} else {
		err = f.getSpans(ctx, local, spans)
	}
	for i := 1; i < len(spans) && err == nil; i++ {
		f.count(way, 0, clock()-start) // one operation, and all the bytes, have been counted already
	}
	return err
}
