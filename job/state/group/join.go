package group

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/job/state/machine"
	"shmemfs/job/state/replica"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// claim asks any member for a PE's number.
type claim struct {
	Member  machine.Member
	Replace bool // the user says that the PEs which do not answer are dead
}

// admission has the state, in which the claimant is a member, or says why not.
type admission struct {
	Snapshot []byte
	Refusal  string // which is final
	Problem  string // which may pass
}

// admissionTime is how long a member works on a claim. It allows for re-forming the job.
const admissionTime = 3 * replica.ElectionTime

// Join makes this PE a member, trying until ctx ends or it is refused. PE 0 founds a
// new job instead if it finds none.
func (g *Group) Join(ctx context.Context) error {
	if err := g.keepTrying(ctx); err != nil {
		return err
	}
	g.node.Serve()
	g.net.Go(g.keepTime)
	if g.node.Rendezvous().IsFixed() {
		g.net.Go(g.keepRendezvous)
	}
	return nil
}

func (g *Group) self() machine.Member {
	return machine.Member{Member: g.node.Self(), Place: g.place, Budget: g.config.Budget, BudgetOf: g.config.BudgetOf}
}

// foundUnlessJobExists runs on PE 0. A job that it does not find now may still find it: see rendezvous.go.
func (g *Group) foundUnlessJobExists(ctx context.Context) (exists bool, _ error) {
	look := func() (bool, error) {
		stream, err := g.node.Meet(ctx, toProbe, replica.LastChance(g.net.Timeout()))
		if _, refused := errors.AsType[*keyxchg.Refusal](err); refused {
			return false, err
		} else if err != nil {
			return false, nil
		}
		_ = stream.Close()
		return true, nil
	}
	if len(g.node.Rendezvous().Hosts()) > 1 {
		if exists, err := look(); exists || err != nil {
			return exists, err
		}
	}
	if failure := g.node.ListenAsFounder(ctx); failure != nil {
		// Whoever has the address is of this job, or can say best what is wrong.
		if exists, err := look(); exists || err != nil {
			return exists, err
		}
		return false, failure
	}
	g.found()
	return false, nil
}

func (g *Group) found() { g.enter(machine.New(rand.Uint64(), g.net.NPEs(), g.self())) }

func (g *Group) keepTrying(ctx context.Context) (problem error) {
	for delay := time.Millisecond; ; delay = min(delay+delay/2, 250*time.Millisecond) {
		if g.net.PE() == 0 { // It asks each time, since the job that it found may have been ending.
			if exists, err := g.foundUnlessJobExists(ctx); !exists {
				return err
			}
		}
		stream, err := g.node.Meet(ctx, toJoin, g.net.Timeout())
		answered := err == nil
		if answered {
			err = g.claim(ctx, stream)
		}
		if _, final := errors.AsType[*keyxchg.Refusal](err); final || err == nil {
			return err
		}
		switch at := g.node.Rendezvous(); {
		case problem != nil && ctx.Err() != nil:
		case answered:
			problem = fmt.Errorf("job %q at %s did not admit this PE in time (%w): try again, or raise timeout=", g.net.Job(), at, err)
		default:
			problem = fmt.Errorf("job %q did not answer at %s (%w): mount it with pe=0 first, or raise timeout=", g.net.Job(), at, err)
		}
		if block.For(ctx, delay) != nil {
			return problem
		}
	}
}

// claim makes one attempt to join, and closes the stream.
func (g *Group) claim(ctx context.Context, stream *keyxchg.Stream) error {
	defer func() { _ = stream.Close() }()
	ctx, cancel := context.WithTimeout(ctx, g.net.Timeout()+admissionTime)
	defer cancel()
	self := g.self()
	answer, err := keyxchg.Exchange[claim, admission](ctx, stream, claim{self, g.net.Replaces()})
	switch {
	case err != nil:
		return err
	case answer.Refusal != "":
		return keyxchg.Refuse(answer.Refusal)
	case answer.Problem != "":
		return errors.New(answer.Problem)
	}
	state, err := machine.Restore(answer.Snapshot, g.net.NPEs())
	if err != nil {
		return err
	}
	if state.Members[self.PE].Token != self.Token {
		return errors.New("another mount took the number at once")
	}
	g.enter(state)
	return nil
}

func (g *Group) answerClaim(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	defer func() { _ = stream.Close() }()
	_ = stream.SetReadDeadline(time.Now().Add(g.net.Timeout()))
	c, err := rpc.Receive[claim](stream)
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, admissionTime)
	defer cancel()
	// A claimant that has given up must not be admitted later, when it is no longer there.
	_ = stream.SetReadDeadline(time.Time{})
	go func() {
		_, _ = stream.Read(make([]byte, 1))
		cancel()
	}()

	var answer admission
	if c.Member.PE != caller.PE || c.Member.Token == 0 || c.Member.Addr == "" {
		err = keyxchg.Refuse("the claim is malformed")
	} else {
		err = g.admit(ctx, c)
	}
	if _, final := errors.AsType[*keyxchg.Refusal](err); final {
		answer.Refusal = err.Error()
	} else if err != nil {
		answer.Problem = err.Error()
	} else {
		g.View(func(state *machine.State) { answer.Snapshot = state.Snapshot() })
	}
	_ = stream.SetWriteDeadline(time.Now().Add(g.net.Timeout()))
	_ = rpc.Send(stream, answer) // A claimant that misses it asks again.
}

const replaceHint = "if %s dead, mount with -o replace"

// admit returns nil once the state has the claimant.
func (g *Group) admit(ctx context.Context, c claim) error {
	var old machine.Member
	var reserved int64
	g.View(func(state *machine.State) { old, reserved = state.Members[c.Member.PE], state.Reserved() })
	switch {
	case old.Token == c.Member.Token:
		return nil
	case reserved > c.Member.Budget:
		return keyxchg.Refuse(fmt.Sprintf("the job's segments need %d bytes, and %s has %d: give this PE more memory, or free some", reserved, c.Member.BudgetOf, c.Member.Budget))
	case old.State == keyxchg.Up:
		if err := g.checkGone(ctx, old.Member, c.Replace); err != nil {
			return err
		}
	}
	_, err := g.call(ctx, func(r *replica.Node) replica.Ticket {
		return r.Admit(machine.Join{Member: c.Member, Replaces: old.Incarnation}, c.Replace)
	})
	if _, silent := errors.AsType[*replica.SilentError](err); silent {
		return keyxchg.Refuse(fmt.Sprintf("%v: restore the network, or "+replaceHint, err, "the silent hosts are"))
	}
	return err
}

// checkGone fails unless a member has exited, or is silent and the user says that it is dead.
func (g *Group) checkGone(ctx context.Context, old keyxchg.Member, replace bool) error {
	taken := keyxchg.Refuse(fmt.Sprintf("pe=%d is taken by a live mount on %s: choose another number below npes=%d, or unmount that one", old.PE, old.Host, g.net.NPEs()))
	if old.PE == g.net.PE() {
		return taken
	}
	stream, err := g.reach(ctx, old, toProbe, keyxchg.Topic{}, replica.LastChance(g.net.Timeout()))
	switch {
	case err == nil:
		_ = stream.Close()
		return taken
	case ctx.Err() != nil || errno.IsOutOfDescriptors(err):
		return err
	case !keyxchg.HasExited(err) && !replace:
		return keyxchg.Refuse(fmt.Sprintf("pe=%d is taken by a mount on %s that does not answer, but may only be stopped or cut off: "+replaceHint, old.PE, old.Host, "it is"))
	}
	return nil
}
