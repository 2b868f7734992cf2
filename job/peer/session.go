package peer

import (
	"context"
	"sync"

	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// session is this PE's end of a link that a peer has made to it.
type session struct {
	caller  keyxchg.Caller
	life    context.Context
	end     context.CancelFunc
	streams sync.WaitGroup
	over    chan struct{} // closed when nothing of this session can run any more
}

type sessions struct {
	mu     sync.Mutex
	latest map[int]*session
}

// OnSessionEnd has ended called each time that a peer's link to this PE is over. By then
// nothing that came over the link can land, and the peer's next link is not yet served.
// It must come before Join.
func (n *Network) OnSessionEnd(ended func(pe int)) { n.sessionEnded = append(n.sessionEnded, ended) }

// serve runs one stream from a peer: its calls, or the data of one transport.
func (n *Network) serve(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	if caller.Topic.Transport == "" {
		n.serveCalls(ctx, caller, stream)
		return
	}
	t := n.transport(caller.Topic.Transport)
	n.sessions.mu.Lock()
	s := n.sessions.latest[caller.PE]
	current := t != nil && s != nil && s.life.Err() == nil && s.caller.Incarnation == caller.Incarnation && s.caller.Topic.Session == caller.Topic.Session
	if current {
		s.streams.Add(1)
	}
	n.sessions.mu.Unlock()
	if !current {
		_ = stream.Close()
		return
	}
	defer s.streams.Done()
	t.Serve(s.life, stream)
}

func (n *Network) serveCalls(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	defer func() { _ = stream.Close() }()
	s := &session{caller: caller, over: make(chan struct{})}
	s.life, s.end = context.WithCancel(ctx)
	defer s.end()

	n.sessions.mu.Lock()
	old := n.sessions.latest[caller.PE]
	if old != nil && old.caller.Incarnation == caller.Incarnation && old.caller.Topic.Session > caller.Topic.Session {
		n.sessions.mu.Unlock()
		return
	}
	if n.sessions.latest == nil {
		n.sessions.latest = map[int]*session{}
	}
	n.sessions.latest[caller.PE] = s
	n.sessions.mu.Unlock()
	if old != nil {
		old.end()
		<-old.over
	}

	rpc.Serve(context.WithValue(s.life, callerKey{}, caller.PE), stream, caller.Timeout, n.handlers)

	n.sessions.mu.Lock()
	s.end()
	n.sessions.mu.Unlock()
	s.streams.Wait()
	for _, ended := range n.sessionEnded {
		ended(caller.PE)
	}
	close(s.over)
}
