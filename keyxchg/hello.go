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

// Topic tells Config.Serve what a stream is for.
type Topic struct {
	Session   int64
	Transport string
}

type purpose string

const (
	toServe  purpose = "serve"
	toJoin   purpose = "join"
	toReport purpose = "report"
	toRemind purpose = "remind"
	toProbe  purpose = "probe"
	toFeed   purpose = "feed"
)

// hello opens every stream, after the TLS handshake.
type hello struct {
	Protocol int
	Terms    Terms
	Purpose  purpose
	From     Caller
	To       int64 // the incarnation that the caller expects; 0 for whichever PE 0 there is
}

type welcome struct {
	Refusal string
	Job     string
}

// Refusal is a PE's final no. Trying again will not change it.
type Refusal struct {
	error
	stranger bool // it came from some other job
}

func (r *Refusal) Unwrap() error { return r.error }

// Dial opens a stream to m's Config.Serve. It fails with EHOSTDOWN, or with EMFILE if
// either PE is out of descriptors.
func (n *Node) Dial(ctx context.Context, m Member, topic Topic) (*Stream, error) {
	stream, err := n.dial(ctx, m, toServe, topic, n.config.Timeout)
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if errno.IsOutOfDescriptors(err) {
		return nil, fmt.Errorf("cannot connect to PE %d on %s: %w", m.PE, m.Host, err)
	} else if err != nil {
		return nil, errno.New(syscall.EHOSTDOWN, "PE %d on %s cannot be reached: %v", m.PE, m.Host, err)
	}
	return stream, nil
}

func (n *Node) dial(ctx context.Context, m Member, why purpose, topic Topic, patience time.Duration) (*Stream, error) {
	host, port, err := net.SplitHostPort(m.Addr)
	if err != nil {
		return nil, err
	}
	if host == "" || m.PE == 0 && n.config.Rendezvous.Host != "" {
		n.mu.Lock()
		host = n.rootHost
		n.mu.Unlock()
	}
	return n.open(ctx, "tcp", net.JoinHostPort(host, port), hello{Purpose: why, From: Caller{Topic: topic}, To: m.Incarnation}, patience)
}

func (n *Node) open(ctx context.Context, network, address string, h hello, patience time.Duration) (*Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, errno.ExplainDescriptors(err)
	}
	h.Protocol, h.Terms = Protocol, n.config.Terms
	h.From.PE, h.From.Incarnation, h.From.Timeout = n.config.PE, n.Self().Incarnation, n.config.Timeout
	stream := n.identity.Client(socket)
	reply, err := exchange[hello, welcome](ctx, stream, h)
	notTLS, _ := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case string(notTLS.RecordHeader[:]) == accept.NoDescriptor:
		err = errno.OutOfDescriptors("that PE")
	case errors.Is(err, ErrWrongKey):
		err = &Refusal{err, true}
	case err == nil && reply.Refusal != "":
		err = &Refusal{errors.New(reply.Refusal), reply.Job != n.config.Job}
	case err == nil:
		return stream, nil
	}
	_ = stream.Close()
	return nil, err
}

// exchange sends one message and receives one. If ctx ends first, it closes the stream.
func exchange[In, Out any](ctx context.Context, stream *Stream, in In) (out Out, err error) {
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	if err = rpc.Send(stream, in); err == nil {
		out, err = rpc.Receive[Out](stream)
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
	if h.Purpose == toServe {
		_ = stream.SetDeadline(time.Time{})
		n.config.Serve(n.life, h.From, stream)
		return
	}
	defer func() { _ = stream.Close() }()
	switch h.Purpose {
	case toJoin:
		answerOnce(stream, n.admit)
	case toReport:
		answerOnce(stream, n.investigate)
	case toRemind:
		answerOnce(stream, n.remember)
	case toFeed:
		n.follow(h.From, stream)
	}
}

func answerOnce[In, Out any](stream *Stream, answer func(In) Out) {
	if in, err := rpc.Receive[In](stream); err == nil {
		_ = stream.SetDeadline(time.Time{}) // the reply is small enough never to block
		_ = rpc.Send(stream, answer(in))
	}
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
		_ = rpc.Send(stream, welcome{err.Error(), n.config.Job})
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
	case h.Purpose == toJoin || h.Purpose == toReport || h.Purpose == toRemind:
		if me != 0 {
			return fmt.Errorf("that address is PE %d, not PE 0", me)
		}
	case h.To != n.Self().Incarnation:
		return errors.New("the PE that was at that address has gone")
	case h.From.Incarnation < n.Member(h.From.PE).Incarnation:
		return errReplaced(h.From.PE)
	}
	return nil
}

func errReplaced(pe int) error {
	return fmt.Errorf("another mount became PE %d while this one was away: unmount this one", pe)
}
