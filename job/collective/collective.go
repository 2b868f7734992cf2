// Package collective runs the lines that every member of a team writes: barrier,
// reduce, broadcast, collect and alltoall.
//
// A team is a set of PEs. Its members number their collectives from 1, and collectives of one
// number meet. A collective is a few agreements (agree.go) with work between them:
//
//	agree that all wrote the same line, then work, then agree that the work succeeded everywhere
//
// In the work, a PE only reads the others' memory and only writes its own. That is why a
// collective can promise to leave a PE's memory alone once it has returned there: a member that
// was paused, and wakes up much later, cannot change it.
//
// A collective succeeds on a member when that has heard every member vote for it in the last
// agreement. So a member that has not voted can always make it fail everywhere (cancel.go).
// A cancelled collective keeps its number, and so members that reach it later fail too, and stay in step.
//
// Numbers belong to a generation of the team (team.go), which ends when a member is lost.
package collective

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/peer"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// Call is one member's request for a collective.
type Call struct {
	Line    string // the same on every member that agrees
	Members []int  // in order, this PE among them; nil for every PE
	// Timed says that the context has a time limit. A barrier then takes a second agreement,
	// so that it can fail on time even while another member's daemon is silent.
	Timed bool
	// Fence, if not nil, is waited for first. Its failure fails the collective on every member.
	Fence *rma.Fence
}

// Teams runs one PE's collectives. It is safe for concurrent use.
type Teams struct {
	net     *peer.Network
	engine  *rma.Engine
	inbox   *state.Segment
	notes   notes
	spoiled spoiled

	mu      sync.Mutex
	active  map[teamID]*team
	dormant map[teamID]count // all that is kept of a team that is not in use

	ended     map[int]bool // the PEs whose commands have ended
	restarts  uint32       // of the commands; it is part of each generation's id
	signalled time.Time
}

// New makes a PE's teams, and has the network answer their calls.
func New(net *peer.Network, catalogue *state.Catalogue, engine *rma.Engine, inbox *heap.Inbox) *Teams {
	ts := &Teams{net: net, engine: engine, inbox: catalogue.Inbox, active: map[teamID]*team{}, dormant: map[teamID]count{}, ended: map[int]bool{}}
	ts.notes = notes{inbox: inbox, early: map[source][]note{}}
	peer.Handle(net, tellNews, ts.hearNews)
	peer.Handle(net, hasStarted, ts.answerHasStarted)
	net.Go(ts.followRoster)
	return ts
}

// plan is what one member does in a collective.
type plan struct {
	input, output span // of this PE's memory
	// Each step is followed by an agreement.
	steps []func(*operation) error
	// finish, if not nil, runs after the collective has succeeded. Until then it can leave the memory as it was.
	finish func(*operation) error
}

// operation is one member's part in one collective.
type operation struct {
	*Teams
	call  Call
	team  *team
	ready chan struct{} // closed when the operations queued before it are over; nil if there were none

	terminated, abandoned context.Context // the stages of its writer's context

	// These are set when it starts.
	generation *generation
	number     uint64
	ctx        context.Context // ends as soon as the collective is known to fail
	fail       context.CancelCauseFunc

	agreements uint8        // that it has begun
	overwrote  atomic.Bool  // it has written to its output, and so to any input that lies there
	cancelled  atomic.Bool  // here or on another member, so nobody needs its notes
	awaited    atomic.Int64 // the PE whose note is due, or -1

	// Guarded by Teams.mu.
	voted   bool     // it may have succeeded on another member
	skipped failures // collectives that were cancelled while they were queued behind this one
}

// Barrier blocks until every member has called it.
func (ts *Teams) Barrier(ctx context.Context, c Call) error { return ts.run(ctx, c, plan{}) }

// run takes part in one collective. Only interrupt.Terminated cancels it, and it never fails with EINTR.
func (ts *Teams) run(ctx context.Context, c Call, p plan) error {
	op, err := ts.enqueue(c)
	if err != nil {
		return err
	}
	op.terminated, op.abandoned = interrupt.Terminated(ctx), interrupt.Abandoned(ctx)
	if err := op.start(); err != nil {
		return op.leaveUnstarted(err)
	}
	defer op.leave()
	if op.terminated.Err() != nil {
		op.cancel() // which does not block, as the operation has not voted
	} else {
		defer context.AfterFunc(op.terminated, op.cancel)()
	}
	err = op.perform(p)
	if err == nil {
		return nil
	}
	if buffer := p.input.overlap(p.output); op.overwrote.Load() && buffer.length > 0 {
		ts.spoiled.mark(buffer)
	}
	return op.explain(err)
}

// start waits for the operations queued before it and for every member to be up, and then gives it its number.
func (op *operation) start() error {
	if op.ready != nil {
		if err := block.Until(op.terminated, op.ready); err != nil {
			return err
		}
	}
	var refused error
	err := op.withGeneration(op.terminated, op.team, func(g *generation) {
		if op.ended[op.net.PE()] {
			refused = commandEnded(op.net.PE())
			return
		}
		if op.team.outdated {
			op.team.parity, op.team.outdated = 0, false
		}
		op.generation, op.number = g, g.next
		op.ctx, op.fail = context.WithCancelCause(g.life)
		g.next++
		if op.number <= g.failed.Last {
			op.fail(g.failed.causeOf(op.number).cancellation())
		}
		op.askEndedLocked(op.endedMembersLocked())
	})
	return cmp.Or(err, refused)
}

var (
	errDisagree  = errors.New("the members disagree")
	errOutOfStep = errno.New(syscall.EINVAL, "the members are at different steps, since an earlier collective succeeded on only some of them: "+
		"have all go to one step, and write `barrier STEP`")
)

func (op *operation) perform(p plan) error {
	var failure error
	if op.call.Fence != nil {
		failure = op.call.Fence.Wait(op.ctx)
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(op.call.Line))
	mine, isBarrier := opinion{digest: hash.Sum64(), timed: op.call.Timed, parity: op.team.parity}, len(p.steps) == 0
	all, err := op.agree(mine, cmp.Or(failure, op.spoiled.check(p.input)), isBarrier && !mine.timed)
	switch {
	case err != nil:
		return err
	case all.parity == mixed && !isBarrier:
		return errOutOfStep
	case all.parity != mixed:
		op.team.parity = cmp.Or(all.parity, even)
	}
	if isBarrier && all.timed {
		_, err = op.agree(mine, nil, true)
	}
	for i := 0; err == nil && i < len(p.steps); i++ {
		_, err = op.agree(mine, p.steps[i](op), i == len(p.steps)-1)
	}
	if err == nil && p.finish != nil {
		err = p.finish(op)
	}
	if err == nil {
		op.team.parity = cmp.Or(all.parity, even).next()
	}
	return err
}

// explain words a failure for the user.
func (op *operation) explain(err error) error {
	code := errno.Of(err)
	switch pe := op.awaited.Load(); {
	case errors.Is(err, errDisagree):
		return errno.New(syscall.EINVAL, "the members disagree: not all of them wrote %q", op.call.Line)
	case code == syscall.EINTR:
		return errno.New(syscall.ECANCELED, "it was cancelled on PE %d", op.net.PE())
	case pe >= 0 && (code == syscall.ETIMEDOUT || code == syscall.ECANCELED):
		return fmt.Errorf("%w, while PE %d was waiting for PE %d", err, op.net.PE(), pe)
	}
	return err
}
