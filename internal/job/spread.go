package job

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"shmemfs/heap"
	"shmemfs/keyxchg/rpc"
)

// A broadcast goes down a binary tree of hosts, several chunks at a time. A PE passes
// a chunk on from its stage, never from the segment, which a script may change as
// soon as the bytes are there.
const (
	chunkSize      = 1 << 20
	chunksInFlight = 8
	stageSlots     = 2 * chunksInFlight
)

// relay asks a PE to fetch a chunk from the caller's stage and deliver it to Targets, itself among them.
type relay struct {
	Segment           ref
	Offset, Slot, Len int64
	Targets           []int
}

const relayChunk rpc.Method[relay, rpc.None] = "relay"

// spreadOwn puts a range of this PE's part of s in the other members'.
func (j *Job) spreadOwn(ctx context.Context, s *Segment, off, n int64, members []int) error {
	e, err := s.hold()
	if err != nil {
		return err
	}
	defer e.release()
	e.memory.Populate(off, n)
	return j.spread(ctx, s, off, e.memory.Bytes()[off:][:n], slices.DeleteFunc(slices.Clone(members), func(pe int) bool { return pe == j.PE() }))
}

// spread puts data at off in each target's part of s.
func (j *Job) spread(ctx context.Context, s *Segment, off int64, data []byte, targets []int) error {
	hosts, err := j.byHost(ctx, targets)
	if err != nil {
		return err
	}
	for _, pe := range targets {
		if err := j.peers[pe].settle(ctx); err != nil {
			return err
		}
	}
	if len(data) <= chunkSize {
		return j.deliver(s, off, data, noSlot, hosts)
	}
	group, failed := errgroup.WithContext(j.life)
	group.SetLimit(chunksInFlight)
	for done := 0; done < len(data) && failed.Err() == nil; done += chunkSize {
		group.Go(func() error {
			return j.deliver(s, off+int64(done), data[done:min(done+chunkSize, len(data))], noSlot, hosts)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return context.Cause(j.life)
}

const noSlot = -1

// borrowSlot never waits: relays that waited for each other's slots could deadlock.
func (j *Job) borrowSlot(n int64) (slot int64, memory []byte) {
	select {
	case slot = <-j.slots:
		return slot, j.catalogue.stage.current.Load().memory.Bytes()[slot:][:n]
	default:
		return noSlot, nil
	}
}

// deliver sends one chunk, which is at slot in the stage unless that is noSlot.
func (j *Job) deliver(s *Segment, off int64, chunk []byte, slot int64, hosts [][]int) error {
	var direct []int
	var far [][]int
	for _, host := range hosts {
		if j.IsNear(host[0]) {
			direct = append(direct, host...)
		} else {
			far = append(far, host)
		}
	}
	var group errgroup.Group
	for _, half := range [][][]int{far[:len(far)/2], far[len(far)/2:]} {
		branch := slices.Concat(half...)
		if len(branch) > 1 && slot == noSlot {
			var staged []byte
			if slot, staged = j.borrowSlot(int64(len(chunk))); slot != noSlot {
				defer func(slot int64) { j.slots <- slot }(slot)
				copy(staged, chunk)
			}
		}
		if len(branch) <= 1 || slot == noSlot {
			direct = append(direct, branch...)
			continue
		}
		request := relay{s.ref(), off, slot, int64(len(chunk)), branch}
		group.Go(func() error {
			_, err := call(j.life, j, branch[0], relayChunk, request)
			return err
		})
	}
	err := j.schedule(direct, int64(len(chunk)))(len(direct), func(i int) error {
		return heap.Guard(func() error { return j.File(direct[i], s).Write(j.life, chunk, off) })
	})
	return cmp.Or(err, group.Wait())
}

func (j *Job) relay(ctx context.Context, from int, r relay) error {
	for _, pe := range r.Targets {
		if err := j.CheckPE(pe); err != nil {
			return err
		}
	}
	if err := heap.CheckRange(0, r.Len, chunkSize); err != nil {
		return err
	}
	s, err := j.resolve(ctx, r.Segment)
	if err != nil {
		return err
	}
	hosts, err := j.byHost(ctx, r.Targets)
	if err != nil {
		return err
	}
	theirs := Place{j.File(from, j.catalogue.stage), r.Slot}
	slot, chunk := j.borrowSlot(r.Len)
	if slot == noSlot {
		chunk = make([]byte, r.Len)
		err = theirs.Get(ctx, chunk, r.Slot)
	} else {
		defer func() { j.slots <- slot }()
		err = j.Copy(ctx, Place{j.File(j.PE(), j.catalogue.stage), slot}, theirs, r.Len)
	}
	if err != nil {
		return err
	}
	return j.deliver(s, r.Offset, chunk, slot, hosts)
}

// Everywhere is a segment on every PE at once. Reads give this PE's part.
type Everywhere struct{ File }

// Everywhere opens a segment for broadcast puts.
func (j *Job) Everywhere(s *Segment) Everywhere { return Everywhere{j.File(j.PE(), s)} }

// Write returns when every PE has the data.
func (e Everywhere) Write(ctx context.Context, data []byte, off int64) error {
	return e.job.spread(ctx, e.Segment, off, data, e.job.Everyone())
}

// Zero clears a range on every PE.
func (e Everywhere) Zero(ctx context.Context, off, n int64) error {
	return atOnce(e.job.NPEs(), func(pe int) error { return e.job.File(pe, e.Segment).Zero(ctx, off, n) })
}
