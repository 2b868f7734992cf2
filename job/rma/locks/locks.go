// Package locks keeps the advisory locks on one file, first come first served.
//
// A request is granted when it conflicts with no held lock and with no earlier waiter.
// An owner that already holds a lock need not wait for earlier waiters, since they may
// be waiting for it.
//
// Each waiter is parked on one entry that blocks it, and is looked at again only when
// that entry goes. In a line of writers, for example, each is parked on the one before
// it. So a release costs work only for the waiters that it may have freed.
package locks

import (
	"cmp"
	"container/heap"
	"context"
	"math"
	"slices"
	"sync"
	"syscall"

	"shmemfs/internal/errno"
)

// MostPerFile bounds the locks held and awaited on one file.
const MostPerFile = 16384

// Mode is the strength of a lock.
type Mode string

// Unlocked, as a request, removes locks.
const (
	Unlocked  Mode = ""
	Shared    Mode = "shared"
	Exclusive Mode = "exclusive"
)

// Owner is who holds a lock. flock and fcntl locks never meet, as on any Linux file.
type Owner struct {
	PE    int
	ID    uint64
	Flock bool
}

// Lock covers the bytes from Start to End, both included.
type Lock struct {
	Owner
	Pid        uint32
	Mode       Mode
	Start, End uint64
}

func (l Lock) overlaps(o Lock) bool { return l.Start <= o.End && o.Start <= l.End }

// entry is a held lock or a waiter.
type entry struct {
	Lock
	arrival uint64          // rises with each new entry
	parked  map[*entry]bool // the waiters that are parked on it

	// Only a waiter has these.
	ctx     context.Context
	outcome chan error
	blocker *entry // that it is parked on; nil while it is in Table.unparked
}

// anyArrival is a limit that leaves no entry out of a search.
const anyArrival = math.MaxUint64

// holdings is what one owner has in a table.
type holdings struct {
	held    index
	waiting map[*entry]bool
}

// Table is the locks of one file. The zero value has none.
type Table struct {
	mu            sync.Mutex
	held, waiting lockSet
	owners        map[Owner]*holdings
	unparked      byArrival // waiters to be looked at again; empty whenever mu is free
	arrivals      uint64
	closed        error
}

// Set takes, changes or removes a lock. If it must wait and may not, it fails with EAGAIN.
// It never grants a lock once ctx has ended, but removes one even then.
func (t *Table) Set(ctx context.Context, l Lock, wait bool) error {
	w, err := t.request(ctx, l, wait)
	if w == nil {
		return err
	}
	select {
	case err := <-w.outcome:
		return err
	case <-ctx.Done():
		t.withdraw(w)
		return <-w.outcome
	}
}

// request gives a waiter, unless the outcome is known at once.
func (t *Table) request(ctx context.Context, l Lock, wait bool) (*entry, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.promoteLocked()
	switch {
	case t.closed != nil:
		return nil, t.closed
	case l.Mode == Unlocked:
		t.grantLocked(l)
		return nil, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case t.held.size+t.waiting.size >= MostPerFile:
		return nil, errno.New(syscall.ENOLCK, "a file can have at most %d locks", MostPerFile)
	case t.blockerLocked(l, anyArrival) == nil:
		t.grantLocked(l)
		return nil, nil
	case !wait:
		return nil, errno.New(syscall.EAGAIN, "the lock is held")
	}
	w := t.newEntryLocked(l)
	w.ctx, w.outcome = ctx, make(chan error, 1)
	t.waiting.add(w)
	t.holdingsLocked(l.Owner).waiting[w] = true
	heap.Push(&t.unparked, w)
	if l.Flock { // it lets go before it waits, or two readers that upgrade would deadlock
		l.Mode = Unlocked
		t.grantLocked(l)
	}
	return w, nil
}

// withdraw fails a waiter whose context has ended, unless it has its outcome already.
func (t *Table) withdraw(w *entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(w.outcome) == 0 {
		t.unparkLocked(w)
		t.promoteLocked()
	}
}

func (t *Table) newEntryLocked(l Lock) *entry {
	t.arrivals++
	return &entry{Lock: l, arrival: t.arrivals}
}

func (t *Table) holdingsLocked(owner Owner) *holdings {
	if t.owners == nil {
		t.owners = map[Owner]*holdings{}
	}
	if t.owners[owner] == nil {
		t.owners[owner] = &holdings{waiting: map[*entry]bool{}}
	}
	return t.owners[owner]
}

func (t *Table) dropIfEmptyLocked(owner Owner) {
	if h := t.owners[owner]; h.held.root == nil && len(h.waiting) == 0 {
		delete(t.owners, owner)
	}
}

// blockerLocked returns an entry that keeps l, which came at arrival, from being granted,
// or nil. It prefers the newest, which is likely to be the last to go.
func (t *Table) blockerLocked(l Lock, arrival uint64) *entry {
	if h := t.owners[l.Owner]; h == nil || h.held.root == nil {
		if ahead := t.waiting.newestConflict(l, arrival); ahead != nil {
			return ahead
		}
	}
	return t.held.newestConflict(l, anyArrival)
}

// grantLocked replaces whatever the owner holds in l's range, joining neighbours of one mode.
func (t *Table) grantLocked(l Lock) {
	mine := t.holdingsLocked(l.Owner)
	defer t.dropIfEmptyLocked(l.Owner)
	if mine.held.root == nil && l.Mode != Unlocked {
		for w := range mine.waiting { // they may now pass earlier waiters
			t.unparkLocked(w)
		}
	}
	hold := func(l Lock) {
		e := t.newEntryLocked(l)
		t.held.add(e)
		mine.held.add(e)
	}
	joined := l
	// The search is a byte wider on each side, to find neighbours, but must not wrap around.
	for _, old := range mine.held.overlapping(max(l.Start, 1)-1, max(l.End, l.End+1)) {
		if old.Mode != l.Mode && !old.overlaps(l) {
			continue
		}
		mine.held.remove(old)
		t.removeLocked(&t.held, old)
		if old.Mode == l.Mode {
			joined.Start, joined.End = min(joined.Start, old.Start), max(joined.End, old.End)
			continue
		}
		if before := old.Lock; old.Start < l.Start {
			before.End = l.Start - 1
			hold(before)
		}
		if after := old.Lock; old.End > l.End {
			after.Start = l.End + 1
			hold(after)
		}
	}
	if l.Mode != Unlocked {
		hold(joined)
	}
}

func (t *Table) removeLocked(from *lockSet, e *entry) {
	from.remove(e)
	for w := range e.parked {
		t.unparkLocked(w)
	}
}

// unparkLocked has promoteLocked look at a waiter again.
func (t *Table) unparkLocked(w *entry) {
	if w.blocker != nil {
		delete(w.blocker.parked, w)
		w.blocker = nil
		heap.Push(&t.unparked, w)
	}
}

// promoteLocked takes the unparked waiters, oldest first, and fails, grants or parks each.
func (t *Table) promoteLocked() {
	for len(t.unparked) > 0 {
		w := heap.Pop(&t.unparked).(*entry)
		if w.ctx.Err() != nil {
			t.answerLocked(w, context.Cause(w.ctx))
			continue
		}
		w.blocker = t.blockerLocked(w.Lock, w.arrival)
		if w.blocker == nil {
			t.grantLocked(w.Lock)
			t.answerLocked(w, nil)
			continue
		}
		if w.blocker.parked == nil {
			w.blocker.parked = map[*entry]bool{}
		}
		w.blocker.parked[w] = true
	}
}

func (t *Table) answerLocked(w *entry, outcome error) {
	t.removeLocked(&t.waiting, w)
	delete(t.owners[w.Owner].waiting, w)
	t.dropIfEmptyLocked(w.Owner)
	w.outcome <- outcome
}

// Test returns a held lock that stands in l's way, or one whose Mode is Unlocked.
func (t *Table) Test(l Lock) Lock {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.held.newestConflict(l, anyArrival); e != nil {
		return e.Lock
	}
	return Lock{}
}

// Blockers lists, in rising order and once each, the PEs whose held locks conflict with l.
func (t *Table) Blockers(l Lock) (pes []int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	candidates := t.held.of(l, Exclusive).overlapping(l.Start, l.End)
	if l.Mode == Exclusive {
		candidates = append(candidates, t.held.of(l, Shared).overlapping(l.Start, l.End)...)
	}
	for _, e := range candidates {
		if e.Owner != l.Owner {
			pes = append(pes, e.PE)
		}
	}
	slices.Sort(pes)
	return slices.Compact(pes)
}

// Held lists the locks that are held, oldest first.
func (t *Table) Held() []Lock { return t.list(&t.held) }

// Waiting lists the locks that are waited for, oldest first.
func (t *Table) Waiting() []Lock { return t.list(&t.waiting) }

func (t *Table) list(s *lockSet) (list []Lock) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var entries []*entry
	for _, x := range s.indexes() {
		entries = append(entries, x.overlapping(0, math.MaxUint64)...)
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(a.arrival, b.arrival) })
	for _, e := range entries {
		list = append(list, e.Lock)
	}
	return list
}

// Forget removes every lock that a PE holds.
func (t *Table) Forget(pe int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for owner := range t.owners {
		if owner.PE == pe {
			t.grantLocked(Lock{Owner: owner, Mode: Unlocked, End: math.MaxUint64})
		}
	}
	t.promoteLocked()
}

// Close fails every waiter and every later request with err.
func (t *Table) Close(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, h := range t.owners {
		for w := range h.waiting {
			w.outcome <- err
		}
	}
	t.held, t.waiting, t.owners, t.closed = lockSet{}, lockSet{}, nil, err
}

// byArrival is a heap.Interface that gives the oldest entry first.
type byArrival []*entry

func (q byArrival) Len() int           { return len(q) }
func (q byArrival) Less(i, j int) bool { return q[i].arrival < q[j].arrival }
func (q byArrival) Swap(i, j int)      { q[i], q[j] = q[j], q[i] }
func (q *byArrival) Push(e any)        { *q = append(*q, e.(*entry)) }

func (q *byArrival) Pop() any {
	last := len(*q) - 1
	e := (*q)[last]
	*q = slices.Delete(*q, last, last+1)
	return e
}
