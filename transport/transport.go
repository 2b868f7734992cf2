// Package transport says how one PE reaches another's memory. Its subpackages
// and package rdma are the implementations; transporttest checks them all.
//
// A connection has a direction. The initiator calls Connect, and the target runs
// Serve for each stream that the initiator dials. Everything here is safe for
// concurrent use.
package transport

import (
	"context"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/errno"
)

// Key lets a peer attach one segment. Only the transport that made it can read it.
type Key []byte

// Transport is one PE's end of one way to reach memory.
type Transport interface {
	// Name is what the transport option calls it.
	Name() string
	// Describe says in a few words what carries the bytes, for status.
	Describe() string
	// Export opens a local segment to peers. Exporting it again gives the same key.
	Export(*heap.Segment) (Key, error)
	// Revoke undoes Export, if there was one. It must precede closing the segment.
	Revoke(*heap.Segment)
	// Connect reaches a peer, or says why this transport cannot.
	Connect(context.Context, Peer) (Conn, error)
	// Serve answers one stream until it ends or the context does, and closes it.
	// Once Serve has returned, nothing that was sent through it can change memory.
	Serve(context.Context, Stream)
	// Close frees the transport, after its connections have closed and Serve has returned.
	Close()
}

// Peer is what a transport is told of the PE that it connects to.
type Peer struct {
	// Dial opens a stream to the peer's Serve. It stays usable after Connect returns.
	Dial func(context.Context) (Stream, error)
	// Inbox is the key of the peer's inbox.
	Inbox Key
}

// Stream is an authenticated, encrypted byte stream between two PEs.
type Stream interface {
	net.Conn
	// Rebase moves the encryption onto what swap makes of the socket beneath it.
	Rebase(swap func(socket net.Conn) (net.Conn, error)) error
}

// Conn is an initiator's connection to one peer.
type Conn interface {
	// Attach reaches the segment that the peer exported under a key.
	Attach(Key) (Region, error)
	// Close makes blocked and later operations fail with EHOSTDOWN, or with
	// ESTALE where the memory was mapped.
	Close()
}

// Region is one segment of one PE. A *heap.Segment is a Region.
//
// When a method returns nil, every CPU of the owner's host sees its effect. Once
// it has returned at all, it no longer touches its arguments. A span outside the
// segment fails the call with ERANGE before anything moves, and a revoked segment
// with ESTALE. EHOSTDOWN means that the connection is beyond use and that the call
// may have happened in part. No call blocks on a silent peer for longer than the
// transport's timeout, and none is sent twice. There is no limit on the number or
// length of spans or ops.
//
// A span of at most heap.FlagBytes can be a flag: no CPU sees it arrive before the spans
// ahead of it, and if it is an aligned word it arrives whole. Where an RDMA device places
// the bytes itself, that rests on the device placing requests in order.
type Region interface {
	// Get copies spans from the segment to local. Where they overlap, the later wins.
	Get(local []byte, spans []heap.Span) error
	// Put copies spans from local to the segment, in order.
	Put(local []byte, spans []heap.Span) error
	// Apply runs ops on a CPU of the owner's host, in order, up to the first that fails.
	Apply(ops []heap.Op) error
	// Close frees the region. Calls in progress finish safely.
	Close()
}

// Stoppable is a Region whose calls wait for another host, and can be given up.
//
// Each method is its namesake in Region, except that it returns the context's cause
// soon after ctx ends, even if the peer is silent. It then no longer touches its
// arguments, and the connection stays usable for other calls. If the transport had to end
// the connection to keep off the caller's memory, the error is EHOSTDOWN as well as the cause.
// A call whose context has already ended sends nothing.
type Stoppable interface {
	GetUntil(ctx context.Context, local []byte, spans []heap.Span) error
	// ApplyUntil may still take effect after it was given up, and after later calls.
	// It is only for ops that do no harm when they come late.
	ApplyUntil(ctx context.Context, ops []heap.Op) error
}

// Acquire takes a place in a semaphore, unless ctx ends first. It asks for ctx's Done
// channel, which may have to be allocated, only if it must wait.
func Acquire(ctx context.Context, semaphore chan<- struct{}) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case semaphore <- struct{}{}:
		return nil
	default:
	}
	select {
	case semaphore <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Lost is the error for a connection that is beyond use.
func Lost(cause error) error {
	return fmt.Errorf("%w: %w", errno.New(unix.EHOSTDOWN, "connection lost"), cause)
}

// Refusal turns the errno that a peer answered with back into an error.
func Refusal(code unix.Errno) error {
	if code == 0 {
		return nil
	}
	if code == unix.EIO {
		return errno.New(code, "the PE cannot use its own memory: its backing file may have been truncated, or its file system may be full")
	}
	return errno.New(code, "the PE refused the request: %v", code)
}
