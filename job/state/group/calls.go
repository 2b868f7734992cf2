package group

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/state/machine"
	"shmemfs/job/state/replica"
	"shmemfs/keyxchg"
)

var errNotJoined = errno.New(syscall.EHOSTDOWN, "this PE has not joined the job")

// problemLocked says why names cannot change now, or gives nil.
func (g *Group) problemLocked() error {
	switch r := g.replica; {
	case g.refusal != nil:
		return errno.New(syscall.EHOSTDOWN, "this PE cannot rejoin the job: %v", g.refusal)
	case r == nil:
		return errNotJoined
	case r.Replaced():
		return replica.ErrReplaced
	case !g.started:
		return errno.New(syscall.EHOSTDOWN, "only %d of the %d PEs have joined, and names wait for more than half: mount the others, or raise timeout=",
			r.State().Joined(), g.net.NPEs())
	case g.stalled:
		return g.noMajorityLocked()
	}
	return nil
}

func (g *Group) noMajorityLocked() error {
	state := g.replica.State()
	for _, id := range state.Voters {
		if m, _ := state.Find(id); g.replica.Member(m.PE).State == keyxchg.Down {
			return fmt.Errorf("%w, since PE %d on %s is down: mount it again", replica.ErrNoMajority, m.PE, m.Host)
		}
	}
	return replica.ErrNoMajority
}

// awaitStart waits for up to the timeout until this PE is in a job whose names may change.
func (g *Group) awaitStart(ctx context.Context) error {
	var expired <-chan time.Time
	for late := false; ; {
		g.mu.Lock()
		started, progress := g.started, g.progress
		var problem error
		if !started && (late || g.refusal != nil) {
			problem = g.problemLocked()
		}
		g.mu.Unlock()
		if started || problem != nil {
			return problem
		}
		if expired == nil {
			expired = time.After(g.net.Timeout())
		}
		select {
		case <-progress:
		case <-expired:
			late = true
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-g.net.Life().Done():
			return context.Cause(g.net.Life())
		}
	}
}

// call waits for the outcome of whatever begin asks of the replica.
func (g *Group) call(ctx context.Context, begin func(*replica.Node) replica.Ticket) (machine.Result, error) {
	done := make(chan replica.Outcome, 1)
	var ticket replica.Ticket
	if !g.input(func(r *replica.Node) {
		ticket = begin(r)
		g.waiting[ticket] = func(o replica.Outcome) {
			if errors.Is(o.Err, replica.ErrNoMajority) {
				o.Err = g.noMajorityLocked()
			}
			done <- o
		}
	}) {
		return machine.Result{}, errNotJoined
	}
	select {
	case o := <-done:
		return o.Result, o.Err
	case <-g.net.Life().Done():
		return machine.Result{}, context.Cause(g.net.Life())
	case <-ctx.Done():
	}
	g.input(func(r *replica.Node) {
		if len(done) == 0 {
			r.Abandon(ticket)
			delete(g.waiting, ticket)
		}
	})
	if len(done) > 0 {
		o := <-done
		return o.Result, o.Err
	}
	return machine.Result{}, context.Cause(ctx)
}

// Propose makes a change. When it returns, every PE's next lookup sees the change.
//
// A change that is on its way cannot be called back, so only a signal that ends the program
// stops the wait for it. That gives ECANCELED, since programs take EINTR to mean that nothing
// happened. After ECANCELED, ETIMEDOUT or EHOSTDOWN, the change may have been made.
func (g *Group) Propose(ctx context.Context, change machine.Change) (machine.Result, error) {
	if err := change.Check(); err != nil {
		return machine.Result{}, err
	}
	if err := g.awaitStart(ctx); err != nil {
		return machine.Result{}, err
	}
	result, err := g.call(untilTerminated(ctx), func(r *replica.Node) replica.Ticket { return r.Propose(change) })
	if err != nil && errno.Of(err) == syscall.EINTR {
		err = errno.New(syscall.ECANCELED, "a signal ended the wait for a change of names, which may still be made")
	}
	return result, err
}

// untilTerminated keeps a signal that the program handles from failing a short wait with
// EINTR, which few callers of stat or rename expect. A line's own timeout still counts.
func untilTerminated(ctx context.Context) context.Context {
	if _, timed := ctx.Deadline(); timed {
		return ctx
	}
	return interrupt.Terminated(ctx)
}

// HasLease reports whether this PE's state is known to be current. A lease that is in use
// is renewed before it ends, so a busy PE never waits for one.
func (g *Group) HasLease() bool {
	const renewWithin = 300 * time.Millisecond
	left := time.Duration(g.leaseUntil.Load()) - g.clock()
	if left > 0 && left < renewWithin && g.renewing.CompareAndSwap(false, true) {
		g.input(func(r *replica.Node) { g.waiting[r.Read()] = func(replica.Outcome) { g.renewing.Store(false) } })
	}
	return left > 0
}

// Sync returns once this PE's state has every change that any PE had made or seen when it
// was called. It fails with EHOSTDOWN if that cannot be known.
func (g *Group) Sync(ctx context.Context) error {
	if g.HasLease() {
		return nil
	}
	if err := g.awaitStart(ctx); err != nil {
		return err
	}
	_, err := g.call(untilTerminated(ctx), (*replica.Node).Read)
	return err
}

// TrySync is Sync for what must go on without a majority. It gives up, with no error,
// when an election would have been over.
func (g *Group) TrySync(ctx context.Context) error {
	if g.HasLease() {
		return nil
	}
	var patience time.Duration
	g.input(func(r *replica.Node) {
		if g.started {
			patience = replica.ElectionTime - r.Doubt()
		}
	})
	if patience <= 0 {
		return nil
	}
	ctx = untilTerminated(ctx)
	patient, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := g.call(patient, (*replica.Node).Read); err != nil {
		return context.Cause(ctx)
	}
	return nil
}

// CatchUp is TrySync, once after each lease that was taken back for a change. It is for users of
// open files, who take no lease: otherwise they would learn of the change only when it came down the tree.
func (g *Group) CatchUp(ctx context.Context) error {
	revoked := g.revoked.Load()
	if revoked == g.caughtUp.Load() {
		return nil
	}
	if err := g.TrySync(ctx); err != nil {
		return err
	}
	g.caughtUp.Store(revoked)
	return nil
}

// IsNew reports whether this PE's job still waits for enough PEs to start, and so has no
// names. It first gives the survivors of an older job the time to find this PE.
func (g *Group) IsNew(ctx context.Context) (bool, error) {
	for {
		g.mu.Lock()
		isNew, progress := !g.started && g.older == nil, g.progress
		g.mu.Unlock()
		wait := replica.FoundingTime - time.Since(g.began)
		if !isNew || wait <= 0 {
			return isNew, nil
		}
		patient, cancel := context.WithTimeout(untilTerminated(ctx), wait)
		_ = block.Until(patient, progress)
		cancel()
		if err := context.Cause(untilTerminated(ctx)); err != nil {
			return false, err
		}
	}
}
