package collective

import (
	"context"
	"iter"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
)

// reason is why a collective failed: an errno above the number of the PE that met it. Where
// members have different reasons the greatest wins, so that all report the same. 0 is success.
type reason uint32

const (
	peBits           = 16
	disagreed reason = 1<<24 - 1
)

func reasonOf(code syscall.Errno, pe int) reason { return reason(min(code, 254))<<peBits | reason(pe) }

func (r reason) code() syscall.Errno { return syscall.Errno(r >> peBits) }
func (r reason) pe() int             { return int(r & (1<<peBits - 1)) }

// failure is the error for a reason that was heard in a note.
func (r reason) failure() error {
	switch r {
	case 0:
		return nil
	case disagreed:
		return errDisagree
	}
	return errno.New(r.code(), "it failed on PE %d: %v", r.pe(), r.code())
}

// opinion is what a member says in an agreement, for itself and for all that it has heard from.
type opinion struct {
	digest uint64 // of the line
	timed  bool   // any of their calls
	parity parity
	reason reason
}

// parity says whether a member has finished an odd or an even number of a team's collectives.
//
// When a member is lost during the last agreement, a collective can succeed on some members and
// fail on others. Those that failed would write it again and meet the others' next one, and sum
// one step's input with another's. Their parities then differ, and such a collective is refused.
// A PE that has restarted has no parity until it takes the others'.
type parity uint8

const (
	even parity = 1 << iota
	odd
	mixed = even | odd
)

// next is the parity after one more collective has succeeded.
func (p parity) next() parity {
	if p == even {
		return odd
	}
	return even
}

// partners yields the members that this PE sends to and hears from, in each round of an agreement.
func (g *generation) partners(rank int) iter.Seq2[keyxchg.Member, keyxchg.Member] {
	return func(yield func(to, from keyxchg.Member) bool) {
		n := len(g.members)
		for distance := 1; distance < n; distance *= 2 {
			if !yield(g.members[(rank+distance)%n], g.members[(rank+n-distance)%n]) {
				return
			}
		}
	}
}

// agree is a dissemination barrier: in round r, each member tells the one 2^r places further
// on all that it has heard. After log2(N) rounds each has heard from everyone, so all learn of
// any failure or any difference in the line. It returns the opinion of all.
// If the agreement is the last, taking part in it is this member's vote.
func (op *operation) agree(known opinion, failure error, last bool) (opinion, error) {
	op.mu.Lock()
	op.voted = op.voted || last && op.ctx.Err() == nil
	op.mu.Unlock()
	if op.ctx.Err() != nil {
		return known, context.Cause(op.ctx)
	}
	if failure != nil {
		known.reason = reasonOf(errno.Of(failure), op.net.PE())
	}
	op.agreements++
	for to, from := range op.generation.partners(op.team.rank) {
		op.post(to, op.agreements, known)
		heard, err := op.await(from.PE, op.agreements)
		if err != nil {
			return known, err
		}
		known.timed, known.parity, known.reason = known.timed || heard.timed, known.parity|heard.parity, max(known.reason, heard.reason)
		if heard.digest != known.digest&digestMask {
			known.reason = disagreed
		}
	}
	if failure != nil && known.reason != disagreed {
		return known, failure
	}
	return known, known.reason.failure()
}

func (g *generation) address(number uint64, step uint8) address {
	return address{g.id, uint32(number) & numberMask, step}
}

// await blocks until a member's note for a step of this collective has come.
func (op *operation) await(from int, step uint8) (heard opinion, _ error) {
	op.awaited.Store(int64(from))
	err := op.engine.AwaitNote(op.ctx, func() (arrived bool) {
		heard, arrived = op.notes.take(source{op.team.id, from}, op.generation.address(op.number, step))
		return arrived
	})
	if err == nil {
		op.awaited.Store(-1)
	}
	return heard, err
}

// post sends a note to a member. A failure proves nothing, since the member may have taken the
// note, finished and left. So it is sent again in the background; a second copy does no harm.
func (op *operation) post(to keyxchg.Member, step uint8, said opinion) {
	inbox, n := op.engine.File(to.PE, op.inbox).Unordered(), note{op.generation.address(op.number, step), said}.encode(op.team.id)
	send := func(ctx context.Context) error {
		return inbox.ApplyHarmless(ctx, []heap.Op{{Kind: heap.Post, Offset: int64(op.net.PE()), Args: n}})
	}
	if send(op.ctx) == nil || op.ctx.Err() != nil {
		return
	}
	op.mu.Lock()
	defer op.mu.Unlock()
	op.helpLocked(op.team, func() {
		op.keepTrying(op.generation, to, func() error {
			if op.cancelled.Load() {
				return nil
			}
			return send(op.generation.life)
		})
	})
}

// keepTrying repeats send until it succeeds or the generation ends. If the member cannot be
// reached for the job's timeout, that ends the generation. A full inbox (EAGAIN) is no such failure.
func (ts *Teams) keepTrying(g *generation, to keyxchg.Member, send func() error) {
	start := time.Now()
	for delay := time.Millisecond; ; delay = min(2*delay, 100*time.Millisecond) {
		err := send()
		if err == nil || block.For(g.life, delay) != nil {
			return
		}
		if errno.Of(err) != syscall.EAGAIN && time.Since(start) > ts.net.Timeout() {
			ts.regroup(g, to, err)
		}
	}
}
