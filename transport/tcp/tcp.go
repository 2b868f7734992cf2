// Package tcp reaches a peer's memory by asking its daemon. The caller's own
// goroutine makes each round trip, on a connection that it has to itself.
package tcp

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/transport"
)

// Options configure a Transport.
type Options struct {
	Encrypt bool
	Spin    time.Duration // how long to poll before sleeping
	Timeout time.Duration // how long a peer may be silent
}

// Transport implements transport.Transport over TCP.
type Transport struct {
	options Options
	exports transport.Exports
}

// New returns a transport with nothing exported.
func New(options Options) *Transport { return &Transport{options: options} }

// Name implements transport.Transport.
func (*Transport) Name() string { return "tcp" }

// Describe implements transport.Transport.
func (t *Transport) Describe() string {
	if t.options.Encrypt {
		return "encrypted with TLS 1.3"
	}
	return "in the clear if the peer also has encrypt=off"
}

// Export implements transport.Transport.
func (t *Transport) Export(s *heap.Segment) (transport.Key, error) {
	return order.AppendUint64(order.AppendUint64(nil, t.exports.Add(s)), uint64(s.Size())), nil
}

// Revoke implements transport.Transport.
func (t *Transport) Revoke(s *heap.Segment) { t.exports.Remove(s) }

// Close implements transport.Transport.
func (*Transport) Close() {}

// Connect implements transport.Transport.
func (t *Transport) Connect(ctx context.Context, peer transport.Peer) (transport.Conn, error) {
	c := &conn{options: t.options, peer: peer, requests: make(chan struct{}, mostLanes), busy: map[*lane]bool{}}
	c.life, c.end = context.WithCancelCause(context.Background())
	first, err := c.dial(ctx)
	if err != nil {
		c.Close()
		return nil, err
	}
	c.idle = append(c.idle, first)
	return c, nil
}

func (c *conn) Attach(key transport.Key) (transport.Region, error) {
	if len(key) != keySize {
		return nil, errno.New(unix.EPROTO, "a tcp memory key has %d bytes, not %d", keySize, len(key))
	}
	return &region{c, order.Uint64(key), int64(order.Uint64(key[8:]))}, nil
}

// A key is the segment's number and size.
const keySize = 16

type region struct {
	conn   *conn
	number uint64
	size   int64
}

func (r *region) begin(ctx context.Context, request verb, entries int) (*lane, error) {
	l, err := r.conn.borrow(ctx)
	if err == nil {
		header := l.reserve(headerSize)
		order.PutUint32(header, uint32(request))
		order.PutUint32(header[4:], uint32(entries))
		order.PutUint64(header[8:], r.number)
	}
	return l, err
}

// finish ends a request whose reply held code.
func (r *region) finish(l *lane, request verb, code unix.Errno) error {
	if err := r.conn.giveBack(l, request); err != nil {
		return err
	}
	return transport.Refusal(code)
}

func (l *lane) roundTrip() unix.Errno {
	l.flush()
	return unix.Errno(order.Uint32(l.take(4)))
}

var _ transport.Stoppable = (*region)(nil)

func (r *region) Get(local []byte, spans []heap.Span) error {
	return r.GetUntil(context.Background(), local, spans)
}

func (r *region) GetUntil(ctx context.Context, local []byte, spans []heap.Span) error {
	return r.move(ctx, verbGet, local, spans)
}

func (r *region) Put(local []byte, spans []heap.Span) error {
	return r.move(context.Background(), verbPut, local, spans)
}

func (r *region) move(ctx context.Context, request verb, local []byte, all []heap.Span) error {
	if err := heap.CheckSpans(all, r.size); err != nil {
		return err
	}
	for spans := range slices.Chunk(all, mostEntries) {
		l, err := r.begin(ctx, request, len(spans))
		if err != nil {
			return err
		}
		for _, span := range spans {
			entry := l.reserve(spanSize)
			order.PutUint64(entry, uint64(span.Remote))
			order.PutUint64(entry[8:], uint64(span.Len))
		}
		code := l.carry(request, local, spans)
		if err := r.finish(l, request, code); err != nil {
			return err
		}
	}
	return nil
}

// carry sends a request's payload or receives its reply's. A fault on local costs the lane, which is left in mid-message.
func (l *lane) carry(request verb, local []byte, spans []heap.Span) (code unix.Errno) {
	err := heap.Guard(func() error {
		if request == verbPut {
			l.writeSpans(local, spans)
		}
		code = l.roundTrip()
		if request == verbGet && code == 0 {
			l.readSpans(local, spans)
		}
		return nil
	})
	if err != nil {
		l.err = err
	}
	return code
}

func (l *lane) writeSpans(local []byte, spans []heap.Span) {
	for len(spans) > 0 {
		run, count := nextRun(local, spans)
		if len(run) <= heap.FlagBytes {
			heap.CopySpan(l.reserve(len(run)), run)
		} else {
			l.write(run)
		}
		spans = spans[count:]
	}
}

func (l *lane) readSpans(local []byte, spans []heap.Span) {
	for len(spans) > 0 && l.err == nil {
		if flags, length := leadingFlags(spans); len(flags) > 0 {
			l.readFlags(local, flags, length)
			spans = spans[len(flags):]
		} else {
			run, count := nextRun(local, spans)
			l.read(run)
			spans = spans[count:]
		}
	}
}

func (l *lane) readFlags(local []byte, flags []heap.Span, length int64) {
	p := l.take(int(length))
	for i := 0; i < len(flags) && l.err == nil; i++ {
		heap.CopySpan(local[flags[i].Local:][:flags[i].Len], p[:flags[i].Len])
		p = p[flags[i].Len:]
	}
}

// leadingFlags returns the first spans, for as long as they could be flags and fit in a lane's buffer.
func leadingFlags(spans []heap.Span) (flags []heap.Span, length int64) {
	for i, span := range spans {
		if span.Len > heap.FlagBytes || length+span.Len > bufferSize {
			return spans[:i], length
		}
		length += span.Len
	}
	return spans, length
}

// nextRun joins the first spans that follow each other in local, and counts them. A span
// that could be a flag is never joined, since the bytes of one copy move in any order.
func nextRun(local []byte, spans []heap.Span) (run []byte, count int) {
	start, end := spans[0].Local, spans[0].Local
	for ; count < len(spans) && spans[count].Local == end && spans[count].Len > heap.FlagBytes; count++ {
		end += spans[count].Len
	}
	if count == 0 {
		return local[start:][:spans[0].Len], 1
	}
	return local[start:end], count
}

func (r *region) Apply(ops []heap.Op) error { return r.ApplyUntil(context.Background(), ops) }

func (r *region) ApplyUntil(ctx context.Context, all []heap.Op) error {
	for ops := range slices.Chunk(all, mostEntries) {
		l, err := r.begin(ctx, verbApply, len(ops))
		if err != nil {
			return err
		}
		for i := range ops {
			ops[i].Encode(l.reserve(heap.OpSize))
		}
		code := l.roundTrip()
		for i := 0; code == 0 && i < len(ops); i++ {
			ops[i].Result = order.Uint64(l.take(8))
		}
		if err := r.finish(l, verbApply, code); err != nil {
			return err
		}
	}
	return nil
}

func (*region) Close() {}
