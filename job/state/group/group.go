// Package group runs this PE's replica of the job's state. It gives the pure
// replica.Node a clock and connections, admits new PEs, and turns the node's tickets
// into calls that block.
package group

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"shmemfs/job/peer"
	"shmemfs/job/state/machine"
	"shmemfs/job/state/replica"
	"shmemfs/keyxchg"
)

// The purposes of the streams that this package opens.
const (
	toReplicate keyxchg.Purpose = "replicate"
	toJoin      keyxchg.Purpose = "join"
	toProbe     keyxchg.Purpose = "probe"
	toAnnounce  keyxchg.Purpose = "announce"
)

// keptEntries is how far a PE may lag before it needs a snapshot.
const keptEntries = 256

// Config is what a Group needs besides the network.
type Config struct {
	Budget   int64
	BudgetOf string
	// Applied is called after the state has changed, and before anything that waited for
	// the change goes on. It must be quick, and must not call the Group or keep the state.
	Applied func(*machine.State, machine.Touched)
}

// Group is safe for concurrent use.
type Group struct {
	config Config
	net    *peer.Network
	node   *keyxchg.Node
	place  string
	began  time.Time

	// These let a lookup under a lease take no lock.
	leaseUntil atomic.Int64
	renewing   atomic.Bool
	// revoked counts the leases that were taken back early, and caughtUp is that count at the last CatchUp.
	revoked, caughtUp atomic.Uint64

	mu       sync.Mutex
	replica  *replica.Node // nil while this PE is in no job
	waiting  map[replica.Ticket]func(replica.Outcome)
	links    map[int64]*link // by incarnation
	timer    *time.Timer
	wakeAt   time.Duration
	started  bool
	stalled  bool
	progress chan struct{} // closed when replica or started changes
	// older is a member of the job that this PE should be in, once it has found that it was in a second one.
	older      *keyxchg.Member
	olderHeard time.Time
	refusal    error // why that job has not let it in

	warnedOfTwin bool
}

// New prepares a group, which does nothing until Join.
func New(net *peer.Network, config Config) (*Group, error) {
	place, err := keyxchg.NodeIdentity()
	if err != nil {
		return nil, err
	}
	g := &Group{
		config: config, net: net, node: net.Node(), place: place, began: time.Now(), timer: time.NewTimer(time.Hour),
		waiting: map[replica.Ticket]func(replica.Outcome){}, links: map[int64]*link{}, progress: make(chan struct{}),
	}
	g.node.Handle(toReplicate, g.acceptLink)
	g.node.Handle(toJoin, g.answerClaim)
	g.node.Handle(toAnnounce, g.answerAnnouncement)
	g.node.Handle(toProbe, func(_ context.Context, _ keyxchg.Caller, stream *keyxchg.Stream) { _ = stream.Close() })
	net.OnRenew(func(m keyxchg.Member) {
		g.input(func(r *replica.Node) { r.Renew(machine.Target{PE: m.PE, Epoch: m.Epoch}) })
	})
	return g, nil
}

// clock is monotonic, so setting the time of day does not move it. It starts above 0, as the replica needs.
func (g *Group) clock() time.Duration { return time.Since(g.began) + time.Second }

// enter makes this PE the member that a state shows.
func (g *Group) enter(state *machine.State) {
	g.mu.Lock()
	defer g.mu.Unlock()
	random := rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))
	g.replica = replica.New(replica.Config{PE: g.net.PE(), Timeout: g.net.Timeout(), Random: random, KeptEntries: keptEntries}, state, g.clock())
	g.older, g.refusal = nil, nil
	g.inputLocked(func(*replica.Node) {})
	g.announceProgressLocked()
}

func (g *Group) announceProgressLocked() {
	close(g.progress)
	g.progress = make(chan struct{})
}

// input lets do use the replica, and then acts on what that has made ready. It reports
// false, and does nothing, if this PE is in no job.
func (g *Group) input(do func(*replica.Node)) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.inputLocked(do)
}

func (g *Group) inputLocked(do func(*replica.Node)) bool {
	r := g.replica
	if r == nil || g.net.Life().Err() != nil {
		return false
	}
	now := g.clock()
	r.Tick(now)
	do(r)
	ready := r.Ready()

	// A lease must be gone before the message that gives it back, and may count only after the state that it covers.
	before := g.leaseUntil.Load()
	g.leaseUntil.Store(min(before, int64(ready.LeaseUntil)))
	if ready.LeaseUntil == 0 && before > int64(now) {
		g.revoked.Add(1)
	}
	for _, e := range ready.Messages {
		g.sendLocked(e)
	}
	g.publishLocked(ready.Touched)
	g.leaseUntil.Store(int64(ready.LeaseUntil))
	for _, o := range ready.Outcomes {
		if then := g.waiting[o.Ticket]; then != nil {
			delete(g.waiting, o.Ticket)
			then(o)
		}
	}
	if ready.Malformed > 0 {
		g.net.Log().Warn("dropped a malformed message about the job's state")
	}
	if g.wakeAt <= now || ready.Due < g.wakeAt {
		g.wakeAt = ready.Due
		g.timer.Reset(ready.Due - now)
	}
	return true
}

func (g *Group) publishLocked(touched machine.Touched) {
	r, state := g.replica, g.replica.State()
	if touched.Everything || len(touched.Segments) > 0 {
		g.config.Applied(state, touched)
	}
	if touched.Everything {
		touched.PEs = g.net.Everyone()
	}
	if stalled := r.Stalled(); len(touched.PEs) > 0 || stalled != g.stalled {
		members := make([]keyxchg.Member, len(touched.PEs))
		for i, pe := range touched.PEs {
			members[i] = r.Member(pe)
			if m := members[i]; m.State == keyxchg.Down && g.node.Member(pe).State == keyxchg.Up && r.Leader() == r.ID() {
				g.net.Log().Info("a PE is down", "pe", pe, "host", m.Host)
			}
		}
		g.stalled = stalled
		g.node.Publish(stalled, members...)
	}
	if state.Started != g.started {
		g.started = state.Started
		g.announceProgressLocked()
	}
}

func (g *Group) keepTime() {
	defer g.timer.Stop()
	for {
		select {
		case <-g.timer.C:
			g.input(func(*replica.Node) { g.closeIdleLinksLocked() })
		case <-g.net.Life().Done():
			return
		}
	}
}

// View shows look the state, unless this PE is in no job. look must be quick, and must not keep it.
func (g *Group) View(look func(*machine.State)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.replica != nil {
		look(g.replica.State())
	}
}

// Status says who keeps the job's names, as far as this PE knows.
type Status struct {
	Voters []int `json:"voters"`
	Leader int   `json:"leader"` // -1 if none is known
	// Problem says why names cannot change now, if they cannot.
	Problem     string `json:"problem,omitempty"`
	MayHaveLost string `json:"may_have_lost,omitempty"`
}

// Status needs no network.
func (g *Group) Status() Status {
	g.mu.Lock()
	defer g.mu.Unlock()
	status := Status{Voters: []int{}, Leader: -1}
	if err := g.problemLocked(); err != nil {
		status.Problem = err.Error()
	}
	if g.replica == nil {
		return status
	}
	state := g.replica.State()
	for _, m := range state.Members {
		if state.IsVoter(m.Incarnation) {
			status.Voters = append(status.Voters, m.PE)
		}
	}
	if leader, known := state.Find(g.replica.Leader()); known {
		status.Leader = leader.PE
	}
	status.MayHaveLost = state.MayHaveLost
	return status
}
