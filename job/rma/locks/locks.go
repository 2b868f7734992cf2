// Package locks keeps the advisory locks on one file, first come first served.
package locks

import (
	"context"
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

func (l Lock) conflicts(o Lock) bool {
	return l.Owner != o.Owner && l.Flock == o.Flock && l.overlaps(o) && (l.Mode == Exclusive || o.Mode == Exclusive)
}

type waiter struct {
	Lock
	outcome chan error
}

// Table is the locks of one file. The zero value has none.
type Table struct {
	mu     sync.Mutex
	held   []Lock
	queue  []*waiter
	closed error
}

// Set takes, changes or removes a lock. If it must wait and may not, it fails with EAGAIN.
func (t *Table) Set(ctx context.Context, l Lock, wait bool) error {
	w, err := t.request(l, wait)
	if w == nil {
		return err
	}
	select {
	case err := <-w.outcome:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(w.outcome) > 0 {
		return <-w.outcome
	}
	t.queue = slices.DeleteFunc(t.queue, func(other *waiter) bool { return other == w })
	t.promote()
	return context.Cause(ctx)
}

func (t *Table) request(l Lock, wait bool) (*waiter, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed != nil:
		return nil, t.closed
	case l.Mode != Unlocked && len(t.held)+len(t.queue) >= MostPerFile:
		return nil, errno.New(syscall.ENOLCK, "a file can have at most %d locks", MostPerFile)
	case l.Mode == Unlocked || t.grantable(l, t.queue):
		t.grant(l)
		t.promote()
		return nil, nil
	case !wait:
		return nil, errno.New(syscall.EAGAIN, "the lock is held")
	}
	w := &waiter{l, make(chan error, 1)}
	t.queue = append(t.queue, w)
	if l.Flock { // it lets go before it waits, or two readers that upgrade would deadlock
		l.Mode = Unlocked
		t.grant(l)
		t.promote()
	}
	return w, nil
}

// grantable lets an owner that holds a lock pass the queue, which may be waiting for it.
func (t *Table) grantable(l Lock, ahead []*waiter) bool {
	if slices.ContainsFunc(t.held, l.conflicts) {
		return false
	}
	return !slices.ContainsFunc(ahead, func(w *waiter) bool { return l.conflicts(w.Lock) }) ||
		slices.ContainsFunc(t.held, func(h Lock) bool { return h.Owner == l.Owner })
}

// grant replaces whatever the owner holds in l's range, joining neighbours of one mode.
func (t *Table) grant(l Lock) {
	var remnants []Lock
	joined := l
	t.held = slices.DeleteFunc(t.held, func(h Lock) bool {
		switch {
		case h.Owner != l.Owner:
			return false
		case h.Mode == l.Mode && (h.overlaps(l) || h.End+1 == l.Start || l.End+1 == h.Start):
			joined.Start, joined.End = min(joined.Start, h.Start), max(joined.End, h.End)
			return true
		case !h.overlaps(l):
			return false
		}
		if before := h; h.Start < l.Start {
			before.End = l.Start - 1
			remnants = append(remnants, before)
		}
		if after := h; h.End > l.End {
			after.Start = l.End + 1
			remnants = append(remnants, after)
		}
		return true
	})
	if t.held = append(t.held, remnants...); l.Mode != Unlocked {
		t.held = append(t.held, joined)
	}
}

func (t *Table) promote() {
	for i := 0; i < len(t.queue); i++ {
		if w := t.queue[i]; t.grantable(w.Lock, t.queue[:i]) {
			t.grant(w.Lock)
			w.outcome <- nil
			t.queue = slices.Delete(t.queue, i, i+1)
			i = -1 // a downgrade may have freed someone ahead
		}
	}
}

// Test returns a held lock that stands in l's way, or one whose Mode is Unlocked.
func (t *Table) Test(l Lock) Lock {
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.held, l.conflicts); i >= 0 {
		return t.held[i]
	}
	return Lock{}
}

// Held lists the locks that are held.
func (t *Table) Held() []Lock {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.held)
}

// Forget removes every lock that a PE holds.
func (t *Table) Forget(pe int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held = slices.DeleteFunc(t.held, func(h Lock) bool { return h.PE == pe })
	t.promote()
}

// Close fails every waiter and every later request with err.
func (t *Table) Close(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, w := range t.queue {
		w.outcome <- err
	}
	t.held, t.queue, t.closed = nil, nil, err
}
