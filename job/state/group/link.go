package group

import (
	"bufio"
	"context"
	"time"

	"shmemfs/internal/block"
	"shmemfs/job/state/replica"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

const (
	// mostQueued bounds the messages that wait for one member. Any more are dropped, which the replica bears.
	mostQueued = 512
	// idleTime is how long a link to a member that this PE does not watch is kept with nothing said over it.
	idleTime = 5 * time.Second
)

// link is a connection to one member's replica, which carries messages both ways. It is
// apart from the links of job/peer, since those depend on the roster that this one keeps.
type link struct {
	id    int64
	life  context.Context
	end   context.CancelFunc
	ready chan struct{} // has a value when there is something in queue

	// Guarded by Group.mu.
	queue          []replica.Message
	madeAt, usedAt time.Duration
}

func (g *Group) newLinkLocked(id int64) *link {
	l := &link{id: id, ready: make(chan struct{}, 1), madeAt: g.clock(), usedAt: g.clock()}
	l.life, l.end = context.WithCancel(g.net.Life())
	if g.links[id] == nil {
		g.links[id] = l
	}
	return l
}

func (g *Group) dropLinkLocked(l *link) {
	l.end()
	if g.links[l.id] == l {
		delete(g.links, l.id)
	}
}

func (g *Group) closeIdleLinksLocked() {
	now := g.clock()
	for _, l := range g.links {
		if now > l.usedAt+idleTime && !g.replica.Watches(l.id) {
			g.dropLinkLocked(l)
		}
	}
}

func (g *Group) sendLocked(e replica.Envelope) {
	l, now := g.links[e.To], g.clock()
	if l != nil && e.Redial && now > l.madeAt+replica.ElectionTime {
		g.dropLinkLocked(l)
		l = nil
	}
	if l == nil {
		state := g.replica.State()
		m, known := state.Find(e.To)
		if !known {
			return
		}
		l = g.newLinkLocked(e.To)
		r, topic := g.replica, keyxchg.Topic{Session: int64(state.Founding)}
		g.net.Go(func() { g.dialLink(r, l, m.Member, topic) })
	}
	l.usedAt = now
	if len(l.queue) < mostQueued {
		l.queue = append(l.queue, e.Message)
	}
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

// reach opens a stream to a member. It tries again after an error that shows neither
// silence nor an exit, as when the daemon is just ending.
func (g *Group) reach(ctx context.Context, m keyxchg.Member, why keyxchg.Purpose, topic keyxchg.Topic, patience time.Duration) (*keyxchg.Stream, error) {
	for delay := 2 * time.Millisecond; ; delay *= 4 {
		stream, err := g.node.Call(ctx, m, why, topic, patience)
		if err == nil || keyxchg.HasExited(err) || keyxchg.IsSilence(err) || delay > 200*time.Millisecond || block.For(ctx, delay) != nil {
			return stream, err
		}
	}
}

func (g *Group) dialLink(r *replica.Node, l *link, m keyxchg.Member, topic keyxchg.Topic) {
	stream, err := g.reach(l.life, m, toReplicate, topic, max(g.net.Timeout(), replica.ElectionTime))
	if err == nil {
		g.runLink(r, l, stream)
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.dropLinkLocked(l)
	if g.replica == r && keyxchg.HasExited(err) {
		g.inputLocked(func(r *replica.Node) { r.Exited(l.id) })
	}
}

// acceptLink waits until this PE is in the caller's job. One that is leaving a second job may be called before it knows that it was admitted.
func (g *Group) acceptLink(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	defer func() { _ = stream.Close() }()
	ctx, cancel := context.WithTimeout(ctx, g.net.Timeout())
	defer cancel()
	for {
		g.mu.Lock()
		r, progress := g.replica, g.progress
		if r != nil && r.State().Founding == uint64(caller.Topic.Session) && caller.Incarnation != r.ID() {
			// A member that dials again has given up its old link.
			if old := g.links[caller.Incarnation]; old != nil && g.clock() > old.madeAt+time.Second {
				g.dropLinkLocked(old)
			}
			l := g.newLinkLocked(caller.Incarnation)
			g.mu.Unlock()
			g.runLink(r, l, stream)
			return
		}
		g.mu.Unlock()
		if block.Until(ctx, progress) != nil {
			return
		}
	}
}

// runLink carries messages until the stream fails or the link is dropped.
func (g *Group) runLink(r *replica.Node, l *link, stream *keyxchg.Stream) {
	socket := new(pollingSocket)
	_ = stream.Rebase(socket.wrap) // If that fails the socket is closed, and the first read says so.
	context.AfterFunc(l.life, func() { _ = stream.Close() })
	written := make(chan struct{})
	go func() {
		defer close(written)
		g.writeQueued(l, stream)
	}()
	for {
		m, err := rpc.ReceiveUpTo[replica.Message](stream, rpc.LargestState)
		g.mu.Lock()
		if err != nil || g.replica != r {
			break
		}
		m.From, l.usedAt = l.id, g.clock()
		if g.links[l.id] == nil && l.life.Err() == nil { // Both dialled at once, and the other link has ended.
			g.links[l.id] = l
		}
		g.inputLocked(func(r *replica.Node) { r.Step(m) })
		g.mu.Unlock()
		socket.budget = 0
		if m.IsPartOfAChange() {
			socket.budget = g.net.Spin()
		}
	}
	broken := l.life.Err() == nil && g.replica == r
	g.dropLinkLocked(l)
	if broken {
		g.inputLocked(func(r *replica.Node) { r.Disconnected(l.id) })
	}
	g.mu.Unlock()
	<-written
}

func (g *Group) writeQueued(l *link, stream *keyxchg.Stream) {
	buffered := bufio.NewWriter(stream)
	for block.Until(l.life, l.ready) == nil {
		g.mu.Lock()
		queue := l.queue
		l.queue = nil
		g.mu.Unlock()
		for _, m := range queue {
			_ = rpc.Send(buffered, m) // Flush reports any failure.
		}
		if buffered.Flush() != nil {
			_ = stream.Close() // The reader then ends the link.
			return
		}
	}
}
