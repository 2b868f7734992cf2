package peer

import (
	"context"
	"slices"
	"syscall"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
)

// Member returns what the roster says of a PE now.
func (n *Network) Member(pe int) keyxchg.Member { return n.node.Member(pe) }

// Changed is closed at the roster's next change. Take it before looking at the members.
func (n *Network) Changed() <-chan struct{} { return n.node.Changed() }

// Await returns the PEs once each is up. It fails with EHOSTDOWN if one is down, or
// is still absent after the timeout.
func (n *Network) Await(ctx context.Context, pes ...int) ([]keyxchg.Member, error) {
	return n.node.Await(ctx, pes...)
}

// Renew gives m a new epoch, which makes every team that it is in count its collectives afresh.
func (n *Network) Renew(m keyxchg.Member) { n.renew(m) }

// OnRenew says what carries Renew out. It must come before Join.
func (n *Network) OnRenew(renew func(keyxchg.Member)) { n.renew = renew }

// Stalled reports whether this PE cannot reach a majority. The roster then tells of few deaths, and Renew must wait.
func (n *Network) Stalled() bool { return n.node.Stalled() }

// CheckPE fails with ENOENT unless the job has such a PE.
func (n *Network) CheckPE(pe int) error {
	if pe < 0 || pe >= n.NPEs() {
		return errno.New(syscall.ENOENT, "there is no PE %d: they are numbered 0 to %d", pe, n.NPEs()-1)
	}
	return nil
}

// IsNear reports whether a PE is up and shares memory with this one.
func (n *Network) IsNear(pe int) bool {
	if pe == n.PE() {
		return true
	}
	m := n.Member(pe)
	return m.State == keyxchg.Up && m.Node == n.node.Self().Node
}

// Near lists the PEs that share memory with this one, itself included, in order.
func (n *Network) Near() []int {
	return slices.DeleteFunc(n.Everyone(), func(pe int) bool { return !n.IsNear(pe) })
}

// Everyone lists all PEs.
func (n *Network) Everyone() []int {
	pes := make([]int, n.NPEs())
	for pe := range pes {
		pes[pe] = pe
	}
	return pes
}

// Leaders lists the lowest PE of each host, once every PE is up.
func (n *Network) Leaders(ctx context.Context) ([]int, error) {
	members, err := n.Await(ctx, n.Everyone()...)
	var leaders []int
	for _, host := range ByHost(members) {
		leaders = append(leaders, host[0])
	}
	return leaders, err
}

// ByHost groups the members' numbers by host, keeping their order.
func ByHost(members []keyxchg.Member) (hosts [][]int) {
	places := map[string]int{}
	for _, m := range members {
		if _, seen := places[m.Node]; !seen {
			places[m.Node] = len(hosts)
			hosts = append(hosts, nil)
		}
		hosts[places[m.Node]] = append(hosts[places[m.Node]], m.PE)
	}
	return hosts
}
