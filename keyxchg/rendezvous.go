package keyxchg

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg/rpc"
)

// Rendezvous is where PE 0 listens. With no Host, the job stays on this host.
type Rendezvous struct {
	Host string
	Port int
	// A launcher's job cannot pick its port, so PE 0 takes the first that is free of
	// Port and the Spare ones after it. It listens on every address of its host.
	Spare int
}

const loopback = "127.0.0.1"

// address gives a job on one host an abstract unix socket, which leaves no file behind.
func (r Rendezvous) address(job string) (network, address string) {
	if r.Host == "" {
		return "unix", fmt.Sprintf("@shmemfs/job/%d/%.16x", os.Geteuid(), sha256.Sum256([]byte(job)))
	}
	return "tcp", net.JoinHostPort(r.Host, strconv.Itoa(r.Port))
}

func (r Rendezvous) String() string {
	if r.Host == "" {
		return "this host"
	}
	_, address := r.address("")
	return address
}

// varies reports whether other hosts may reach PE 0 at another address, as when a
// host's own name resolves to 127.0.1.1 on that host alone.
func (r Rendezvous) varies() bool {
	_, err := netip.ParseAddr(r.Host)
	return r.Host != "" && (r.Spare > 0 || err != nil && !strings.EqualFold(r.Host, "localhost"))
}

func (n *Node) becomeRoot(ctx context.Context) ([]net.Listener, error) {
	listeners, err := n.listenAsRoot(ctx)
	if err != nil {
		// Whoever has the address can say best what is wrong.
		_, refused := n.claim(ctx, n.lastChance(), nil)
		if _, ok := errors.AsType[*Refusal](refused); ok {
			err = refused
		}
		return listeners, err
	}
	now := n.Tick()
	n.mu.Lock()
	n.rootHost, n.admitting = loopback, make([]sync.Mutex, n.config.NPEs)
	n.self.State, n.self.Incarnation, n.self.Epoch, n.self.Stamp = Up, now, now, now
	n.mu.Unlock()
	n.merge(n.Self())
	return listeners, nil
}

func (n *Node) listenAsRoot(ctx context.Context) ([]net.Listener, error) {
	at := n.config.Rendezvous
	if at.Host == "" {
		meeting, err := net.Listen(at.address(n.config.Job))
		if err != nil {
			return nil, fmt.Errorf("job %q cannot start on this host: %w: choose another name", n.config.Job, err)
		}
		port, err := n.listen(loopback, "0")
		if err != nil {
			return []net.Listener{meeting}, err
		}
		return []net.Listener{meeting, port}, nil
	}
	host := n.config.Listen
	if host == "" {
		if !at.varies() {
			host = at.Host
		}
		if at.Spare == 0 {
			if err := isHere(ctx, at.Host); err != nil {
				return nil, err
			}
		}
	}
	port, err := n.listen(host, strconv.Itoa(at.Port))
	for spare := 1; spare <= at.Spare && errors.Is(err, syscall.EADDRINUSE); spare++ {
		port, err = n.listen(host, strconv.Itoa(at.Port+spare))
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w: choose another port, as in HOST:PORT/JOB", err)
	}
	if err != nil {
		return nil, err
	}
	return []net.Listener{port}, nil
}

func isHere(ctx context.Context, host string) error {
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return fmt.Errorf("PE 0 cannot find its own host: %w", err)
	}
	for _, address := range addresses {
		if probe, err := net.ListenPacket("udp", net.JoinHostPort(address, "0")); err == nil {
			return probe.Close()
		}
	}
	return fmt.Errorf("PE 0 must run on %s, which is not this host: mount pe=0 there, or set listen= to the address that %[1]s leads to", host)
}

// claim asks PE 0 for a number, or to keep it.
type claim struct {
	Member   Member
	Renewals []Member
}

type admission struct {
	Refusal    string
	Self, Root Member
	Reminded   bool // by a survivor, of the roster from before PE 0 restarted
}

// admit runs on PE 0.
func (n *Node) admit(c claim) admission {
	m := c.Member
	if m.PE < 0 || m.PE >= n.config.NPEs {
		return admission{Refusal: fmt.Sprintf("pe=%d is out of range for npes=%d", m.PE, n.config.NPEs)}
	}
	for _, other := range c.Renewals {
		n.Renew(other)
	}
	n.admitting[m.PE].Lock()
	defer n.admitting[m.PE].Unlock()
	old := n.Member(m.PE)
	switch {
	case m.PE == 0 || m.Incarnation == 0 && old.State == Up && !isGone(n.probe(old, n.lastChance())):
		return admission{Refusal: fmt.Sprintf("pe=%d is taken by a live mount on %s: choose another number below npes=%d, or unmount that one", m.PE, old.Host, n.config.NPEs)}
	case m.Incarnation != 0 && m.Incarnation < old.Incarnation:
		return admission{Refusal: errReplaced(m.PE).Error()}
	case m.Incarnation == old.Incarnation && old.State == Up:
		return admission{Self: old, Root: n.Member(0), Reminded: n.reminded.Load()}
	}
	m.State, m.Stamp = Up, n.Tick()
	if m.Incarnation == 0 {
		m.Incarnation = m.Stamp
	}
	if old.State != Absent || m.Epoch == 0 { // a survivor of PE 0's restart has missed nothing
		m.Epoch = m.Stamp
	}
	n.merge(m)
	return admission{Self: m, Root: n.Member(0), Reminded: n.reminded.Load()}
}

// reminder is part of a survivor's roster.
type reminder struct {
	Members []Member
	Last    bool
}

// remember runs on a PE 0 that has restarted. The tree then finds out who of these has died meanwhile.
func (n *Node) remember(r reminder) rpc.None {
	n.merge(slices.DeleteFunc(r.Members, func(m Member) bool { return m.PE <= 0 || m.PE >= n.config.NPEs || n.Member(m.PE).State != Absent })...)
	if r.Last {
		n.reminded.Store(true)
	}
	return rpc.None{}
}

// Renew gives m a new epoch, unless it has had one since. That tells every PE to
// forget the collectives that it had in progress with m.
func (n *Node) Renew(m Member) {
	if m.PE < 0 || m.PE >= n.config.NPEs {
		return
	}
	if n.config.PE != 0 {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.renewals[m.PE] = m
		n.wake()
		return
	}
	if n.Member(m.PE).State == Up {
		n.amend(m, func(m *Member) { m.Epoch = m.Stamp })
	}
}

// amend has PE 0 change a member's record, unless its epoch has moved on.
func (n *Node) amend(m Member, change func(*Member)) {
	n.admitting[m.PE].Lock()
	defer n.admitting[m.PE].Unlock()
	if now := n.Member(m.PE); now.State != Absent {
		if now.State == Down || now.Epoch != m.Epoch {
			return
		}
		m = now
	}
	m.Stamp = n.Tick()
	change(&m)
	n.merge(m)
}

// suspicion is a parent's report that it lost a child.
type suspicion struct {
	Member Member
	Silent bool // for all of the timeout but its last chance
}

// lastChance is how long a PE gets to answer when it has been silent already.
func lastChance(timeout time.Duration) time.Duration { return min(time.Second, timeout/4) }

func (n *Node) lastChance() time.Duration { return lastChance(n.config.Timeout) }

// investigate runs on PE 0, which looks for itself: the reporter may be the one cut off.
func (n *Node) investigate(s suspicion) rpc.None {
	patience := n.config.Timeout
	if s.Silent {
		patience = n.lastChance()
	}
	if s.Member.PE <= 0 || s.Member.PE >= n.config.NPEs {
		return rpc.None{}
	}
	if err := n.probe(s.Member, patience); err != nil && n.life.Err() == nil {
		n.config.Log.Info("a PE is down", "pe", s.Member.PE, "host", s.Member.Host, "error", err)
		n.amend(s.Member, func(m *Member) { m.State = Down })
	}
	return rpc.None{}
}

func (n *Node) probe(m Member, patience time.Duration) error {
	stream, err := n.dial(n.life, m, toProbe, Topic{}, patience)
	if err == nil {
		_ = stream.Close()
	}
	if errno.IsOutOfDescriptors(err) { // which is no sign that the PE is down
		return nil
	}
	return err
}

// isGone tells a PE that has exited from one that is only slow.
func isGone(err error) bool { return err != nil && !isSilence(err) }

func isSilence(err error) bool {
	return errors.Is(err, errno.ErrSilent) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}
