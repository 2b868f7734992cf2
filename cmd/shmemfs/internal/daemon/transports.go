package daemon

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"shmemfs/config"
	"shmemfs/heap"
	"shmemfs/internal/locality"
	"shmemfs/rdma"
	"shmemfs/transport"
	"shmemfs/transport/shm"
	"shmemfs/transport/tcp"
)

// fabric is the RDMA ports to use, or why there are none.
type fabric struct {
	wishes   rdma.Wishes
	rails    []rdma.Choice
	problem  error
	expected bool // the problem is no surprise, as on a host with no RDMA
}

// Wishes are what the options, and the CPUs that this process may use, ask of a port.
func Wishes(o config.Options, localPE int) rdma.Wishes {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed) // if this fails, no NUMA node counts as nearer than another
	w := rdma.Wishes{
		Device: o.Device, GIDIndex: or(o.GIDIndex, rdma.Any), PKey: or(o.PKey, rdma.Any), SL: or(o.SL, rdma.Any), CM: o.Connect == "cm",
		Rank: localPE, Distance: locality.Read(nodesDir).Distances(allowed),
	}
	w.Address, _ = netip.ParseAddr(o.Listen)
	return w
}

func (p *PE) transportNames() []string {
	if p.spec.Transports == nil {
		return config.AllTransports
	}
	return p.spec.Transports
}

func (p *PE) chooseFabric() fabric {
	spec := p.spec
	if !slices.Contains(p.transportNames(), "verbs") {
		return fabric{}
	}
	if spec.Transports == nil && spec.Rendezvous.Host == "" { // shm reaches every PE, so the heap need not be pinned for RDMA
		return fabric{problem: errors.New("the job is on one host"), expected: true}
	}
	f := fabric{wishes: Wishes(spec.Options, spec.LocalPE)}
	ports, err := rdma.Discover()
	f.problem = err
	if err == nil {
		if !f.wishes.Address.IsValid() && len(ports) > 0 {
			f.wishes.Address = routeTo(spec.Rendezvous.Hosts()[0])
		}
		f.rails, f.problem = rdma.Choose(ports, f.wishes)
	}
	f.expected = len(ports) == 0 && spec.Transports == nil && spec.Device == "" && !rdma.KernelHasDevices()
	return f
}

// routeTo returns this host's address on the way to another, if it has one. It sends nothing there.
func routeTo(host string) netip.Addr {
	socket, err := net.Dial("udp", net.JoinHostPort(host, strconv.Itoa(config.DefaultPort)))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = socket.Close() }()
	return socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

func (p *PE) makeTransports(f fabric, memory *heap.Segment) (made []transport.Transport, unavailable map[string]string, err error) {
	spec := p.spec
	unavailable = map[string]string{}
	for _, name := range p.transportNames() {
		var t transport.Transport
		switch name {
		case "shm":
			t, err = shm.New(spec.Timeout)
		case "verbs":
			t, err = p.makeVerbs(f, memory)
		default:
			t, err = tcp.New(tcp.Options{Encrypt: spec.Encrypt, Spin: spec.Spin, Timeout: spec.Timeout}), nil
		}
		switch {
		case err == nil:
			made = append(made, t)
			continue
		case len(p.transportNames()) == 1:
			return nil, nil, fmt.Errorf("transport=%s: %w", name, err)
		case name != "verbs" || !f.expected:
			p.warn("%s is not used: %v", name, err)
		}
		unavailable[name] = err.Error()
		p.detail(name, "not used: %v", err)
	}
	if len(made) == 0 {
		return nil, nil, fmt.Errorf("no transport works: %w", err)
	}
	return made, unavailable, nil
}

// makeVerbs registers the heap now, so that a limit on locked memory shows at mount.
func (p *PE) makeVerbs(f fabric, memory *heap.Segment) (transport.Transport, error) {
	if f.problem != nil {
		return nil, f.problem
	}
	t, err := rdma.New(rdma.Options{Rails: f.rails, Wishes: f.wishes, HeapSize: memory.Size(), Spin: p.spec.Spin, Timeout: p.spec.Timeout, Log: p.Log})
	if err != nil {
		return nil, err
	}
	if _, err := t.Export(memory); err != nil {
		t.Close()
		return nil, err
	}
	p.detail("verbs", "%v", f.rails)
	return t, nil
}
