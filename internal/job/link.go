package job

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
	"shmemfs/transport"
)

// peer is this PE's state for another one.
type peer struct {
	dialing chan struct{} // a lock
	link    atomic.Pointer[link]
	outage  atomic.Pointer[outage]
	pipeline
	traffic
}

// outage makes calls fail at once while a PE that the roster calls up does not answer.
type outage struct {
	epoch int64
	err   error
}

// link is this PE's session with a peer: one stream for calls, and a connection
// for each transport in use. They all end together, and the peer lets nothing of
// one link run once it has accepted the next. So an operation that failed cannot
// land after a later one.
type link struct {
	member  keyxchg.Member
	session int64
	client  *rpc.Client
	opening chan struct{} // a lock for opening routes
	routes  []*route
	mourned chan struct{} // closed once its end has been judged an outage, or not

	mu sync.Mutex // guards each route's conn and problem
}

// route is one transport's way to a peer.
type route struct {
	transport transport.Transport
	conn      transport.Conn
	problem   string // why it cannot be used, or not for every segment
}

func (l *link) alive() bool { return l != nil && l.client.Life().Err() == nil }

func (l *link) review(now keyxchg.Member) {
	if now.State == keyxchg.Down && now.Epoch >= l.member.Epoch || now.Incarnation != l.member.Incarnation {
		l.client.Close(l.member.DownError())
	}
}

// link returns the live link to a PE, making it at first use.
func (j *Job) link(ctx context.Context, pe int) (*link, error) {
	p := &j.peers[pe]
	if l := p.link.Load(); l.alive() {
		return l, nil
	}
	ctx, cancel := j.within(ctx)
	defer cancel()
	members, err := j.node.Await(ctx, j.PE(), pe)
	if err != nil {
		return nil, err
	}
	m := members[1]
	if err := p.outageIn(m.Epoch); err != nil {
		return nil, err
	}
	if err := acquire(ctx, p.dialing); err != nil {
		return nil, err
	}
	defer func() { <-p.dialing }()
	if err := p.outageIn(m.Epoch); err != nil {
		return nil, err
	}
	l, err := j.dial(ctx, m)
	if err != nil && ctx.Err() == nil {
		j.declareOutage(m, err)
	}
	return l, err
}

// within returns a context that also ends with the job.
func (j *Job) within(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(j.life, func() { cancel(errLeft) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func (p *peer) outageIn(epoch int64) error {
	if l := p.link.Load(); l != nil && !l.alive() {
		<-l.mourned
	}
	if o := p.outage.Load(); o != nil && o.epoch == epoch {
		return o.err
	}
	return nil
}

// dial needs the peer's dialing lock.
func (j *Job) dial(ctx context.Context, m keyxchg.Member) (*link, error) {
	p := &j.peers[m.PE]
	if l := p.link.Load(); l.alive() {
		return l, nil
	}
	l := &link{member: m, session: j.node.Tick(), opening: make(chan struct{}, 1), mourned: make(chan struct{}), routes: j.routesTo(m)}
	stream, err := j.dialWhileUp(ctx, m, keyxchg.Topic{Session: l.session})
	if err != nil {
		return nil, err
	}
	l.client = rpc.NewClient(stream, fmt.Sprintf("PE %d on %s", m.PE, m.Host), j.config.Timeout)
	p.link.Store(l)
	l.review(j.node.Member(m.PE))
	j.running.Go(func() { j.outlive(l) })
	return l, nil
}

// dialWhileUp gives up as soon as the roster does.
func (j *Job) dialWhileUp(ctx context.Context, m keyxchg.Member, topic keyxchg.Topic) (*keyxchg.Stream, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for changed := j.node.Changed(); ctx.Err() == nil; changed = j.node.Changed() {
			if now := j.node.Member(m.PE); now.State != keyxchg.Up || now.Incarnation != m.Incarnation {
				cancel(m.DownError())
			}
			_ = await(ctx, changed)
		}
	}()
	return j.node.Dial(ctx, m, topic)
}

// outlive cleans up after a link.
func (j *Job) outlive(l *link) {
	if await(j.life, l.client.Life().Done()) != nil {
		l.client.Close(errLeft)
	}
	cause := context.Cause(l.client.Life())
	if errors.Is(cause, errno.ErrSilent) {
		j.declareOutage(l.member, cause)
	}
	close(l.mourned)
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.routes {
		if r.conn != nil {
			r.conn.Close()
		}
	}
}

// declareOutage keeps dialling in the background, until the PE answers or the roster moves on.
func (j *Job) declareOutage(m keyxchg.Member, cause error) {
	p := &j.peers[m.PE]
	o := &outage{j.node.Member(m.PE).Epoch, cause}
	p.outage.Store(o)
	j.running.Go(func() {
		defer p.outage.CompareAndSwap(o, nil)
		for p.outage.Load() == o && sleep(j.life, 100*time.Millisecond) == nil {
			if now := j.node.Member(m.PE); now.State != keyxchg.Up || now.Epoch != o.epoch || acquire(j.life, p.dialing) != nil {
				return
			}
			_, err := j.dial(j.life, m)
			if <-p.dialing; err == nil {
				return
			}
		}
	})
}

// routesTo lists this PE's transports, each with what is known against using it for m.
func (j *Job) routesTo(m keyxchg.Member) []*route {
	routes := make([]*route, len(j.config.Transports))
	for i, t := range j.config.Transports {
		routes[i] = &route{transport: t}
		switch {
		case !slices.Contains(m.Transports, t.Name()):
			routes[i].problem = fmt.Sprintf("PE %d does not offer it", m.PE)
		case t.Name() == sharedMemory && m.Node != j.node.Self().Node:
			routes[i].problem = "another host, network namespace or user"
		}
	}
	return routes
}

// attach reaches an extent by the best route that works for it.
func (j *Job) attach(ctx context.Context, l *link, e *extent) (*attachment, error) {
	for _, r := range l.routes {
		conn, err := j.open(ctx, l, r)
		if err != nil {
			return nil, err
		}
		if conn == nil {
			continue
		}
		offer, err := fetchKey.Call(ctx, l.client, keyRequest{e.ref(), r.transport.Name()})
		if err != nil {
			return nil, err
		}
		if offer.Problem != "" {
			j.note(l, r, offer.Problem)
			continue
		}
		region, err := conn.Attach(offer.Key)
		if err != nil {
			return nil, l.blame(err)
		}
		return &attachment{l, r.transport, region}, nil
	}
	_, reason := j.describe(l.member, l)
	err := errno.New(syscall.EHOSTDOWN, "no transport reaches PE %d: %s", l.member.PE, reason)
	l.client.Close(err) // so that the next call tries each of them again
	return nil, err
}

// open connects a route at first use. It gives nil for one that does not work.
func (j *Job) open(ctx context.Context, l *link, r *route) (transport.Conn, error) {
	if err := acquire(ctx, l.opening); err != nil {
		return nil, err
	}
	defer func() { <-l.opening }()
	if r.conn != nil || r.problem != "" {
		return r.conn, nil
	}
	topic := keyxchg.Topic{Session: l.session, Transport: r.transport.Name()}
	offer, err := fetchKey.Call(ctx, l.client, keyRequest{ref{ID: inboxID}, topic.Transport})
	if err != nil {
		return nil, err
	}
	if offer.Problem != "" {
		j.note(l, r, offer.Problem)
		return nil, nil
	}
	connecting, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.client.Life(), cancel)()
	conn, err := r.transport.Connect(connecting, transport.Peer{Inbox: offer.Key, Dial: func(ctx context.Context) (transport.Stream, error) {
		return j.node.Dial(ctx, l.member, topic)
	}})
	if err != nil {
		if connecting.Err() != nil {
			return nil, errors.Join(context.Cause(l.client.Life()), context.Cause(ctx))
		}
		j.note(l, r, err.Error())
		return nil, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.alive() {
		conn.Close()
		return nil, context.Cause(l.client.Life())
	}
	r.conn = conn
	return conn, nil
}

func (j *Job) note(l *link, r *route, problem string) {
	j.config.Log.Warn("a transport does not work", "pe", l.member.PE, "transport", r.transport.Name(), "why", problem)
	l.mu.Lock()
	defer l.mu.Unlock()
	r.problem = problem
}

// blame ends the link if a transport has lost its connection, and names the PE.
func (l *link) blame(err error) error {
	if errors.Is(err, syscall.EHOSTDOWN) {
		l.client.Close(fmt.Errorf("PE %d on %s: %w", l.member.PE, l.member.Host, err))
	}
	if err != nil && !l.alive() {
		return context.Cause(l.client.Life())
	}
	return err
}

// describe says which transport reaches m, and why not a better one. l may be nil.
func (j *Job) describe(m keyxchg.Member, l *link) (name, reason string) {
	var routes []*route
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		routes = l.routes
	} else {
		routes = j.routesTo(m)
	}
	var reasons []string
	for _, r := range routes {
		if r.problem != "" {
			reasons = append(reasons, r.transport.Name()+": "+r.problem)
		}
		if r.conn != nil || r.problem == "" {
			name, reason = r.transport.Name(), r.transport.Describe()
			if r.conn == nil {
				reason += ", to be connected at first use"
			}
			reasons = slices.Insert(reasons, 0, reason)
			break
		}
	}
	for _, missing := range []string{sharedMemory, "verbs"} {
		if why := j.config.Unavailable[missing]; why != "" && name != sharedMemory {
			reasons = append(reasons, missing+": "+why)
		}
	}
	return name, strings.Join(reasons, "; ")
}

// call runs a method on any PE, this one included.
func call[In, Out any](ctx context.Context, j *Job, pe int, method rpc.Method[In, Out], in In) (out Out, err error) {
	if pe == j.PE() {
		return method.Invoke(ctx, j.own, in)
	}
	l, err := j.link(ctx, pe)
	if err != nil {
		return out, err
	}
	return method.Call(ctx, l.client, in)
}
