package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Any leaves a number in Wishes to be chosen.
const Any = -1

// Wishes are the user's options, and what is known of where this PE runs.
type Wishes struct {
	Device   string // NAME, NAME:PORT or an index, several joined by +; "" for the best
	GIDIndex int
	PKey     int
	SL       int
	CM       bool       // connect through the connection manager
	Address  netip.Addr // that this PE is reached at, if known
	Rank     int        // among this host's PEs
	// Distance is how far each NUMA node is from this PE's CPUs.
	Distance map[int]int
}

// Choice is a port, and how to use it.
type Choice struct {
	Port
	GID       GID
	PKeyIndex int
	SL        int
	CM        bool
	Address   netip.Addr // for the connection manager
}

func (c Choice) String() string {
	text := fmt.Sprintf("%s, %s at %.4g Gb/s", c.Name(), c.LinkLayer, c.Gbps())
	switch {
	case c.CM:
		return fmt.Sprintf("%s, connection manager at %s", text, c.Address)
	case c.LinkLayer == InfiniBand:
		return fmt.Sprintf("%s, LID %d, partition %#04x", text, c.LID, c.PKeys[c.PKeyIndex])
	}
	return fmt.Sprintf("%s, GID %s", text, c.GID)
}

// Choose picks the ports to use, one for each rail. It is a pure function.
func Choose(ports []Port, w Wishes) ([]Choice, error) {
	if len(ports) == 0 {
		return nil, errors.New("this host has no RDMA device")
	}
	var rails []Choice
	for name := range strings.SplitSeq(w.Device, "+") {
		candidates := slices.DeleteFunc(slices.Clone(ports), func(p Port) bool { return !p.matches(name) })
		if len(candidates) == 0 {
			return nil, fmt.Errorf("device=%s: there is no such port; there are %s", name, list(ports, Port.Name))
		}
		candidates = slices.DeleteFunc(candidates, func(p Port) bool {
			return slices.ContainsFunc(rails, func(rail Choice) bool { return rail.Name() == p.Name() })
		})
		if len(candidates) == 0 {
			return nil, fmt.Errorf("device=%s names one port twice", w.Device)
		}
		rail, err := best(candidates, w)
		if err != nil {
			return nil, err
		}
		rails = append(rails, rail)
	}
	return rails, nil
}

func (p Port) matches(name string) bool {
	device, number, hasNumber := strings.Cut(strings.TrimSpace(name), ":")
	return (device == "" || strings.EqualFold(device, p.Device) || device == strconv.Itoa(p.Index)) && (!hasNumber || number == strconv.Itoa(p.Number))
}

func list[T any](items []T, name func(T) string) string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

// best ranks by bandwidth and then by distance, and spreads a host's PEs over equals.
func best(ports []Port, w Wishes) (Choice, error) {
	var usable []Choice
	var problems []string
	for _, port := range ports {
		if choice, err := configure(port, w); err != nil {
			problems = append(problems, port.Name()+" "+err.Error())
		} else {
			usable = append(usable, choice)
		}
	}
	if len(usable) == 0 {
		return Choice{}, errors.New(strings.Join(problems, "; "))
	}
	elsewhere := func(c Choice) int {
		if c.CM && c.Address == w.Address {
			return 0
		}
		return 1
	}
	distance := func(c Choice) int {
		const remote = 15 // between the kernel's 10 for a local node and 20 or more for another
		return cmp.Or(w.Distance[c.NUMANode], remote)
	}
	order := func(a, b Choice) int {
		return cmp.Or(elsewhere(a)-elsewhere(b), cmp.Compare(b.Gbps(), a.Gbps()), distance(a)-distance(b))
	}
	first := slices.MinFunc(usable, order)
	equals := slices.DeleteFunc(usable, func(c Choice) bool { return order(c, first) != 0 || c.LinkLayer != first.LinkLayer })
	return equals[w.Rank%len(equals)], nil
}

// configure words its errors to follow the port's name.
func configure(port Port, w Wishes) (c Choice, err error) {
	c = Choice{Port: port, SL: max(w.SL, 0), CM: w.CM || port.LinkLayer == IWARP}
	switch {
	case port.State != Active:
		return c, fmt.Errorf("is %s, not active: check its cable and switch", port.State)
	case port.LinkLayer == InfiniBand && port.LID == 0:
		return c, errors.New("has no LID: start a subnet manager such as opensm")
	case port.LinkLayer != IWARP:
		c.GID, err = chooseGID(port.GIDs, w.GIDIndex)
		if err == nil {
			c.PKeyIndex, err = choosePKey(port.PKeys, w.PKey)
		}
	}
	if err != nil || !c.CM {
		return c, err
	}
	switch {
	case w.PKey != Any || w.SL != Any:
		return c, errors.New("would use the connection manager, which takes partition and service level from the route: drop pkey= and sl=")
	case w.GIDIndex == Any && slices.Contains(port.Addresses, w.Address):
		c.Address = w.Address
	case slices.Contains(port.Addresses, c.GID.Address.Unmap()):
		c.Address = c.GID.Address.Unmap()
	case len(port.Addresses) > 0:
		c.Address = port.Addresses[0]
	default:
		return c, errors.New("has no IP address, which the connection manager needs: give its interface one")
	}
	return c, nil
}

func chooseGID(gids []GID, index int) (GID, error) {
	if index != Any {
		if i := slices.IndexFunc(gids, func(g GID) bool { return g.Index == index }); i >= 0 {
			return gids[i], nil
		}
		return GID{}, fmt.Errorf("has no gid_index=%d; it has %s", index, list(gids, GID.String))
	}
	if len(gids) == 0 {
		return GID{}, errors.New("has no GID: give its interface an IP address")
	}
	return slices.MinFunc(gids, func(a, b GID) int { return a.rank() - b.rank() }), nil
}

// rank prefers what routers forward, and then what is likeliest to be configured on purpose.
func (g GID) rank() int {
	rank := 0
	if g.Type == GIDRoCEv1 {
		rank = 3
	}
	switch address := g.Address.Unmap(); {
	case g.Type == GIDInfiniBand:
		return 0
	case address.IsLinkLocalUnicast():
		return rank + 2
	case address.Is6():
		return rank + 1
	}
	return rank
}

const (
	fullMember       = 0x8000
	defaultPartition = 0x7fff
)

// choosePKey prefers full membership, since two limited members cannot talk.
func choosePKey(table []uint16, wanted int) (int, error) {
	found, score := -1, -1
	var entries []uint16
	for index, key := range table {
		partition := int(key &^ fullMember)
		if partition == 0 {
			continue
		}
		entries = append(entries, key)
		points := int(key & fullMember)
		if partition == defaultPartition {
			points++
		}
		if (wanted == Any || partition == wanted&^fullMember) && points > score {
			found, score = index, points
		}
	}
	have := list(entries, func(key uint16) string { return fmt.Sprintf("%#04x", key) })
	switch {
	case found >= 0:
		return found, nil
	case wanted == Any:
		return 0, errors.New("is in no partition: ask the fabric's administrator")
	}
	return 0, fmt.Errorf("is not in partition pkey=%#04x; it has %s", wanted, have)
}
