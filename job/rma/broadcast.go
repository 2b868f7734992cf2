package rma

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"shmemfs/heap"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/parallel"
	"shmemfs/job/peer"
	"shmemfs/job/rma/locks"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

// A broadcast goes down a binary tree of hosts, several chunks at a time. A PE passes
// a chunk on from its stage, never from the segment, which a script may change as
// soon as the bytes are there.
const (
	chunkSize      = heap.ViewBytes
	chunksInFlight = 8
)

// Everywhere is a segment on every PE at once. Reads give this PE's part.
type Everywhere struct{ File }

// Everywhere opens a segment for broadcast puts.
func (e *Engine) Everywhere(s *state.Segment) Everywhere { return Everywhere{e.File(e.net.PE(), s)} }

// Write returns when every PE has the data.
func (all Everywhere) Write(ctx context.Context, data []byte, off int64) error {
	return all.change(ctx, off, int64(len(data)), func(ctx context.Context, hosts [][]int) error {
		return eachChunk(ctx, int64(len(data)), func(done, n int64) error {
			return all.engine.deliver(all.Segment, off+done, data[done:][:n], noSlot, hosts)
		})
	})
}

// Zero clears a range on every PE.
func (all Everywhere) Zero(ctx context.Context, off, n int64) error {
	e := all.engine
	return all.change(ctx, off, n, func(ctx context.Context, _ [][]int) error {
		return parallel.Each(e.net.NPEs(), func(pe int) error { return e.File(pe, all.Segment).Unordered().Zero(ctx, off, n) })
	})
}

// SendOwn copies a range of this PE's part to every other PE's.
func (all Everywhere) SendOwn(ctx context.Context, off, n int64) error {
	e := all.engine
	return all.change(ctx, off, n, func(ctx context.Context, hosts [][]int) error {
		extent, err := all.Segment.Hold()
		if err != nil {
			return err
		}
		defer extent.Release()
		for i := range hosts {
			hosts[i] = slices.DeleteFunc(hosts[i], func(pe int) bool { return pe == all.PE })
		}
		hosts = slices.DeleteFunc(hosts, func(host []int) bool { return len(host) == 0 })
		return eachChunk(ctx, n, func(done, n int64) error {
			return extent.Memory.View(off+done, n, func(chunk []byte) error {
				return e.deliver(all.Segment, off+done, chunk, noSlot, hosts)
			})
		})
	})
}

var lastBroadcast atomic.Uint64

// change runs do, which changes a range on every PE, as one operation. It holds a lock on the
// range at PE 0 meanwhile. Otherwise two broadcasts could reach two PEs in opposite orders,
// and leave their parts different.
func (all Everywhere) change(ctx context.Context, off, n int64, do func(_ context.Context, hosts [][]int) error) error {
	e := all.engine
	members, err := e.net.Await(ctx, e.net.Everyone()...)
	if err != nil || n == 0 {
		return err
	}
	everyPart := e.File(EveryPE, all.Segment)
	w, err := everyPart.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer everyPart.endWrite(w)

	arbiter := e.File(0, all.Segment)
	link, err := arbiter.link(ctx)
	if err != nil {
		return err
	}
	lock := locks.Lock{Owner: locks.Owner{ID: lastBroadcast.Add(1)}, Mode: locks.Exclusive, Start: uint64(off), End: uint64(off + n - 1)}
	request := lockRequest{Segment: all.Segment.Ref(), Lock: lock, Wait: true, ForBroadcast: true}
	unlock := func() {
		request.Lock.Mode = locks.Unlocked
		_ = e.sendLock(e.net.Life(), link, request) // it fails only with the link or the segment, and the lock ends with those
	}
	if err := arbiter.requestLock(ctx, link, request, unlock); err != nil {
		return err
	}
	defer e.net.Go(unlock) // the writer need not wait for it
	if err := do(interrupt.Abandoned(ctx), peer.ByHost(members)); err != nil || link == nil {
		return err
	}
	return link.Err() // if the lock was lost, another broadcast may have crossed this one
}

// eachChunk has send deliver length bytes, several chunks at a time. When ctx ends it starts no more.
func eachChunk(ctx context.Context, length int64, send func(done, n int64) error) error {
	return parallel.Stripes(chunksInFlight, length, chunkSize, func(done, n int64) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return send(done, n)
	})
}

const noSlot = -1

// borrowSlot never waits: relays that waited for each other's slots could deadlock.
func (e *Engine) borrowSlot(n int64) (slot int64, memory []byte) {
	select {
	case slot = <-e.slots:
		return slot, e.stage[slot:][:n]
	default:
		return noSlot, nil
	}
}

// relayRequest asks a PE to fetch a chunk from the caller's stage and deliver it to Targets, itself among them.
type relayRequest struct {
	Segment           peer.Ref
	Offset, Slot, Len int64
	Targets           []int
}

const relayChunk rpc.Method[relayRequest, rpc.None] = "relay"

// deliver sends one chunk, which is at slot in the stage unless that is noSlot. It puts the
// chunk on this host itself, and hands each half of the other hosts to a PE of that half.
func (e *Engine) deliver(s *state.Segment, off int64, chunk []byte, slot int64, hosts [][]int) error {
	var direct []int
	var far [][]int
	for _, host := range hosts {
		if e.net.IsNear(host[0]) {
			direct = append(direct, host...)
		} else {
			far = append(far, host)
		}
	}
	var relays errgroup.Group
	for _, half := range [][][]int{far[:len(far)/2], far[len(far)/2:]} {
		branch := slices.Concat(half...)
		if len(branch) > 1 && slot == noSlot {
			var staged []byte
			slot, staged = e.borrowSlot(int64(len(chunk)))
			if slot != noSlot {
				defer func(slot int64) { e.slots <- slot }(slot)
				copy(staged, chunk)
			}
		}
		if len(branch) <= 1 || slot == noSlot {
			direct = append(direct, branch...)
			continue
		}
		request := relayRequest{s.Ref(), off, slot, int64(len(chunk)), branch}
		relays.Go(func() error {
			_, err := peer.Call(e.net.Life(), e.net, branch[0], relayChunk, request)
			return err
		})
	}
	err := e.EachPE(direct, int64(len(chunk)), func(i int) error {
		return e.File(direct[i], s).Unordered().Write(e.net.Life(), chunk, off)
	})
	return cmp.Or(err, relays.Wait())
}

func (e *Engine) relay(ctx context.Context, r relayRequest) (none rpc.None, _ error) {
	for _, pe := range r.Targets {
		if err := e.net.CheckPE(pe); err != nil {
			return none, err
		}
	}
	if err := heap.CheckRange(0, r.Len, chunkSize); err != nil {
		return none, err
	}
	s, err := e.catalogue.Resolve(ctx, r.Segment)
	if err != nil {
		return none, err
	}
	targets, err := e.net.Await(ctx, r.Targets...)
	if err != nil {
		return none, err
	}
	stage := func(pe int, slot int64) Place { return Place{e.File(pe, e.catalogue.Stage).Unordered(), slot} }
	theirs := stage(peer.Caller(ctx), r.Slot)
	slot, chunk := e.borrowSlot(r.Len)
	if slot == noSlot {
		chunk = make([]byte, r.Len)
		err = theirs.Get(ctx, chunk, r.Slot)
	} else {
		defer func() { e.slots <- slot }()
		err = e.Copy(ctx, stage(e.net.PE(), slot), theirs, r.Len)
	}
	if err != nil {
		return none, err
	}
	return none, e.deliver(s, r.Offset, chunk, slot, peer.ByHost(targets))
}
