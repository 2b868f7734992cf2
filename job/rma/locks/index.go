package locks

import (
	"cmp"
	"math/rand/v2"
)

// index is a set of entries that can be searched by range in about logarithmic time.
// It is a treap: a search tree ordered by Start, which random priorities keep balanced.
// The zero value is empty.
type index struct {
	root  *node
	steps int // nodes visited so far, by which tests measure work
}

type node struct {
	*entry
	priority    uint64
	left, right *node

	// These sum up the node and all below it, so that a search can pass them over.
	lastEnd        uint64
	oldest, newest uint64 // arrivals
	oneOwner       bool
}

func (e *entry) sortsBefore(other *entry) bool {
	return cmp.Or(cmp.Compare(e.Start, other.Start), cmp.Compare(e.arrival, other.arrival)) < 0
}

// summarize must be called on a node whose children have changed.
func (x *index) summarize(n *node) *node {
	x.steps++
	n.lastEnd, n.oldest, n.newest, n.oneOwner = n.End, n.arrival, n.arrival, true
	for _, child := range [...]*node{n.left, n.right} {
		if child != nil {
			n.lastEnd = max(n.lastEnd, child.lastEnd)
			n.oldest, n.newest = min(n.oldest, child.oldest), max(n.newest, child.newest)
			n.oneOwner = n.oneOwner && child.oneOwner && child.Owner == n.Owner
		}
	}
	return n
}

// split divides a tree into the entries that sort before e and those after it. It drops e itself.
func (x *index) split(n *node, e *entry) (before, after *node) {
	switch {
	case n == nil:
		return nil, nil
	case n.entry == e:
		return n.left, n.right
	case n.sortsBefore(e):
		n.right, after = x.split(n.right, e)
		return x.summarize(n), after
	default:
		before, n.left = x.split(n.left, e)
		return before, x.summarize(n)
	}
}

// join undoes split.
func (x *index) join(before, after *node) *node {
	switch {
	case before == nil || after == nil:
		return cmp.Or(before, after)
	case before.priority > after.priority:
		before.right = x.join(before.right, after)
		return x.summarize(before)
	default:
		after.left = x.join(before, after.left)
		return x.summarize(after)
	}
}

func (x *index) add(e *entry) {
	before, after := x.split(x.root, e)
	x.root = x.join(x.join(before, x.summarize(&node{entry: e, priority: rand.Uint64()})), after)
}

func (x *index) remove(e *entry) { x.root = x.join(x.split(x.root, e)) }

// overlapping lists the entries that cover any byte from start to end.
func (x *index) overlapping(start, end uint64) (found []*entry) {
	var visit func(*node)
	visit = func(n *node) {
		if n == nil || n.lastEnd < start {
			return
		}
		x.steps++
		visit(n.left)
		if n.Start > end {
			return
		}
		if n.End >= start {
			found = append(found, n.entry)
		}
		visit(n.right)
	}
	visit(x.root)
	return found
}

// newestRival finds the newest entry that overlaps l, has another owner, and arrived
// before limit. It returns best, which may be nil, unless it finds a newer one.
func (x *index) newestRival(l Lock, limit uint64, best *entry) *entry {
	var visit func(*node)
	visit = func(n *node) {
		if n == nil || n.lastEnd < l.Start || n.oldest >= limit || n.oneOwner && n.Owner == l.Owner || best != nil && n.newest <= best.arrival {
			return
		}
		x.steps++
		if n.overlaps(l) && n.Owner != l.Owner && n.arrival < limit && (best == nil || n.arrival > best.arrival) {
			best = n.entry
		}
		switch {
		case n.Start > l.End || n.right == nil:
			visit(n.left)
		case n.left != nil && n.left.newest > n.right.newest:
			visit(n.left)
			visit(n.right)
		default:
			visit(n.right)
			visit(n.left)
		}
	}
	visit(x.root)
	return best
}

// lockSet keeps entries apart by the kinds that can conflict. So a shared
// request never has to look through other shared locks.
type lockSet struct {
	flock, fcntl struct{ shared, exclusive index }
	size         int
}

// of returns the index for locks of l's kind in that mode.
func (s *lockSet) of(l Lock, mode Mode) *index {
	kind := &s.fcntl
	if l.Flock {
		kind = &s.flock
	}
	if mode == Exclusive {
		return &kind.exclusive
	}
	return &kind.shared
}

func (s *lockSet) indexes() []*index {
	return []*index{&s.flock.shared, &s.flock.exclusive, &s.fcntl.shared, &s.fcntl.exclusive}
}

func (s *lockSet) add(e *entry) {
	s.of(e.Lock, e.Mode).add(e)
	s.size++
}

func (s *lockSet) remove(e *entry) {
	s.of(e.Lock, e.Mode).remove(e)
	s.size--
}

// newestConflict finds the newest entry that conflicts with l and arrived before limit, or gives nil.
func (s *lockSet) newestConflict(l Lock, limit uint64) *entry {
	found := s.of(l, Exclusive).newestRival(l, limit, nil)
	if l.Mode == Exclusive {
		found = s.of(l, Shared).newestRival(l, limit, found)
	}
	return found
}
