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

// Member is what the job knows of one PE.
type Member struct {
	PE         int
	State      State
	Host       string   `json:",omitempty"`
	Node       string   `json:",omitempty"` // equal for PEs that can share memory
	Addr       string   `json:",omitempty"` // with no host part, on the host of a launcher's rendezvous
	Transports []string `json:",omitempty"`
	// Token is a random number that a daemon picks when it starts. It tells the daemon from
	// any other that has had its address, even before either has an incarnation.
	Token uint64 `json:",omitempty"`

	// Incarnation is the index in the job's log at which the daemon joined. Epoch is the index
	// at which it last came up, or was renewed. Both only ever rise.
	Incarnation int64 `json:",omitempty"`
	Epoch       int64 `json:",omitempty"`
	// Restarted says that another daemon had this number before.
	Restarted bool `json:",omitempty"`
}

// Roster is the list of members, as one PE sees it. It decides nothing: the job's
// replicated state publishes the members here.
type Roster struct {
	timeout time.Duration

	mu      sync.Mutex
	members []Member
	stalled bool
	changed chan struct{}
}

func newRoster(npes int, timeout time.Duration) *Roster {
	r := &Roster{timeout: timeout, members: make([]Member, npes), changed: make(chan struct{})}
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

// Stalled reports whether this PE cannot reach a majority. Until it can, the roster shows
// only the deaths that this PE has found for itself.
func (r *Roster) Stalled() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stalled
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

// Publish replaces some members' records, and says whether this PE is stalled.
func (r *Roster) Publish(stalled bool, members ...Member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	differs := stalled != r.stalled
	r.stalled = stalled
	for _, m := range members {
		old := r.members[m.PE]
		differs = differs || m.State != old.State || m.Epoch != old.Epoch || m.Token != old.Token
		r.members[m.PE] = m
	}
	if differs {
		close(r.changed)
		r.changed = make(chan struct{})
	}
}
