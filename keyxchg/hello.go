package keyxchg

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"shmemfs/internal/accept"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg/rpc"
)

// Protocol is the version of everything that PEs say to each other.
const Protocol = 2

// Terms are what every PE of a job must agree on.
type Terms struct {
	Job  string
	NPEs int
	Size int64 // of the heap
}

// Caller is the member that opened a stream.
type Caller struct {
	PE          int
	Incarnation int64
	Timeout     time.Duration // how long it may be silent
	Topic       Topic
}

// Topic tells a Handler more of what a stream is for.
type Topic struct {
	Session   int64
	Transport string
}

// Purpose chooses the Handler of a stream.
type Purpose string

// ToServe is the purpose of the streams that Dial opens. The packages above add others.
const ToServe Purpose = "serve"

// hello opens every stream, after the TLS handshake.
type hello struct {
	Protocol int
	Terms    Terms
	Purpose  Purpose
	From     Caller
	To       uint64 // the token of the daemon that the caller wants; 0 for any PE of the job
}

type welcome struct {
	Refusal string
	Job     string
	Gone    bool // the daemon that the caller wants no longer has the address
}

// Refusal is a PE's final no. Trying again will not change it.
type Refusal struct {
	error
	stranger bool // it came from some other job
	gone     bool // it came from another daemon than the one that was called
}

func (r *Refusal) Unwrap() error { return r.error }

// Refuse makes a Refusal of a PE's words.
func Refuse(reason string) *Refusal { return &Refusal{error: errors.New(reason)} }

// HasExited reports whether the error of a call to a member shows that its daemon has
// ended: nothing listens at its address, or something else does. Silence shows nothing.
func HasExited(err error) bool {
	refusal, refused := errors.AsType[*Refusal](err)
	return errors.Is(err, syscall.ECONNREFUSED) || refused && (refusal.gone || refusal.stranger)
}

// IsSilence reports whether a call failed because no answer came in time.
func IsSilence(err error) bool {
	timeout, isNet := errors.AsType[net.Error](err)
	return errors.Is(err, context.DeadlineExceeded) || isNet && timeout.Timeout()
}

// Dial opens a stream to m's handler for ToServe. It fails with EHOSTDOWN, or with EMFILE if
// either PE is out of descriptors.
func (n *Node) Dial(ctx context.Context, m Member, topic Topic) (*Stream, error) {
	stream, err := n.Call(ctx, m, ToServe, topic, n.config.Timeout)
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if errno.IsOutOfDescriptors(err) {
		return nil, fmt.Errorf("cannot connect to PE %d on %s: %w", m.PE, m.Host, err)
	} else if err != nil {
		return nil, errno.New(syscall.EHOSTDOWN, "PE %d on %s cannot be reached: %v", m.PE, m.Host, err)
	}
	return stream, nil
}

// Call opens a stream to a member for any purpose, and passes the network's errors on as they are.
func (n *Node) Call(ctx context.Context, m Member, why Purpose, topic Topic, patience time.Duration) (*Stream, error) {
	host, port, err := net.SplitHostPort(m.Addr)
	if err != nil {
		return nil, err
	}
	if host == "" && n.config.PE == 0 { // The launcher's name for this host may not even resolve.
		host = loopback
	} else if host == "" {
		host = n.config.Rendezvous.Hosts()[0]
	}
	return n.open(ctx, "tcp", net.JoinHostPort(host, port), hello{Purpose: why, From: Caller{Topic: topic}, To: m.Token}, patience)
}

// connectTime bounds the TCP handshake of a call that its caller will repeat. The kernel
// tries ever more slowly, so starting again finds a host that has come back sooner.
const connectTime = 2 * time.Second

func (n *Node) open(ctx context.Context, network, address string, h hello, patience time.Duration) (*Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var dialer net.Dialer
	if h.Purpose != ToServe {
		dialer.Timeout = connectTime
	}
	socket, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, errno.ExplainDescriptors(err)
	}
	h.Protocol, h.Terms = Protocol, n.config.Terms
	h.From.PE, h.From.Incarnation, h.From.Timeout = n.config.PE, n.Member(n.config.PE).Incarnation, n.config.Timeout
	stream := n.identity.Client(socket)
	reply, err := Exchange[hello, welcome](ctx, stream, h)
	notTLS, _ := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case string(notTLS.RecordHeader[:]) == accept.NoDescriptor:
		err = errno.OutOfDescriptors("that PE")
	case errors.Is(err, ErrWrongKey):
		err = &Refusal{error: err, stranger: true}
	case err == nil && reply.Refusal != "":
		err = &Refusal{errors.New(reply.Refusal), reply.Job != n.config.Job, reply.Gone}
	case err == nil:
		return stream, nil
	}
	_ = stream.Close()
	return nil, err
}

// Exchange sends one message and receives one. If ctx ends first, it closes the stream.
func Exchange[In, Out any](ctx context.Context, stream *Stream, in In) (out Out, err error) {
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	if err = rpc.Send(stream, in); err == nil {
		out, err = rpc.ReceiveUpTo[Out](stream, rpc.LargestState)
	}
	if !stop() {
		return out, fmt.Errorf("no answer: %w", ctx.Err())
	}
	return out, err
}

// answer runs one accepted connection.
func (n *Node) answer(socket net.Conn) {
	stream := n.identity.Server(socket)
	stop := context.AfterFunc(n.life, func() { _ = socket.Close() })
	defer stop()
	h, err := n.greet(stream)
	if err != nil {
		n.config.Log.Debug("turned a connection away", "from", socket.RemoteAddr().String(), "error", err)
		_ = stream.Close()
		return
	}
	_ = stream.SetDeadline(time.Time{})
	n.handlers[h.Purpose](n.life, h.From, stream)
}

func (n *Node) greet(stream *Stream) (hello, error) {
	if err := stream.SetDeadline(time.Now().Add(n.config.Timeout)); err != nil {
		return hello{}, err
	}
	h, err := rpc.Receive[hello](stream)
	if err != nil {
		return h, err
	}
	if err := n.check(h); err != nil {
		_ = rpc.Send(stream, welcome{err.Error(), n.config.Job, h.To != 0 && h.To != n.token})
		return h, err
	}
	return h, rpc.Send(stream, welcome{})
}

// check words its refusals for the caller, who will read them.
func (n *Node) check(h hello) error {
	me, mine, theirs := n.config.PE, n.config.Terms, h.Terms
	switch {
	case h.Protocol != Protocol:
		return fmt.Errorf("this PE speaks protocol %d but PE %d speaks protocol %d: install the same shmemfs on every host", h.Protocol, me, Protocol)
	case theirs.Job != mine.Job:
		return fmt.Errorf("this PE wants job %q but that address serves job %q: give each job its own port, as in HOST:PORT/JOB", theirs.Job, mine.Job)
	case theirs.NPEs != mine.NPEs:
		return fmt.Errorf("this PE has npes=%d but PE %d has npes=%d: give every PE the same npes", theirs.NPEs, me, mine.NPEs)
	case theirs.Size != mine.Size:
		return fmt.Errorf("this PE has size=%d but PE %d has size=%d: give every PE the same size", theirs.Size, me, mine.Size)
	case h.From.PE < 0 || h.From.PE >= mine.NPEs || h.From.Timeout <= 0:
		return fmt.Errorf("pe=%d with timeout=%v is not valid for npes=%d", h.From.PE, h.From.Timeout, mine.NPEs)
	case n.handlers[h.Purpose] == nil:
		return fmt.Errorf("PE %d takes no stream for %q", me, h.Purpose)
	case h.To != n.token && (h.To != 0 || h.Purpose == ToServe):
		return errors.New("the PE that was at that address has gone")
	case h.Purpose == ToServe && h.From.Incarnation < n.Member(h.From.PE).Incarnation:
		return fmt.Errorf("another mount became PE %d while this one was away: unmount this one", h.From.PE)
	}
	return nil
}
