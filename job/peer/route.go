package peer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/transport"
)

// route is one transport's way to a peer.
type route struct {
	transport transport.Transport
	conn      transport.Conn
	problem   string // why it cannot be used, or not for every segment
}

// routesTo lists this PE's transports, each with what is known against using it for m.
func (n *Network) routesTo(m keyxchg.Member) []*route {
	routes := make([]*route, len(n.config.Transports))
	for i, t := range n.config.Transports {
		routes[i] = &route{transport: t}
		switch {
		case !slices.Contains(m.Transports, t.Name()):
			routes[i].problem = fmt.Sprintf("PE %d does not offer it", m.PE)
		case t.Name() == sharedMemory && m.Node != n.node.Self().Node:
			routes[i].problem = "another host, network namespace or user"
		}
	}
	return routes
}

// connect opens a route at first use. It gives nil for a route that does not work.
func (l *Link) connect(ctx context.Context, r *route) (transport.Conn, error) {
	if err := l.opening.Lock(ctx); err != nil {
		return nil, err
	}
	defer l.opening.Unlock()
	if r.conn != nil || r.problem != "" {
		return r.conn, nil
	}
	inbox, err := l.fetchKey(ctx, r, Ref{ID: InboxID})
	if inbox == nil {
		return nil, err
	}
	connecting, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.client.Life(), cancel)()
	topic := keyxchg.Topic{Session: l.session, Transport: r.transport.Name()}
	conn, err := r.transport.Connect(connecting, transport.Peer{Inbox: inbox, Dial: func(ctx context.Context) (transport.Stream, error) {
		return l.network.node.Dial(ctx, l.member, topic)
	}})
	if err != nil && connecting.Err() != nil {
		return nil, errors.Join(l.Err(), context.Cause(ctx))
	} else if errno.IsOutOfDescriptors(err) { // this will pass, so it must not rule the transport out
		return nil, fmt.Errorf("cannot connect to PE %d over %s: %w", l.member.PE, r.transport.Name(), err)
	} else if err != nil {
		l.noteProblem(r, err.Error())
		return nil, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.alive() {
		conn.Close()
		return nil, l.Err()
	}
	r.conn = conn
	return conn, nil
}

func (l *Link) noteProblem(r *route, problem string) {
	l.network.Log().Warn("a transport does not work", "pe", l.member.PE, "transport", r.transport.Name(), "why", problem)
	l.mu.Lock()
	defer l.mu.Unlock()
	r.problem = problem
}

// Reach is how this PE reaches another, in words for status.
type Reach struct {
	State             keyxchg.State
	Transport, Reason string
}

// Describe says which transport reaches m and why no better one does, or why none does.
func (n *Network) Describe(m keyxchg.Member) Reach {
	p := &n.peers[m.PE]
	switch outage := p.outageIn(m.Epoch); {
	case m.PE == n.PE():
		return Reach{m.State, sharedMemory, "this PE"}
	case m.State == keyxchg.Absent:
		return Reach{State: m.State, Reason: "it has not joined"}
	case m.State == keyxchg.Down:
		return Reach{State: m.State, Reason: "it has left, has died or is silent"}
	case outage != nil:
		return Reach{State: keyxchg.Down, Reason: outage.Error()}
	}
	if l := p.link.Load(); l != nil && l.member.Incarnation == m.Incarnation {
		return l.describe()
	}
	return n.describeRoutes(n.routesTo(m))
}

func (l *Link) describe() Reach {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.network.describeRoutes(l.routes)
}

func (n *Network) describeRoutes(routes []*route) Reach {
	reach := Reach{State: keyxchg.Up}
	var reasons []string
	for _, r := range routes {
		if r.problem != "" {
			reasons = append(reasons, r.transport.Name()+": "+r.problem)
		}
		if r.conn != nil || r.problem == "" {
			reach.Transport = r.transport.Name()
			reasons = slices.Insert(reasons, 0, r.transport.Describe())
			if r.conn == nil {
				reasons[0] += ", to be connected at first use"
			}
			break
		}
	}
	for _, missing := range []string{sharedMemory, "verbs"} {
		if why := n.config.Unavailable[missing]; why != "" && reach.Transport != sharedMemory {
			reasons = append(reasons, missing+": "+why)
		}
	}
	reach.Reason = strings.Join(reasons, "; ")
	return reach
}
