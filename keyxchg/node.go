// Package keyxchg lets the PEs of a job find each other and prove that they hold
// its key. The streams that it opens then carry each segment's memory keys.
//
// PE 0 is the rendezvous. It admits each PE and alone decides who is up. The
// roster flows down a tree of PEs, whose heartbeats also find the dead, so no PE
// keeps more than a few connections for it. Losing PE 0 freezes the roster and
// nothing else; the others rejoin when it returns.
package keyxchg

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"shmemfs/internal/accept"
)

// Config describes one PE.
type Config struct {
	Terms
	PE         int
	Key        Key
	Rendezvous Rendezvous
	Listen     string // an address of this host, or "" for the one that reaches PE 0
	Timeout    time.Duration

	Host       string
	Node       string
	Transports []string

	// Serve gets each stream that a member opens with Dial. It must close the
	// stream and return when the context ends.
	Serve func(context.Context, Caller, *Stream)
	Log   *slog.Logger
}

// Node is one PE's place in a job.
type Node struct {
	*Roster
	config   Config
	identity *Identity
	life     context.Context
	end      context.CancelFunc
	running  sync.WaitGroup
	reminded atomic.Bool
	nudge    chan struct{} // wakes stayJoined

	mu        sync.Mutex
	self      Member
	rootHost  string        // the address at which this PE reaches PE 0
	admitter  int64         // the incarnation of the PE 0 that last admitted this PE
	parents   int           // PEs that feed this one the roster
	patience  time.Duration // with PE 0, at the next attempt to rejoin
	orphanAt  time.Time     // from when having no parent is a reason to rejoin
	renewals  map[int]Member
	admitting []sync.Mutex // PE 0 only: one claim of a number at a time
}

// New prepares a node, which does nothing until Join.
func New(config Config) (*Node, error) {
	identity, err := config.Key.Identity()
	if err != nil {
		return nil, err
	}
	n := &Node{
		Roster:   newRoster(config.NPEs, config.Timeout),
		config:   config,
		identity: identity,
		nudge:    make(chan struct{}, 1),
		self:     Member{PE: config.PE, Host: config.Host, Node: config.Node, Transports: config.Transports},
		patience: config.Timeout,
		renewals: map[int]Member{},
	}
	n.life, n.end = context.WithCancel(context.Background())
	return n, nil
}

// Join makes this PE a member. PE 0 only has to listen; the others try to reach it
// until ctx ends or it refuses them.
func (n *Node) Join(ctx context.Context) error {
	join := n.joinRoot
	if n.config.PE == 0 {
		join = n.becomeRoot
	}
	listeners, err := join(ctx)
	if err != nil {
		for _, listener := range listeners {
			_ = listener.Close()
		}
		return err
	}
	for _, listener := range listeners {
		n.running.Go(func() { accept.Each(n.life, listener, n.answer) })
	}
	n.running.Go(n.feedChildren)
	if n.config.PE != 0 {
		n.running.Go(n.stayJoined)
	}
	return nil
}

// Self is this PE as it was admitted.
func (n *Node) Self() Member {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.self
}

// Close leaves the job and waits for every call of Config.Serve. It must not overlap Join.
func (n *Node) Close() {
	n.end()
	n.running.Wait()
}

// listen opens this PE's port. A host of "" is every address.
func (n *Node) listen(host, port string) (net.Listener, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, fmt.Errorf("PE %d cannot listen: %w", n.config.PE, err)
	}
	address := listener.Addr().(*net.TCPAddr)
	advertised := address.IP.String()
	if address.IP.IsUnspecified() {
		advertised = ""
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.self.Addr = net.JoinHostPort(advertised, fmt.Sprint(address.Port))
	return listener, nil
}
