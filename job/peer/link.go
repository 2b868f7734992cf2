package peer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// peer is this PE's state for another one.
type peer struct {
	dialing block.Mutex
	link    atomic.Pointer[Link]
	outage  atomic.Pointer[outage]
}

// outage is a time in which a PE does not answer, though the roster calls it up.
// Calls fail at once meanwhile, instead of each waiting for the timeout.
type outage struct {
	epoch int64
	err   error
}

// Link is everything that this PE has open to one peer: a stream for calls, and a
// connection for each transport in use. They all end together, and the peer lets nothing of
// one link run once it has accepted the next. So an operation that failed with its link
// cannot land after a later one.
type Link struct {
	network *Network
	member  keyxchg.Member
	session int64 // tells the peer which of this PE's links is the newest
	client  *rpc.Client
	opening block.Mutex // held while a route connects
	routes  []*route
	// outageKnown is closed after the link has ended, once it is known whether an outage has begun.
	outageKnown chan struct{}

	mu sync.Mutex // guards each route's conn and problem
}

// Member is the peer, as it was when the link was made.
func (l *Link) Member() keyxchg.Member { return l.member }

// Err is nil while the link works, and then says why it ended.
func (l *Link) Err() error {
	if life := l.client.Life(); life.Err() != nil {
		return context.Cause(life)
	}
	return nil
}

func (l *Link) alive() bool { return l != nil && l.client.Life().Err() == nil }

func (l *Link) closeIfGone(now keyxchg.Member) {
	if now.State == keyxchg.Down && now.Epoch >= l.member.Epoch || now.Token != l.member.Token {
		l.client.Close(l.member.DownError())
	}
}

// Check takes the result of a transport's call. If the transport has lost its connection,
// Check ends the whole link, and gives an error that names the PE.
func (l *Link) Check(err error) error {
	if errors.Is(err, syscall.EHOSTDOWN) {
		l.client.Close(fmt.Errorf("PE %d on %s: %w", l.member.PE, l.member.Host, err))
	}
	if err != nil && !l.alive() {
		return l.Err()
	}
	return err
}

// LiveLink returns the link to a PE, or nil if there is none that works.
func (n *Network) LiveLink(pe int) *Link {
	if l := n.peers[pe].link.Load(); l.alive() {
		return l
	}
	return nil
}

// Link returns the link to a PE, and makes one if there is none.
func (n *Network) Link(ctx context.Context, pe int) (*Link, error) {
	if l := n.LiveLink(pe); l != nil {
		return l, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(n.life, func() { cancel(errLeft) })()
	members, err := n.Await(ctx, n.PE(), pe)
	if err != nil {
		return nil, err
	}
	p, m := &n.peers[pe], members[1]
	if err := p.outageIn(m.Epoch); err != nil {
		return nil, err
	}
	if err := p.dialing.Lock(ctx); err != nil {
		return nil, err
	}
	defer p.dialing.Unlock()
	if err := p.outageIn(m.Epoch); err != nil {
		return nil, err
	}
	l, err := n.dialLocked(ctx, m)
	if err != nil && ctx.Err() == nil && !errno.IsOutOfDescriptors(err) {
		n.declareOutage(m, err)
	}
	return l, err
}

func (p *peer) outageIn(epoch int64) error {
	if l := p.link.Load(); l != nil && !l.alive() {
		<-l.outageKnown
	}
	if o := p.outage.Load(); o != nil && o.epoch == epoch {
		return o.err
	}
	return nil
}

// dialLocked needs the peer's dialing lock.
func (n *Network) dialLocked(ctx context.Context, m keyxchg.Member) (*Link, error) {
	if l := n.LiveLink(m.PE); l != nil {
		return l, nil
	}
	l := &Link{network: n, member: m, session: n.lastSession.Add(1), opening: block.NewMutex(), outageKnown: make(chan struct{}), routes: n.routesTo(m)}
	stream, err := n.dialWhileUp(ctx, m, keyxchg.Topic{Session: l.session})
	if err != nil {
		return nil, err
	}
	l.client = rpc.NewClient(stream, fmt.Sprintf("PE %d on %s", m.PE, m.Host), n.Timeout())
	n.peers[m.PE].link.Store(l)
	l.closeIfGone(n.Member(m.PE))
	n.Go(l.cleanUpAtEnd)
	return l, nil
}

// dialWhileUp gives up as soon as the roster says that the PE has gone.
func (n *Network) dialWhileUp(ctx context.Context, m keyxchg.Member, topic keyxchg.Topic) (*keyxchg.Stream, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for changed := n.Changed(); ctx.Err() == nil; changed = n.Changed() {
			if now := n.Member(m.PE); now.State != keyxchg.Up || now.Incarnation != m.Incarnation {
				cancel(m.DownError())
			}
			_ = block.Until(ctx, changed)
		}
	}()
	return n.node.Dial(ctx, m, topic)
}

// cleanUpAtEnd waits for the stream of calls to end, and then closes the transports' connections.
func (l *Link) cleanUpAtEnd() {
	if block.Until(l.network.life, l.client.Life().Done()) != nil {
		l.client.Close(errLeft)
	}
	if cause := l.Err(); errors.Is(cause, errno.ErrSilent) {
		l.network.declareOutage(l.member, cause)
	}
	close(l.outageKnown)
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.routes {
		if r.conn != nil {
			r.conn.Close()
		}
	}
}

// declareOutage keeps dialling in the background, until the PE answers or the roster has news of it.
func (n *Network) declareOutage(m keyxchg.Member, cause error) {
	p := &n.peers[m.PE]
	o := &outage{n.Member(m.PE).Epoch, cause}
	p.outage.Store(o)
	n.Go(func() {
		defer p.outage.CompareAndSwap(o, nil)
		for p.outage.Load() == o && block.For(n.life, 100*time.Millisecond) == nil {
			if now := n.Member(m.PE); now.State != keyxchg.Up || now.Epoch != o.epoch {
				return
			}
			if p.dialing.Lock(n.life) != nil {
				return
			}
			_, err := n.dialLocked(n.life, m)
			p.dialing.Unlock()
			if err == nil || errno.IsOutOfDescriptors(err) { // which callers should hear of instead
				return
			}
		}
	})
}
