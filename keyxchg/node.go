// Package keyxchg lets the PEs of a job find each other and prove that they hold
// its key. The streams that it opens then carry each segment's memory keys.
//
// A new PE meets the job at its rendezvous, where any member may be listening. Who is a
// member is not decided here: job/state does that, and publishes the result in the Roster.
package keyxchg

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"time"

	"shmemfs/internal/accept"
)

// Config describes one PE.
type Config struct {
	Terms
	PE         int
	Key        Key
	Rendezvous Rendezvous
	Listen     string // an address of this host, or "" for the one that reaches the rendezvous
	Timeout    time.Duration

	Host       string
	Node       string
	Transports []string

	Log *slog.Logger
}

// Handler serves one stream. It must close the stream, and return when the context ends.
type Handler func(context.Context, Caller, *Stream)

// Node is one PE's end of its streams.
type Node struct {
	*Roster
	config   Config
	identity *Identity
	token    uint64
	handlers map[Purpose]Handler
	life     context.Context
	end      context.CancelFunc
	running  sync.WaitGroup

	mu              sync.Mutex
	addr            string // "" until this PE listens
	holdsRendezvous bool
	unserved        net.Listener // this PE's own port, until Serve
}

// New prepares a node, which does not listen yet.
func New(config Config) (*Node, error) {
	identity, err := config.Key.Identity()
	if err != nil {
		return nil, err
	}
	n := &Node{
		Roster: newRoster(config.NPEs, config.Timeout), config: config, identity: identity,
		token: rand.Uint64() | 1, handlers: map[Purpose]Handler{},
	}
	n.life, n.end = context.WithCancel(context.Background())
	return n, nil
}

// Handle says what serves the streams of one purpose. It must come before this PE listens.
func (n *Node) Handle(why Purpose, serve Handler) { n.handlers[why] = serve }

// Self is what this PE says of itself when it asks to join.
func (n *Node) Self() Member {
	n.mu.Lock()
	defer n.mu.Unlock()
	return Member{PE: n.config.PE, Host: n.config.Host, Node: n.config.Node, Addr: n.addr, Transports: n.config.Transports, Token: n.token}
}

// Rendezvous is where this PE was told to meet the job.
func (n *Node) Rendezvous() Rendezvous { return n.config.Rendezvous }

// Close stops listening, and waits for every handler.
func (n *Node) Close() {
	n.mu.Lock()
	n.end()
	if n.unserved != nil {
		_ = n.unserved.Close()
	}
	n.mu.Unlock()
	n.running.Wait()
}

// Serve starts to answer at the port that Meet opened. Until then, callers wait.
func (n *Node) Serve() {
	n.mu.Lock()
	listener := n.unserved
	n.unserved = nil
	n.mu.Unlock()
	if listener != nil {
		n.serve(listener)
	}
}

// serve answers a listener's callers until Close.
func (n *Node) serve(listener net.Listener) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.life.Err() != nil {
		_ = listener.Close()
		return
	}
	n.running.Go(func() { accept.Each(n.life, listener, n.answer) })
}

// listen opens a port, where a host of "" is every address, gives it to use, and returns its number.
func (n *Node) listen(host string, port int, use func(net.Listener)) (string, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	if err != nil {
		return "", fmt.Errorf("PE %d cannot listen: %w", n.config.PE, err)
	}
	use(listener)
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), nil
}

func (n *Node) advertise(host, port string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.addr = net.JoinHostPort(host, port)
}
