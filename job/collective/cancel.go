package collective

import (
	"context"
	"slices"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// A member that has not voted cancels a collective by deciding never to vote. It can return at
// once, and tells the others in the background.
//
// A member that has voted cannot know whether another has already heard all the votes. So it only
// asks the others to cancel, and goes on waiting. If one of them has not voted, that one cancels.
// If all have, the last agreement is about to finish.
//
// Both kinds of news spread from partner to partner, along the links that agreements use.

// failures is a run of collectives that have been cancelled. The zero value is none.
type failures struct {
	First, Last uint64
	Reasons     []reasonUpTo // rising; the last ends at Last
}

// reasonUpTo is the reason for each collective after the one before it in the list, up to Last.
type reasonUpTo struct {
	Last   uint64
	Reason reason
}

// mostReasons bounds the list. Collectives before those listed are given the first reason.
const mostReasons = 64

func failuresOf(number uint64, why reason) failures {
	return failures{number, number, []reasonUpTo{{number, why}}}
}

func (f failures) causeOf(number uint64) reason {
	for _, r := range f.Reasons {
		if number <= r.Last {
			return r.Reason
		}
	}
	return reasonOf(syscall.ECANCELED, 0)
}

// after renumbers a run that starts at 1, so that it comes after the collective of that number.
func (f failures) after(number uint64) failures {
	moved := failures{f.First + number, f.Last + number, slices.Clone(f.Reasons)}
	for i := range moved.Reasons {
		moved.Reasons[i].Last += number
	}
	return moved
}

// followedBy joins two runs that each start at 1.
func (f failures) followedBy(next failures) failures {
	if next.Last == 0 {
		return f
	}
	return f.merge(next.after(f.Last))
}

// merge joins two runs if they touch, and otherwise keeps the later. A collective between two
// runs was not cancelled, so every member had reached it, and none needs to hear of the earlier run.
func (f failures) merge(other failures) failures {
	if other.Last < f.Last {
		f, other = other, f
	}
	if f.Last == 0 || other.First > f.Last+1 {
		return other
	}
	merged := failures{min(f.First, other.First), other.Last, slices.Clone(f.Reasons)}
	for _, r := range other.Reasons {
		if n := len(merged.Reasons); r.Last > f.Last && n > 0 && merged.Reasons[n-1].Reason == r.Reason {
			merged.Reasons[n-1].Last = r.Last
		} else if r.Last > f.Last {
			merged.Reasons = append(merged.Reasons, r)
		}
	}
	merged.Reasons = merged.Reasons[max(len(merged.Reasons)-mostReasons, 0):]
	return merged
}

// cancellation is the error of a collective that was cancelled for this reason.
func (r reason) cancellation() error {
	if r.code() == syscall.ETIMEDOUT {
		return errno.New(syscall.ETIMEDOUT, "its timeout passed on PE %d", r.pe())
	}
	return errno.New(syscall.ECANCELED, "a signal cancelled it on PE %d", r.pe())
}

func (op *operation) reasonToCancel() reason {
	if errno.Of(context.Cause(op.terminated)) == syscall.ETIMEDOUT {
		return reasonOf(syscall.ETIMEDOUT, op.net.PE())
	}
	return reasonOf(syscall.ECANCELED, op.net.PE())
}

// cancellations is what a PE knows of a generation's cancelled collectives, and whom it has told.
type cancellations struct {
	failed  failures
	asked   reasonUpTo   // the latest collective that a member which had voted asked to cancel
	version int          // rises with each change to those
	telling map[int]bool // the partners to which a goroutine is sending them
}

// signalPatience is how long a member that has voted waits for the outcome after a signal.
// After a timeout it waits as long as the members are up.
const signalPatience = 2 * time.Second

// cancel runs when the writer's context has been terminated.
func (op *operation) cancel() {
	g, why := op.generation, op.reasonToCancel()
	op.mu.Lock()
	if why.code() == syscall.ECANCELED {
		op.signalled = time.Now()
	}
	undecided := op.askLocked(op.team, g, reasonUpTo{op.number, why})
	op.mu.Unlock()
	if !undecided {
		return
	}
	var patience <-chan time.Time
	if why.code() == syscall.ECANCELED {
		patience = time.After(signalPatience + g.partingTime())
	}
	select {
	case <-op.ctx.Done():
		return
	case <-patience:
	case <-op.abandoned.Done():
	}
	if op.ctx.Err() == nil {
		op.regroup(g, g.members[op.team.rank], errno.New(syscall.EHOSTDOWN,
			"%v, and PE %d did not say whether it had succeeded", why.cancellation(), op.awaited.Load()))
	}
}

// runningLocked gives this PE's operation that has a number in the generation, or nil.
func (t *team) runningLocked(g *generation) *operation {
	if len(t.queue) > 0 && t.queue[0].generation == g {
		return t.queue[0]
	}
	return nil
}

// askLocked cancels a collective if this PE has not voted in it, and otherwise passes the
// request on. It reports whether this PE is still waiting for the outcome.
func (ts *Teams) askLocked(t *team, g *generation, ask reasonUpTo) (undecided bool) {
	op := t.runningLocked(g)
	running := op != nil && op.number == ask.Last
	switch {
	case ask.Last >= g.next || running && !op.voted:
		ts.learnLocked(t, g, failuresOf(ask.Last, ask.Reason))
		return false
	case running && ask.Last > g.asked.Last:
		g.asked = ask
		ts.announceLocked(t, g)
	}
	return running
}

// learnLocked takes note of cancelled collectives, and ends this PE's part in one of them.
func (ts *Teams) learnLocked(t *team, g *generation, failed failures) {
	if op := t.runningLocked(g); op != nil && op.number <= failed.Last && (op.number >= failed.First || !op.voted) {
		op.cancelled.Store(true)
		op.fail(failed.causeOf(op.number).cancellation())
	}
	if merged := g.failed.merge(failed); merged.First != g.failed.First || merged.Last != g.failed.Last {
		g.failed = merged
		ts.announceLocked(t, g)
	}
}

// numberSkippedLaterLocked makes sure that the other members hear of the team's skipped
// collectives, even if this PE writes no other. That has to wait until all members are up.
func (ts *Teams) numberSkippedLaterLocked(t *team) {
	if t.skipped.Last == 0 || ts.currentLocked(t) != nil || t.numbering {
		return
	}
	t.numbering = true
	ts.helpLocked(t, func() {
		for more := true; more; {
			changed := ts.net.Changed()
			ts.mu.Lock()
			if slices.ContainsFunc(t.members, func(pe int) bool { return ts.net.Member(pe).State == keyxchg.Down }) {
				t.skipped = failures{} // all count afresh
			}
			more = t.skipped.Last > 0 && ts.currentLocked(t) == nil && ts.net.Life().Err() == nil
			t.numbering = more
			ts.mu.Unlock()
			if more {
				_ = block.Until(ts.net.Life(), changed)
			}
		}
	})
}

// news is all that a PE knows of a generation's cancellations.
type news struct {
	Members    []int // nil for every PE
	Generation uint32
	Failed     failures
	Asked      reasonUpTo
}

const tellNews rpc.Method[news, rpc.None] = "cancel"

// announceLocked sends the news to each partner. Each has a goroutine of its own, so that a silent one delays no other.
func (ts *Teams) announceLocked(t *team, g *generation) {
	g.version++
	if g.telling == nil {
		g.telling = map[int]bool{}
	}
	for to := range g.partners(t.rank) {
		if !g.telling[to.PE] {
			g.telling[to.PE] = true
			ts.helpLocked(t, func() { ts.tell(t, g, to) })
		}
	}
}

func (ts *Teams) tell(t *team, g *generation, to keyxchg.Member) {
	n := news{Generation: g.id}
	if len(t.members) < ts.net.NPEs() {
		n.Members = t.members
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for told := 0; told != g.version; {
		told, n.Failed, n.Asked = g.version, g.failed, g.asked
		ts.mu.Unlock()
		ts.keepTrying(g, to, func() error {
			_, err := peer.Call(g.life, ts.net, to.PE, tellNews, n)
			return err
		})
		ts.mu.Lock()
	}
	delete(g.telling, to.PE)
}

func (ts *Teams) hearNews(_ context.Context, n news) (none rpc.None, _ error) {
	for _, pe := range n.Members {
		if err := ts.net.CheckPE(pe); err != nil {
			return none, err
		}
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t, err := ts.teamLocked(n.Members)
	if err != nil {
		return none, err
	}
	g := ts.currentLocked(t)
	if g == nil || g.id != n.Generation { // one of the two has yet to hear of a change to the roster
		return none, errno.New(syscall.ESTALE, "PE %d does not count collectives with the same members", ts.net.PE())
	}
	ts.learnLocked(t, g, n.Failed)
	if n.Asked.Last > 0 {
		ts.askLocked(t, g, n.Asked)
	}
	return none, nil
}
