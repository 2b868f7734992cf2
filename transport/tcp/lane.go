package tcp

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"

	"shmemfs/internal/errno"
	"shmemfs/transport"
)

type verb uint32

// A request is a header, a table, and for a put the spans' bytes:
//
//	header  verb u32, entries u32, segment u64
//	table   offset u64 and length u64 for each span, or each heap.Op encoded
//
// A reply is an errno u32 and, if that is 0, a get's bytes or each op's result u64.
const (
	verbGet verb = iota + 1
	verbPut
	verbApply

	headerSize  = 16
	spanSize    = 16
	mostEntries = 16384
)

var order = binary.LittleEndian

// bufferSize is one TLS record. Pieces this long skip the lane's buffers.
const bufferSize = 16 << 10

// lane is one connection, which carries one request at a time. Its first error
// sticks, so callers check once, at the end of a message.
type lane struct {
	socket *socket
	tls    io.Writer // nil if payloads travel in the clear
	in     *bufio.Reader
	out    []byte
	err    error
	blank  [64]byte // what take gives after an error
}

// newLane takes over a stream, or closes it. Encryption stays on unless both ends want it off.
func newLane(ctx context.Context, stream transport.Stream, greet greeting, options Options) (*lane, error) {
	l := &lane{out: make([]byte, 0, bufferSize)}
	// The socket is duplicated before the greeting, so that the peer can be told if that fails.
	socketErr := stream.Rebase(func(conn net.Conn) (_ net.Conn, err error) {
		l.socket, err = duplicate(conn, options)
		return conn, err
	})
	mine := wantsClear
	if socketErr != nil {
		mine = hasNoDescriptor
	} else if options.Encrypt {
		mine = wantsEncryption
	}
	theirs, err := greetUntil(ctx, stream, greet, mine)
	if socketErr != nil {
		_ = stream.Close()
		return nil, errno.ExplainDescriptors(socketErr)
	}
	if err == nil {
		err = stream.Rebase(func(conn net.Conn) (net.Conn, error) { return l.socket, conn.Close() })
	}
	if err != nil {
		_ = stream.Close()
		_ = l.socket.Close()
		return nil, err
	}
	l.in = bufio.NewReaderSize(l.socket, bufferSize)
	if mine != wantsClear || theirs != wantsClear {
		l.tls = stream
		l.in.Reset(stream)
	}
	return l, nil
}

// An offer is the one byte that each end sends before the first request.
type offer uint8

const (
	wantsClear offer = iota
	wantsEncryption
	hasNoDescriptor
)

// A greeting trades the two ends' offers. The target speaks last, so that TLS
// never reads ahead into bytes sent in the clear.
type greeting func(stream transport.Stream, mine offer) (theirs offer, err error)

func ask(stream transport.Stream, mine offer) (theirs offer, err error) {
	if err := binary.Write(stream, order, mine); err != nil {
		return 0, err
	}
	err = binary.Read(stream, order, &theirs)
	return theirs, err
}

func respond(stream transport.Stream, mine offer) (theirs offer, err error) {
	if err := binary.Read(stream, order, &theirs); err != nil {
		return 0, err
	}
	return theirs, binary.Write(stream, order, mine)
}

// greetUntil closes the stream if ctx ends before the greeting has.
func greetUntil(ctx context.Context, stream transport.Stream, greet greeting, mine offer) (offer, error) {
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	theirs, err := greet(stream, mine)
	switch {
	case !stop():
		return 0, context.Cause(ctx)
	case err == nil && theirs == hasNoDescriptor:
		return 0, errno.OutOfDescriptors("that PE")
	}
	return theirs, err
}

// reserve returns the next n bytes of the message, at most bufferSize, to be filled in.
func (l *lane) reserve(n int) []byte {
	if len(l.out)+n > cap(l.out) {
		l.emit(nil)
	}
	l.out = l.out[:len(l.out)+n]
	return l.out[len(l.out)-n:]
}

func (l *lane) write(p []byte) {
	if len(p) < bufferSize {
		copy(l.reserve(len(p)), p)
	} else {
		l.emit(p)
	}
}

// emit sends what is buffered, and then body. TLS records may still wait in the socket until flush.
func (l *lane) emit(body []byte) {
	head := l.out
	l.out = l.out[:0]
	if l.err != nil {
		return
	}
	if l.tls == nil {
		l.err = l.socket.send(head, body)
		return
	}
	_, l.err = l.tls.Write(head)
	if l.err == nil && len(body) > 0 {
		_, l.err = l.tls.Write(body)
	}
}

func (l *lane) flush() {
	l.emit(nil)
	if l.err == nil {
		l.err = l.socket.flush(nil)
	}
}

// take returns the next n bytes, at most bufferSize, which last until the next read.
// After an error it returns 64 zeros, so that a caller can decode a header or an op before it checks.
func (l *lane) take(n int) []byte {
	var p []byte
	if l.err == nil {
		p, l.err = l.in.Peek(n)
	}
	if l.err != nil {
		return l.blank[:]
	}
	_, _ = l.in.Discard(n)
	return p
}

func (l *lane) read(p []byte) {
	if l.err == nil {
		_, l.err = io.ReadFull(l.in, p)
	}
}
