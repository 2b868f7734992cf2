package collective

import (
	"context"
	"slices"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/keyxchg/rpc"
)

// Under `run`, a PE stays up after its command has ended, but starts no more collectives. A
// collective that it has not started must fail. One that it has started must not: it is usual for
// a command to end while the other members are still finishing its last barrier. So a member asks.

// CommandEnded says that a PE's command has ended. That PE must be told before any other is.
func (ts *Teams) CommandEnded(pe int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.ended[pe] {
		return
	}
	ts.ended[pe] = true
	for _, t := range ts.active {
		if len(t.queue) > 0 && t.queue[0].generation != nil && pe != ts.net.PE() && slices.Contains(t.members, pe) {
			t.queue[0].askEndedLocked([]int{pe})
		}
	}
}

func commandEnded(pe int) error {
	return errno.New(syscall.EHOSTDOWN, "the command of PE %d has ended", pe)
}

// endedMembersLocked lists the members whose commands have ended.
func (op *operation) endedMembersLocked() []int {
	if len(op.ended) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(op.team.members), func(pe int) bool { return !op.ended[pe] })
}

// askEndedLocked fails the operation, in the background, if one of those PEs never started it.
func (op *operation) askEndedLocked(pes []int) {
	if len(pes) == 0 {
		return
	}
	question := numbered{op.team.id, op.generation.id, op.number}
	op.net.Go(func() {
		// The pause lets a last barrier finish, without every member making a link to the PE that finished first.
		for pause := 10 * time.Millisecond; len(pes) > 0 && block.For(op.ctx, pause) == nil; {
			started, err := peer.Call(op.ctx, op.net, pes[0], hasStarted, question)
			switch {
			case err != nil: // if the PE is lost, that ends the operation
				pause = min(2*pause+time.Millisecond, time.Second)
			case started:
				pes, pause = pes[1:], 0
			default:
				op.cancelled.Store(true)
				op.fail(commandEnded(pes[0]))
				return
			}
		}
	})
}

// numbered names one collective.
type numbered struct {
	Team       teamID
	Generation uint32
	Number     uint64
}

const hasStarted rpc.Method[numbered, bool] = "has-started"

func (ts *Teams) answerHasStarted(_ context.Context, c numbered) (bool, error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	reached := ts.dormant[c.Team]
	if t := ts.active[c.Team]; t != nil && t.generation != nil {
		reached = count{generation: t.generation.id, next: t.generation.next}
	}
	return reached.generation == c.Generation && c.Number < reached.next, nil
}

// Restart says that every PE's command starts again, so that all teams count from 1. Every PE must
// call it with the same number, one not used before, and before any PE starts another collective.
func (ts *Teams) Restart(number int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.restarts, ts.signalled = uint32(number), time.Time{}
	clear(ts.ended)
	clear(ts.dormant)
	for _, t := range ts.active {
		t.skipped, t.outdated = failures{}, true
		if g := t.generation; g != nil {
			g.over = true
			g.end(errno.New(syscall.EHOSTDOWN, "the commands were restarted"))
		}
	}
}

// LastSignalled is when a signal to a process of this PE last interrupted a collective.
func (ts *Teams) LastSignalled() time.Time {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.signalled
}
