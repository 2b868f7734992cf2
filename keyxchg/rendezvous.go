package keyxchg

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Rendezvous is where new PEs meet the job. With no Host, the job stays on this host.
type Rendezvous struct {
	Host string // or several, joined by +
	Port int
	// A launcher's job cannot pick its port, so PE 0 takes the first that is free of
	// Port and the Spare ones after it. It listens on every address of its host.
	Spare int
}

const loopback = "127.0.0.1"

// Hosts lists the rendezvous's hosts. For a job on this host, it has one that is "".
func (r Rendezvous) Hosts() []string { return strings.Split(r.Host, "+") }

// IsFixed reports whether the rendezvous is at a known place, so that PEs can come back to it.
func (r Rendezvous) IsFixed() bool { return r.Spare == 0 }

// address gives a job on one host an abstract unix socket, which leaves no file behind.
func address(host string, port int, job string) (network, address string) {
	if host == "" {
		return "unix", fmt.Sprintf("@shmemfs/job/%d/%.16x", os.Geteuid(), sha256.Sum256([]byte(job)))
	}
	return "tcp", net.JoinHostPort(host, strconv.Itoa(port))
}

func (r Rendezvous) String() string {
	if r.Host == "" {
		return "this host"
	}
	return net.JoinHostPort(r.Host, strconv.Itoa(r.Port))
}

// varies reports whether other hosts may reach one of the rendezvous's at another address,
// as when a host's own name resolves to 127.0.1.1 on that host alone.
func (r Rendezvous) varies(host string) bool {
	_, err := netip.ParseAddr(host)
	return host != "" && (r.Spare > 0 || err != nil && !strings.EqualFold(host, "localhost"))
}

// publicName is what other PEs should dial to reach one of the rendezvous's hosts. Each rank
// of a launcher has found its own way to rank 0's, which "" stands for.
func (r Rendezvous) publicName(host string) string {
	if r.Spare > 0 {
		return ""
	}
	return host
}

// ListenAsFounder has PE 0 of a new job listen at the rendezvous.
func (n *Node) ListenAsFounder(ctx context.Context) error {
	at := n.config.Rendezvous
	if at.Host == "" {
		if err := n.listenOnThisHost(); err != nil {
			return err
		}
		port, err := n.listen(loopback, 0, n.serve)
		n.advertise(loopback, port)
		return err
	}
	host := at.Hosts()[0]
	if at.Spare == 0 && (n.config.Listen == "" || len(at.Hosts()) > 1) {
		own, err := at.ownHost(ctx)
		if err != nil {
			return err
		}
		host = own
	}
	bound := cmp.Or(n.config.Listen, at.bindAddress(host))
	port, err := n.listen(bound, at.Port, n.serve)
	for spare := 1; spare <= at.Spare && errors.Is(err, syscall.EADDRINUSE); spare++ {
		port, err = n.listen(bound, at.Port+spare, n.serve)
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w: choose another port, as in HOST:PORT/JOB", err)
	}
	if err == nil {
		n.advertise(at.publicName(host), port)
		n.noteRendezvous()
	}
	return err
}

func (r Rendezvous) bindAddress(host string) string {
	if r.varies(host) {
		return ""
	}
	return host
}

func (n *Node) listenOnThisHost() error {
	meeting, err := net.Listen(address("", 0, n.config.Job))
	if err != nil {
		return fmt.Errorf("job %q cannot start on this host: %w: choose another name", n.config.Job, err)
	}
	n.serve(meeting)
	n.noteRendezvous()
	return nil
}

func (n *Node) noteRendezvous() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.holdsRendezvous = true
}

// TakeRendezvous has a member listen at the rendezvous, if that is on its host and free.
// It reports whether it is worth trying again when another PE has gone.
func (n *Node) TakeRendezvous(ctx context.Context) (again bool) {
	at := n.config.Rendezvous
	n.mu.Lock()
	held := n.holdsRendezvous
	n.mu.Unlock()
	switch {
	case held || !at.IsFixed():
		return false
	case at.Host == "":
		return n.listenOnThisHost() != nil
	}
	host, err := at.ownHost(ctx)
	if err != nil {
		return false
	}
	if _, err := n.listen(at.bindAddress(host), at.Port, n.serve); err != nil {
		return true
	}
	n.noteRendezvous()
	return false
}

// ownHost finds which of the rendezvous's hosts this is.
func (r Rendezvous) ownHost(ctx context.Context) (string, error) {
	var problem error
	for _, host := range r.Hosts() {
		addresses, err := net.DefaultResolver.LookupHost(ctx, host)
		if err != nil {
			problem = fmt.Errorf("PE 0 cannot find its own host: %w", err)
		}
		for _, address := range addresses {
			if probe, err := net.ListenPacket("udp", net.JoinHostPort(address, "0")); err == nil {
				return host, probe.Close()
			}
		}
	}
	return "", cmp.Or(problem,
		fmt.Errorf("PE 0 must run on %s, which is not this host: mount pe=0 there, or set listen= to the address that %[1]s leads to", r.Host))
}

// Meet opens a stream to whichever PE answers first at one of the rendezvous's hosts. If
// this PE has no port yet, it opens one for Serve, on the address by which it reached that one.
func (n *Node) Meet(ctx context.Context, why Purpose, patience time.Duration) (*Stream, error) {
	type answer struct {
		host   string
		stream *Stream
		err    error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	hosts := n.config.Rendezvous.Hosts()
	answers := make(chan answer, len(hosts))
	for _, host := range hosts {
		go func() {
			stream, err := n.MeetAt(ctx, host, why, patience)
			answers <- answer{host, stream, err}
		}()
	}
	var best answer
	for range hosts {
		a := <-answers
		_, refused := errors.AsType[*Refusal](a.err)
		switch {
		case best.stream != nil && a.stream != nil:
			_ = a.stream.Close()
		case a.stream != nil:
			best = a
			cancel()
		case best.stream == nil && (best.err == nil || refused):
			best = a
		}
	}
	if best.err == nil && n.Self().Addr == "" {
		if err := n.listenBeside(best.stream, best.host); err != nil {
			_ = best.stream.Close()
			return nil, &Refusal{error: err}
		}
	}
	return best.stream, best.err
}

// MeetAt opens a stream to the PE that listens at one of the rendezvous's hosts.
func (n *Node) MeetAt(ctx context.Context, host string, why Purpose, patience time.Duration) (*Stream, error) {
	at := n.config.Rendezvous
	if at.Spare > 0 {
		patience = min(patience, max(patience/time.Duration(at.Spare), min(3*time.Second, patience*3/4))) // a stranger may never answer
	}
	var problem error
	for spare := range at.Spare + 1 {
		network, address := address(host, at.Port+spare, n.config.Job)
		stream, err := n.open(ctx, network, address, hello{Purpose: why}, patience)
		refusal, refused := errors.AsType[*Refusal](err)
		switch {
		case err == nil || at.Spare == 0 || refused && !refusal.stranger:
			return stream, err
		case refused:
			problem = refusal.error // which is not final here
		case problem == nil:
			problem = err
		}
	}
	return nil, problem
}

// listenBeside opens this PE's port, given a connection to one of the rendezvous's hosts.
func (n *Node) listenBeside(stream net.Conn, host string) error {
	at := n.config.Rendezvous
	local, overTCP := stream.LocalAddr().(*net.TCPAddr)
	var bound string
	switch {
	case !overTCP:
		bound = loopback
	case n.config.Listen != "":
		bound = n.config.Listen
	case at.varies(host) && (local.IP.IsLoopback() || local.IP.Equal(stream.RemoteAddr().(*net.TCPAddr).IP)):
		// This PE is on that host, so others come by whichever address leads them there.
	default:
		bound = local.AddrPort().Addr().Unmap().String()
	}
	port, err := n.listen(bound, 0, func(listener net.Listener) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.unserved = listener
	})
	if err != nil {
		return err
	}
	if ip, err := netip.ParseAddr(bound); bound == "" || err == nil && ip.IsUnspecified() {
		bound = at.publicName(host)
	}
	n.advertise(bound, port)
	return nil
}
