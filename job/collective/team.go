package collective

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
)

// Limits of one PE.
const (
	mostQueued = 1024 // collectives that are queued in one team
	// MostTeams is how many different sets of members a PE can be in during its life. It must
	// remember how far each has counted, which takes about 50 bytes.
	MostTeams = 1 << 20
	// mostActive teams are kept ready for use. Beyond that, the idle ones become dormant.
	mostActive = 256
)

// teamID is a hash of the members' numbers.
type teamID uint64

// team is a set of PEs that run collectives, one at a time.
type team struct {
	id      teamID
	members []int
	rank    int    // of this PE among the members
	parity  parity // only the operation that is running uses it

	// Guarded by Teams.mu.
	queue      []*operation // only the first may run
	generation *generation  // nil until all members have been up
	skipped    failures     // cancelled before they could be given numbers
	helpers    int          // goroutines that work for the team in the background
	numbering  bool         // one of those is waiting to give the skipped their numbers
	outdated   bool         // the commands have restarted, so the next operation must forget the parity
}

// generation is a stretch of a team's life in which no member was lost. Its id is a hash of
// the members' epochs. When one of those changes, every member counts from 1 under a new id.
type generation struct {
	id      uint32
	members []keyxchg.Member
	life    context.Context
	end     context.CancelCauseFunc
	probing atomic.Bool

	// Guarded by Teams.mu.
	next    uint64          // the number of this PE's next collective
	checked <-chan struct{} // the version of the roster that it was last compared with
	over    bool            // the roster has moved on
	cancellations
}

// count is how far a dormant team had got.
type count struct {
	generation uint32
	parity     parity
	next       uint64
}

// teamLocked finds or makes the team of those members.
func (ts *Teams) teamLocked(members []int) (*team, error) {
	if len(members) == ts.net.NPEs() {
		members = nil
	}
	hash := fnv.New64a()
	var text [8]byte
	for _, pe := range members {
		_, _ = hash.Write(binary.LittleEndian.AppendUint32(text[:0], uint32(pe)))
	}
	id := teamID(hash.Sum64())
	if t := ts.active[id]; t != nil {
		return t, nil
	}
	if members == nil {
		members = ts.net.Everyone()
	}
	t := &team{id: id, members: members, rank: slices.Index(members, ts.net.PE()), parity: ts.dormant[id].parity}
	if t.rank < 0 {
		return nil, errno.New(syscall.EINVAL, "pes: this is PE %d, which is not a member", ts.net.PE())
	}
	if _, known := ts.dormant[id]; !known && len(ts.dormant) >= MostTeams {
		return nil, errno.New(syscall.ENOSPC, "pes: this PE has been in %d different sets of members, which is the limit: use one of those again", MostTeams)
	}
	if len(ts.active) >= mostActive {
		ts.retireIdleLocked()
	}
	ts.active[id] = t
	return t, nil
}

// retireIdleLocked makes every team dormant of which only its count is needed.
func (ts *Teams) retireIdleLocked() {
	for id, t := range ts.active {
		g := t.generation
		if len(t.queue) > 0 || t.helpers > 0 || g != nil && !g.over && (g.life.Err() != nil || g.next <= g.failed.Last) {
			continue
		}
		delete(ts.active, id)
		if g != nil {
			if !t.outdated {
				ts.dormant[id] = count{g.id, t.parity, g.next}
			}
			ts.notes.drop(t, func(n note) bool { return n.precedes(g.address(g.next, 0)) })
			g.end(nil)
		}
	}
}

// helpLocked runs work for a team in the background.
func (ts *Teams) helpLocked(t *team, work func()) {
	t.helpers++
	ts.net.Go(func() {
		work()
		ts.mu.Lock()
		defer ts.mu.Unlock()
		t.helpers--
	})
}

func (ts *Teams) enqueue(c Call) (*operation, error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t, err := ts.teamLocked(c.Members)
	if err != nil {
		return nil, err
	}
	if len(t.queue) >= mostQueued {
		return nil, errno.New(syscall.EBUSY, "%d collectives already wait for these PEs", mostQueued)
	}
	op := &operation{Teams: ts, call: c, team: t}
	op.awaited.Store(-1)
	if len(t.queue) > 0 {
		op.ready = make(chan struct{})
	}
	t.queue = append(t.queue, op)
	return op, nil
}

// leave ends an operation that was started.
func (op *operation) leave() {
	op.fail(nil)
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.generation.life.Err() != nil {
		op.skipped = failures{} // all count afresh
	}
	op.dequeueLocked()
}

// leaveUnstarted ends an operation that never got its number. If it was cancelled, it
// still counts as a collective, since the other members cannot know that it did not start.
func (op *operation) leaveUnstarted(err error) error {
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.terminated.Err() != nil && errors.Is(err, context.Cause(op.terminated)) {
		why := op.reasonToCancel()
		op.skipped = failuresOf(1, why).followedBy(op.skipped)
		err = why.cancellation()
	} else {
		op.skipped, op.team.skipped = failures{}, failures{} // all count afresh
	}
	op.dequeueLocked()
	return err
}

// dequeueLocked hands the operation's skipped collectives to whatever comes before them.
func (op *operation) dequeueLocked() {
	t := op.team
	i := slices.Index(t.queue, op)
	t.queue = slices.Delete(t.queue, i, i+1)
	if i > 0 {
		t.queue[i-1].skipped = t.queue[i-1].skipped.followedBy(op.skipped)
		return
	}
	t.skipped = t.skipped.followedBy(op.skipped)
	op.numberSkippedLaterLocked(t)
	if len(t.queue) > 0 {
		close(t.queue[0].ready)
	}
}

// withGeneration waits until the team has a generation that works, and runs use on it under Teams.mu.
func (ts *Teams) withGeneration(ctx context.Context, t *team, use func(*generation)) error {
	var regrouping context.Context
	for {
		changed := ts.net.Changed()
		ts.mu.Lock()
		g := ts.currentLocked(t)
		if g != nil {
			use(g)
		}
		old := t.generation
		ts.mu.Unlock()
		if g != nil {
			return nil
		}
		if _, err := ts.net.Await(ctx, t.members...); err != nil {
			return err
		} else if old == nil {
			continue
		}
		// All are up, yet the last generation failed. The next begins when a member has been given a new epoch.
		if regrouping == nil {
			var cancel context.CancelFunc
			regrouping, cancel = context.WithTimeoutCause(ctx, ts.net.Timeout(),
				errno.New(syscall.EHOSTDOWN, "%v, and the job has no majority to regroup the members", context.Cause(old.life)))
			defer cancel()
		}
		if err := block.Until(regrouping, changed); err != nil {
			return err
		}
	}
}

// currentLocked gives the team's generation, and begins a new one if the roster allows. It gives nil if there is none.
func (ts *Teams) currentLocked(t *team) *generation {
	g := t.generation
	ts.reviewLocked(g)
	if g == nil || g.over || g.life.Err() != nil {
		g = ts.beginLocked(t)
		if g == nil {
			return nil
		}
	}
	if t.skipped.Last > 0 {
		skipped := t.skipped.after(g.next - 1)
		t.skipped, g.next = failures{}, skipped.Last+1
		ts.learnLocked(t, g, skipped)
	}
	return g
}

func (ts *Teams) beginLocked(t *team) *generation {
	g := &generation{next: 1, checked: ts.net.Changed(), members: make([]keyxchg.Member, len(t.members))}
	hash := fnv.New32a()
	_ = binary.Write(hash, binary.LittleEndian, ts.restarts)
	for i, pe := range t.members {
		g.members[i] = ts.net.Member(pe)
		if g.members[i].State != keyxchg.Up {
			return nil
		}
		_ = binary.Write(hash, binary.LittleEndian, g.members[i].Epoch)
	}
	g.id = hash.Sum32()
	if old := t.generation; old != nil && old.id == g.id {
		return nil
	} else if old != nil {
		ts.notes.drop(t, func(n note) bool { return n.generation == old.id })
	} else if before, known := ts.dormant[t.id]; known && before.generation == g.id {
		g.next = before.next
	}
	g.life, g.end = context.WithCancelCause(ts.net.Life())
	t.generation = g
	return g
}

// partingTime lets a collective finish after a member that has finished it leaves. The
// members of a large team finish further apart.
func (g *generation) partingTime() time.Duration {
	return min(500*time.Millisecond+time.Duration(len(g.members))*10*time.Millisecond, 5*time.Second)
}

// reviewLocked ends a generation, which may be nil, if the roster says that a member has gone.
func (ts *Teams) reviewLocked(g *generation) {
	changed := ts.net.Changed()
	if g == nil || g.over || changed == g.checked {
		return
	}
	g.checked = changed
	for _, m := range g.members {
		now := ts.net.Member(m.PE)
		if now.State == keyxchg.Up && now.Epoch == m.Epoch {
			continue
		}
		cause := m.DownError()
		if now.State == keyxchg.Up {
			cause = errno.New(syscall.EHOSTDOWN, "PE %d on %s was lost for a time", m.PE, m.Host)
		}
		g.over = true
		time.AfterFunc(g.partingTime(), func() { g.end(cause) })
		return
	}
}

// regroup ends a generation although the roster calls all its members up, and has them count afresh.
func (ts *Teams) regroup(g *generation, m keyxchg.Member, cause error) {
	g.end(errno.New(syscall.EHOSTDOWN, "%v", cause))
	ts.net.Renew(m)
}

func (ts *Teams) followRoster() {
	for {
		changed, stalled := ts.net.Changed(), ts.net.Stalled()
		ts.mu.Lock()
		for _, t := range ts.active {
			ts.reviewLocked(t.generation)
			if stalled {
				ts.probeLocked(t)
			}
		}
		ts.mu.Unlock()
		var again <-chan time.Time
		if stalled {
			again = time.After(time.Second)
		}
		select {
		case <-changed:
		case <-again:
		case <-ts.net.Life().Done():
			return
		}
	}
}

// probeLocked looks for dead members of a team that is waiting. The roster cannot tell of them while there is no majority.
func (ts *Teams) probeLocked(t *team) {
	g := t.generation
	if g == nil || g.over || len(t.queue) == 0 || !g.probing.CompareAndSwap(false, true) {
		return
	}
	ts.helpLocked(t, func() {
		defer g.probing.Store(false)
		for _, m := range g.members {
			if m.PE == ts.net.PE() {
				continue
			}
			if _, err := ts.net.Link(g.life, m.PE); err != nil && block.For(g.life, g.partingTime()) == nil {
				ts.regroup(g, m, err)
			}
		}
	})
}
