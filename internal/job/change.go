package job

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"shmemfs/heap"
	"shmemfs/keyxchg"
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
	turn chan struct{} // PE 0's lock

	mu                    sync.Mutex
	prepared              *plan
	retired               []*extent
	lastCommit, lastAbort verdict
}

// settled is closed when the change in progress has finished. It is nil if there is none.
func (c *changes) settled() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.prepared == nil {
		return nil
	}
	return c.prepared.settled
}

// Alloc gives every PE a zeroed segment. One of that name and size is kept as it is.
func (j *Job) Alloc(ctx context.Context, name string, size int64) error {
	_, err := j.propose(ctx, change{Kind: allocating, ID: newID(), Name: []byte(name), Size: size})
	return err
}

// Free removes a segment from every PE.
func (j *Job) Free(ctx context.Context, name string) error {
	_, err := j.propose(ctx, change{Kind: removing, Name: []byte(name)})
	return err
}

// Rename renames a segment on every PE.
func (j *Job) Rename(ctx context.Context, name, to string, replace bool) error {
	_, err := j.propose(ctx, change{Kind: renaming, Name: []byte(name), To: []byte(to), Reuse: replace})
	return err
}

func newID() uint64 { return firstFreeID + rand.Uint64N(math.MaxUint64-firstFreeID) }

func (j *Job) propose(ctx context.Context, c change) (vote, error) {
	if err := c.check(); err != nil {
		return vote{}, err
	}
	return call(ctx, j, 0, proposeChange, c)
}

// order runs on PE 0.
func (j *Job) order(ctx context.Context, c change) (vote, error) {
	if _, err := j.node.Await(ctx, j.Everyone()...); err != nil {
		return vote{}, err
	}
	if err := acquire(ctx, j.changes.turn); err != nil {
		return vote{}, err
	}
	defer func() { <-j.changes.turn }()
	c.Stamp = j.node.Tick()
	v, err := j.prepare(ctx, c)
	if err == nil && v.Existing == 0 {
		err = c.missing()
	}
	outcome := verdict{c.Stamp, err == nil, c.ID}
	if v.Existing != 0 {
		outcome.ID = v.Existing
	}
	// The outcome no longer depends on whether the proposer is listening.
	if _, finishErr := j.finish(j.life, outcome); err == nil {
		err = finishErr
	}
	if outcome.Commit && v.Retires {
		_, _ = j.purge(j.life, c.Stamp) // a PE that misses it purges with the next
	}
	return v, err
}

func (j *Job) prepare(ctx context.Context, c change) (vote, error) {
	j.inquire()
	j.abandonChange()
	p, err := j.plan(c)
	if err != nil {
		return vote{}, err
	}
	j.changes.mu.Lock()
	j.changes.prepared = p
	j.changes.mu.Unlock()
	j.running.Go(func() { j.keepInquiring(p) })

	var tally sync.Mutex
	total := p.vote
	var group errgroup.Group
	for _, child := range keyxchg.Children(j.PE(), j.NPEs()) {
		group.Go(func() error {
			v, err := call(ctx, j, child, prepareChange, c)
			tally.Lock()
			defer tally.Unlock()
			total = vote{max(total.Existing, v.Existing), total.Retires || v.Retires}
			return err
		})
	}
	err = group.Wait()
	return total, err
}

func (j *Job) abandonChange() {
	j.changes.mu.Lock()
	defer j.changes.mu.Unlock()
	j.settle(verdict{})
}

// settle applies or drops the prepared change. It needs changes.mu.
func (j *Job) settle(v verdict) {
	p := j.changes.prepared
	if p == nil {
		return
	}
	if v.Commit {
		j.changes.retired = append(j.changes.retired, j.commit(p, v.ID)...)
	} else if p.memory != nil {
		p.memory.Close()
	}
	j.changes.prepared = nil
	close(p.settled)
}

func (j *Job) finish(_ context.Context, v verdict) (rpc.None, error) {
	j.changes.mu.Lock()
	if p := j.changes.prepared; p != nil && p.Stamp == v.Stamp {
		j.settle(v)
	}
	if last := &j.changes.lastAbort; v.Commit && v.Stamp > j.changes.lastCommit.Stamp {
		j.changes.lastCommit = v
	} else if !v.Commit && v.Stamp > last.Stamp {
		*last = v
	}
	retired := j.changes.retired
	j.changes.mu.Unlock()

	err := tellBelow(j, j.PE(), finishChange, v)
	for _, e := range retired {
		_ = await(j.life, e.drained)
	}
	return rpc.None{}, err
}

func (j *Job) purge(_ context.Context, stamp int64) (rpc.None, error) {
	var freeing sync.WaitGroup
	defer freeing.Wait()
	freeing.Go(j.freeRetired)
	return rpc.None{}, tellBelow(j, j.PE(), purgeChange, stamp)
}

func (j *Job) freeRetired() {
	j.changes.mu.Lock()
	retired := j.changes.retired
	j.changes.retired = nil
	j.changes.mu.Unlock()
	for _, e := range retired {
		j.free(e)
	}
}

// tellBelow makes a repeatable call on pe's children. It goes round one that cannot
// be reached, so that a death does not cut off a subtree.
func tellBelow[In any](j *Job, pe int, method rpc.Method[In, rpc.None], in In) error {
	var group errgroup.Group
	for _, child := range keyxchg.Children(pe, j.NPEs()) {
		group.Go(func() error {
			_, err := call(j.life, j, child, method, in)
			if err != nil && sleep(j.life, 10*time.Millisecond) == nil {
				if _, err = call(j.life, j, child, method, in); err != nil {
					_ = tellBelow(j, child, method, in)
				}
			}
			return err
		})
	}
	return group.Wait()
}

// Resize is Alloc for a segment that the caller has open.
func (j *Job) Resize(ctx context.Context, s *Segment, size int64) error {
	name := j.Name(s)
	if j.Lookup(name) != s {
		return heap.ErrStale
	}
	return j.Alloc(ctx, name, size)
}
