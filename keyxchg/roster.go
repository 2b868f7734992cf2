package keyxchg

import (
	"context"
	"sync"
	"syscall"
	"time"

	"shmemfs/internal/errno"
)

// State says whether a PE can be reached.
type State string

// A PE is absent until it first joins.
const (
	Absent State = "absent"
	Up     State = "up"
	Down   State = "down"
)

// Member is what the job knows of one PE. Its three numbers are readings of PE 0's
// clock in microseconds, so they grow even when PE 0 restarts.
type Member struct {
	PE         int
	State      State
	Host       string
	Node       string // equal for PEs that can share memory
	Addr       string // with no host part, on PE 0's host
	Transports []string
	Token uint64

	Incarnation int64 // when it started
	Epoch       int64 // when it last came up, or was renewed
	Stamp       int64 // when this record was made
}

// Roster is one PE's copy of the list of members.
type Roster struct {
	timeout time.Duration

	mu       sync.Mutex
	members  []Member
	versions []int // of the roster, when each member last changed
	version  int
	changed  chan struct{}
	clock    int64
}

func newRoster(npes int, timeout time.Duration) *Roster {
	r := &Roster{timeout: timeout, members: make([]Member, npes), versions: make([]int, npes), changed: make(chan struct{})}
	for pe := range r.members {
		r.members[pe] = Member{PE: pe, State: Absent}
	}
	return r
}

// Member returns what is known of a PE now.
func (r *Roster) Member(pe int) Member {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.members[pe]
}

// Changed is closed at the next change. Take it before looking at the members.
func (r *Roster) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

// Tick reads a clock that never repeats, and that is past every number in the roster.
func (r *Roster) Tick() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clock = max(r.clock+1, time.Now().UnixMicro())
	return r.clock
}

// Await returns the PEs once each is up. It fails with EHOSTDOWN if one is down,
// or still absent after the timeout.
func (r *Roster) Await(ctx context.Context, pes ...int) ([]Member, error) {
	members := make([]Member, len(pes))
	var expired <-chan time.Time
	for {
		changed, absent := r.Changed(), -1
		for i, pe := range pes {
			switch members[i] = r.Member(pe); {
			case members[i].State == Down:
				return nil, members[i].DownError()
			case members[i].State == Absent && absent < 0:
				absent = pe
			}
		}
		if absent < 0 {
			return members, nil
		}
		if expired == nil {
			expired = time.After(r.timeout)
		}
		select {
		case <-changed:
		case <-expired:
			return nil, errno.New(syscall.EHOSTDOWN, "PE %d has not joined within %v: mount it, or raise timeout=", absent, r.timeout)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// DownError is the error for needing m when it is down.
func (m Member) DownError() error {
	return errno.New(syscall.EHOSTDOWN, "PE %d on %s is down", m.PE, m.Host)
}

// merge takes each record that is no older than the one it replaces.
func (r *Roster) merge(records ...Member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.version
	for _, m := range records {
		if m.PE < 0 || m.PE >= len(r.members) {
			continue
		}
		if old := r.members[m.PE]; m.Stamp > old.Stamp || m.Stamp == old.Stamp && m.State != old.State {
			r.version++
			r.members[m.PE], r.versions[m.PE] = m, r.version
			r.clock = max(r.clock, m.Stamp)
		}
	}
	if r.version != before {
		close(r.changed)
		r.changed = make(chan struct{})
	}
}

// since returns the records that changed after a version, and the present version.
func (r *Roster) since(version int) (records []Member, now int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for pe, at := range r.versions {
		if at > version {
			records = append(records, r.members[pe])
		}
	}
	return records, r.version
}
