// Package peer connects this PE to the others. It makes a link to each peer at first
// use, carries calls over it, and finds the transport that reaches the peer's memory.
// It knows nothing of what the calls mean: the packages above add their own with Handle.
package peer

import (
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
	"shmemfs/transport"
)

// Config says who this PE is, and how it finds and reaches the others.
type Config struct {
	keyxchg.Terms
	PE         int
	Key        keyxchg.Key
	Rendezvous keyxchg.Rendezvous
	Listen     string
	Replace    bool          // the user says that PEs which do not answer are dead
	Timeout    time.Duration // how long a silent or absent PE is waited for
	Spin       time.Duration // how long to poll before sleeping
	Log        *slog.Logger

	// Transports are the ways to reach peers, best first. The network takes them over.
	Transports []transport.Transport
	// Unavailable says why each transport that was wanted cannot be used here.
	Unavailable map[string]string
}

// Network is this PE's connections to the rest of the job. It is safe for concurrent use.
type Network struct {
	config  Config
	node    *keyxchg.Node
	life    context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
	peers   []peer

	// These are set before Join, and only read after it.
	handlers     rpc.Handlers
	sessionEnded []func(pe int)
	renew        func(keyxchg.Member)

	sessions    sessions
	lastSession atomic.Int64 // of the links that this PE has made
}

const sharedMemory = "shm"

var errLeft = errno.New(syscall.EHOSTDOWN, "this PE is leaving the job")

// New makes a network that reaches others once this PE has joined the job.
func New(config Config) (*Network, error) {
	n := &Network{config: config, peers: make([]peer, config.NPEs), handlers: rpc.Handlers{}}
	n.life, n.end = context.WithCancelCause(context.Background())
	for pe := range n.peers {
		n.peers[pe].dialing = block.NewMutex()
	}
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, t := range config.Transports {
		names = append(names, t.Name())
	}
	node := rand.Text() // without shm, a PE is a host of its own
	if slices.Contains(names, sharedMemory) {
		if node, err = keyxchg.NodeIdentity(); err != nil {
			return nil, err
		}
	}
	n.node, err = keyxchg.New(keyxchg.Config{
		Terms: config.Terms, PE: config.PE, Key: config.Key, Rendezvous: config.Rendezvous, Listen: config.Listen,
		Timeout: config.Timeout, Host: host, Node: node, Transports: names, Log: config.Log,
	})
	if err != nil {
		return nil, err
	}
	n.node.Handle(keyxchg.ToServe, n.serve)
	n.Go(n.followRoster)
	return n, nil
}

// Node is for the job's replicated state, which keeps the roster and so cannot use links.
func (n *Network) Node() *keyxchg.Node { return n.node }

// Replaces reports whether this PE, when it joins, may take PEs that do not answer for dead.
func (n *Network) Replaces() bool { return n.config.Replace }

// Job is the job's name.
func (n *Network) Job() string { return n.config.Job }

// PE is this PE's number.
func (n *Network) PE() int { return n.config.PE }

// NPEs is the number of PEs in the job.
func (n *Network) NPEs() int { return n.config.NPEs }

// Timeout is how long a silent or absent PE is waited for.
func (n *Network) Timeout() time.Duration { return n.config.Timeout }

// Spin is how long a wait polls before it sleeps.
func (n *Network) Spin() time.Duration { return n.config.Spin }

// Log is this PE's log.
func (n *Network) Log() *slog.Logger { return n.config.Log }

// Life ends when this PE leaves the job.
func (n *Network) Life() context.Context { return n.life }

// Go runs work in the background. It must end when Life does, since Wait waits for it.
func (n *Network) Go(work func()) { n.running.Go(work) }

// followRoster closes the link to each PE that has gone.
func (n *Network) followRoster() {
	for {
		changed := n.Changed()
		for pe := range n.peers {
			if l := n.peers[pe].link.Load(); l != nil {
				l.closeIfGone(n.Member(pe))
			}
		}
		if block.Until(n.life, changed) != nil {
			return
		}
	}
}

// Leave fails every operation in progress, and tells the other PEs.
func (n *Network) Leave() {
	n.end(errLeft)
	n.node.Close()
}

// Wait follows Leave, and returns when all background work has ended.
func (n *Network) Wait() { n.running.Wait() }

// Close frees the transports, once all memory has been revoked.
func (n *Network) Close() {
	for _, t := range n.config.Transports {
		t.Close()
	}
}
