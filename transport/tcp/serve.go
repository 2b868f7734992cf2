package tcp

import (
	"context"
	"fmt"
	"io"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/transport"
)

// piece is how much of a long span is looked at, and if need be buffered, at once.
const piece = 256 << 10

// Serve implements transport.Transport.
func (t *Transport) Serve(ctx context.Context, stream transport.Stream) {
	options := t.options
	options.Timeout = 0 // ctx ends when the peer is given up
	l, err := newLane(ctx, stream, respond, options)
	if err != nil {
		return
	}
	defer func() { _ = l.socket.Close() }()
	defer context.AfterFunc(ctx, l.socket.interrupt)()
	s := server{lane: l, exports: &t.exports}
	for l.err == nil && ctx.Err() == nil {
		s.answer()
		l.flush()
		// The peer's next request comes later after a long transfer, so poll for up to 8 times as long.
		l.socket.spin = options.Spin * time.Duration(1+min(max(heap.Length(s.spans), 0)/(128<<10), 7))
	}
}

type server struct {
	*lane
	exports *transport.Exports
	spans   []heap.Span
	ops     []heap.Op
}

func (s *server) answer() {
	header := s.take(headerSize)
	request, entries, number := verb(order.Uint32(header)), order.Uint32(header[4:]), order.Uint64(header[8:])
	if s.err == nil && (request < verbGet || request > verbApply || entries > mostEntries) {
		s.err = fmt.Errorf("malformed request: verb %d with %d entries", request, entries)
	}
	s.readTable(request, entries)
	if s.err != nil {
		return
	}
	segment, err := s.exports.Retain(number)
	if err == nil {
		defer segment.Release()
		err = segment.Check(s.spans)
	}
	switch {
	case request == verbPut:
		for rest := s.spans; len(rest) > 0 && s.err == nil; {
			group, n := nextGroup(rest)
			rest = rest[len(group):]
			if err == nil {
				err = s.receive(segment, group, n)
			} else {
				s.skip(n)
			}
		}
	case request == verbApply && err == nil:
		err = segment.Apply(s.ops)
	}
	order.PutUint32(s.reserve(4), uint32(errno.Of(err)))
	if err != nil {
		return
	}
	for i := range s.ops {
		order.PutUint64(s.reserve(8), s.ops[i].Result)
	}
	for rest := s.spans; request == verbGet && len(rest) > 0 && s.err == nil; {
		group, n := nextGroup(rest)
		rest = rest[len(group):]
		s.send(segment, group, n)
	}
}

// nextGroup takes as many of the first spans as a lane's buffer holds, or else one long span.
// It sets their Local offsets to pack them end to end, and returns their length.
func nextGroup(spans []heap.Span) (group []heap.Span, n int64) {
	for i := range spans {
		if i > 0 && (spans[i].Len < 0 || spans[i].Len > bufferSize-n) {
			return spans[:i], n
		}
		spans[i].Local = n
		n += spans[i].Len
	}
	return spans, n
}

func (s *server) readTable(request verb, entries uint32) {
	s.spans, s.ops = s.spans[:0], s.ops[:0]
	for ; entries > 0 && s.err == nil; entries-- {
		if request == verbApply {
			s.ops = append(s.ops, heap.Op{})
			s.ops[len(s.ops)-1].Decode(s.take(heap.OpSize))
		} else {
			entry := s.take(spanSize)
			s.spans = append(s.spans, heap.Span{Remote: int64(order.Uint64(entry)), Len: int64(order.Uint64(entry[8:]))})
		}
	}
}

func (s *server) skip(n int64) {
	if s.err == nil {
		_, s.err = io.CopyN(io.Discard, s.in, n)
	}
}

// receive stores a group's bytes. It reads them all even if it cannot store them, so that
// the next request starts in the right place.
func (s *server) receive(segment *heap.Segment, group []heap.Span, length int64) (err error) {
	if length <= bufferSize {
		if p := s.take(int(length)); s.err == nil {
			err = segment.Move(true, p, group)
		}
		return err
	}
	for off, end := group[0].Remote, group[0].Remote+length; off < end && s.err == nil; off += piece {
		n := min(piece, end-off)
		if err != nil {
			s.skip(n)
			continue
		}
		err = segment.Fill(off, n, func(p []byte) error {
			s.read(p)
			return s.err
		})
	}
	return err
}

// send writes a group's bytes. The reply has already said that the get succeeded, so if
// they cannot be read after all, the only way to tell the peer is to drop the lane.
func (s *server) send(segment *heap.Segment, group []heap.Span, length int64) {
	var err error
	if length <= bufferSize {
		err = segment.Move(false, s.reserve(int(length)), group)
	} else {
		for off, end := group[0].Remote, group[0].Remote+length; off < end && s.err == nil && err == nil; off += piece {
			err = segment.View(off, min(piece, end-off), func(p []byte) error {
				s.write(p)
				return nil
			})
		}
	}
	if err != nil {
		s.err = err
	}
}
