package state

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"sync"

	"shmemfs/heap"
	"shmemfs/internal/block"
	"shmemfs/job/peer"
	"shmemfs/keyxchg/rpc"
)

// PE 0 puts changes to the catalogue in order, and sends each down the job's tree
// three times. Prepare has every PE check it and set memory aside. Finish applies
// or drops it, and returns when nobody uses what it retired. Purge revokes that.
const (
	proposeChange rpc.Method[change, vote]      = "propose"
	prepareChange rpc.Method[change, vote]      = "prepare"
	finishChange  rpc.Method[verdict, rpc.None] = "finish"
	purgeChange   rpc.Method[int64, rpc.None]   = "purge"
)

type changeKind string

const (
	creating   changeKind = "create"  // an empty segment that may grow; with Reuse, only if there is none
	replacing  changeKind = "replace" // the same, in place of any other
	allocating changeKind = "alloc"
	resizing   changeKind = "resize"
	removing   changeKind = "remove"
	renaming   changeKind = "rename"
)

type change struct {
	Kind     changeKind
	Stamp    int64
	ID       uint64
	Name, To []byte // not strings, which JSON would force into UTF-8
	Size     int64
	Reuse    bool // creating and renaming: an existing name is no error

	// For resizing.
	From, Reserve int64
	Seal          bool
}

// vote is what the PEs of a subtree found.
type vote struct {
	Existing uint64 // the segment that is kept, removed or renamed, if any PE has it
	Retires  bool
}

type verdict struct {
	Stamp  int64
	Commit bool
	ID     uint64
}

type changes struct {
	ordering block.Mutex // PE 0 holds it through one change

	mu                    sync.Mutex
	prepared              *plan
	retired               []*Extent
	lastCommit, lastAbort verdict
}

// finished is closed when the change in progress has finished. It is nil if there is none.
func (c *changes) finished() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.prepared == nil {
		return nil
	}
	return c.prepared.finished
}

// Alloc gives every PE a zeroed segment. One of that name and size is kept as it is.
func (k *Catalogue) Alloc(ctx context.Context, name string, size int64) error {
	_, err := k.propose(ctx, change{Kind: allocating, ID: newID(), Name: []byte(name), Size: size})
	return err
}

// Free removes a segment from every PE.
func (k *Catalogue) Free(ctx context.Context, name string) error {
	_, err := k.propose(ctx, change{Kind: removing, Name: []byte(name)})
	return err
}

// Rename renames a segment on every PE.
func (k *Catalogue) Rename(ctx context.Context, name, to string, replace bool) error {
	_, err := k.propose(ctx, change{Kind: renaming, Name: []byte(name), To: []byte(to), Reuse: replace})
	return err
}

// Existing says what Create does about a name that is taken.
type Existing int

// Keep makes Create return the segment that has the name.
const (
	Refuse Existing = iota
	Keep
	Replace
)

// Create gives every PE an empty segment, which may Grow until it is sealed.
func (k *Catalogue) Create(ctx context.Context, name string, existing Existing) (_ *Segment, isNew bool, _ error) {
	c := change{Kind: creating, ID: newID(), Name: []byte(name), Reuse: existing == Keep}
	if existing == Replace {
		c.Kind = replacing
	}
	v, err := k.propose(ctx, c)
	if err != nil {
		return nil, false, err
	}
	s, err := k.Resolve(ctx, peer.Ref{ID: cmp.Or(v.Existing, c.ID)})
	return s, v.Existing == 0, err
}

// Growth takes a segment From one Size to another. Reserve sets room aside for more, and Seal fixes the size.
type Growth struct {
	From, Size, Reserve int64
	Seal                bool
}

// Grow changes a segment that Create made, on every PE.
func (k *Catalogue) Grow(ctx context.Context, s *Segment, g Growth) error {
	_, err := k.propose(ctx, change{Kind: resizing, ID: s.ID, From: g.From, Size: g.Size, Reserve: g.Reserve, Seal: g.Seal})
	return err
}

func newID() uint64 { return firstFreeID + rand.Uint64N(math.MaxUint64-firstFreeID) }

func (k *Catalogue) propose(ctx context.Context, c change) (vote, error) {
	if err := c.check(); err != nil {
		return vote{}, err
	}
	return peer.Call(ctx, k.net, 0, proposeChange, c)
}

// order runs on PE 0.
func (k *Catalogue) order(ctx context.Context, c change) (vote, error) {
	if _, err := k.net.Await(ctx, k.net.Everyone()...); err != nil {
		return vote{}, err
	}
	if err := k.changes.ordering.Lock(ctx); err != nil {
		return vote{}, err
	}
	defer k.changes.ordering.Unlock()
	c.Stamp = k.net.Tick()
	v, err := k.prepare(ctx, c)
	if err == nil && v.Existing == 0 {
		err = c.missing()
	}
	outcome := verdict{c.Stamp, err == nil, c.ID}
	if v.Existing != 0 {
		outcome.ID = v.Existing
	}
	// The outcome no longer depends on whether the proposer is listening.
	if _, finishErr := k.finish(k.net.Life(), outcome); err == nil {
		err = finishErr
	}
	if outcome.Commit && v.Retires {
		_, _ = k.purge(k.net.Life(), c.Stamp) // a PE that misses it purges with the next
	}
	return v, err
}

func (k *Catalogue) prepare(ctx context.Context, c change) (vote, error) {
	k.inquire()
	k.abandonChange()
	p, err := k.plan(c)
	if err != nil {
		return vote{}, err
	}
	k.changes.mu.Lock()
	k.changes.prepared = p
	k.changes.mu.Unlock()
	k.net.Go(func() { k.keepInquiring(p) })

	var tally sync.Mutex
	total := p.vote
	k.net.FanOut(k.net.PE(), func(child, _ int) bool {
		v, refusal := peer.Call(ctx, k.net, child, prepareChange, c)
		tally.Lock()
		defer tally.Unlock()
		total, err = vote{max(total.Existing, v.Existing), total.Retires || v.Retires}, cmp.Or(err, refusal)
		return true // one refusal drops the change, so there is no need to ask the PEs below it
	})
	return total, err
}

func (k *Catalogue) abandonChange() {
	k.changes.mu.Lock()
	defer k.changes.mu.Unlock()
	k.concludeLocked(verdict{})
}

// concludeLocked applies or drops the prepared change. It needs changes.mu.
func (k *Catalogue) concludeLocked(v verdict) {
	p := k.changes.prepared
	if p == nil {
		return
	}
	if v.Commit {
		k.changes.retired = append(k.changes.retired, k.commit(p, v.ID)...)
	} else if p.memory != nil {
		p.memory.Close()
	}
	k.changes.prepared = nil
	close(p.finished)
}

func (k *Catalogue) finish(_ context.Context, v verdict) (rpc.None, error) {
	k.changes.mu.Lock()
	if p := k.changes.prepared; p != nil && p.Stamp == v.Stamp {
		k.concludeLocked(v)
	}
	if last := &k.changes.lastAbort; v.Commit && v.Stamp > k.changes.lastCommit.Stamp {
		k.changes.lastCommit = v
	} else if !v.Commit && v.Stamp > last.Stamp {
		*last = v
	}
	retired := k.changes.retired
	k.changes.mu.Unlock()

	err := peer.TellBelow(k.net, k.net.PE(), finishChange, v)
	for _, e := range retired {
		_ = block.Until(k.net.Life(), e.drained)
	}
	return rpc.None{}, err
}

func (k *Catalogue) purge(_ context.Context, stamp int64) (rpc.None, error) {
	var freeing sync.WaitGroup
	defer freeing.Wait()
	freeing.Go(k.freeRetired)
	return rpc.None{}, peer.TellBelow(k.net, k.net.PE(), purgeChange, stamp)
}

func (k *Catalogue) freeRetired() {
	k.changes.mu.Lock()
	retired := k.changes.retired
	k.changes.retired = nil
	k.changes.mu.Unlock()
	for _, e := range retired {
		k.free(e)
	}
}

// Resize is Alloc for a segment that the caller has open.
func (k *Catalogue) Resize(ctx context.Context, s *Segment, size int64) error {
	name := k.Name(s)
	if k.Lookup(name) != s {
		return heap.ErrStale
	}
	return k.Alloc(ctx, name, size)
}
