package collective

import (
	"context"
	"slices"

	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/job/rma"
	"shmemfs/keyxchg"
)

// Every place that a collective is given is in one of this PE's own files, and its range has been checked.

// at is the place that lies skip bytes after p, in a member's part of the same segment.
func (ts *Teams) at(pe int, p rma.Place, skip int64) rma.Place {
	return rma.Place{File: ts.engine.File(pe, p.Segment).Unordered(), Offset: p.Offset + skip}
}

func (ts *Teams) own(p rma.Place, skip int64) rma.Place { return ts.at(ts.net.PE(), p, skip) }

// eachMember runs do for each member's rank, to get about that many bytes from it. Each PE
// starts with itself, so that they do not all descend on the same one.
func (op *operation) eachMember(bytes int64, do func(rank int) error) error {
	members := op.team.members
	return op.engine.EachPE(members, bytes, func(i int) error { return do((op.team.rank + i) % len(members)) })
}

// Collect gives every member all the members' n bytes at src, in order, at dst.
func (ts *Teams) Collect(ctx context.Context, c Call, dst, src rma.Place, n int64) error {
	return ts.exchange(ctx, c, dst, src, n, 0)
}

// AllToAll gives member k block k of each member's src, in order, at dst.
func (ts *Teams) AllToAll(ctx context.Context, c Call, dst, src rma.Place, n int64) error {
	return ts.exchange(ctx, c, dst, src, n, n)
}

// Size is the number of members that a call has.
func (ts *Teams) Size(c Call) int {
	if c.Members == nil {
		return ts.net.NPEs()
	}
	return len(c.Members)
}

// exchange has each member get a block from each other one. Its block lies stride bytes into src for each of its rank.
func (ts *Teams) exchange(ctx context.Context, c Call, dst, src rma.Place, n, stride int64) error {
	count := int64(ts.Size(c))
	p := plan{input: span{ts.own(src, 0), rma.Span(count, n, stride)}, output: span{dst, count * n}}
	getInto := func(op *operation, to rma.Place) error {
		return op.eachMember(n, func(rank int) error {
			return ts.engine.Copy(op.ctx, ts.own(to, int64(rank)*n), ts.at(op.team.members[rank], src, int64(op.team.rank)*stride), n)
		})
	}
	if p.input.overlap(p.output).length == 0 {
		p.steps = append(p.steps, func(op *operation) error { return getInto(op, dst) })
		return ts.run(ctx, c, p)
	}
	// The result waits in other memory until every member has read this one's source.
	var aside rma.Place
	free := func() {}
	defer func() { free() }()
	p.steps = append(p.steps, func(op *operation) error {
		file, release, err := ts.engine.Scratch(count * n)
		if err != nil {
			return err
		}
		aside.File, free = file, release
		return getInto(op, aside)
	})
	p.finish = func(op *operation) error {
		op.overwrote.Store(true)
		return ts.engine.Copy(op.abandoned, ts.own(dst, 0), aside, count*n)
	}
	return ts.run(ctx, c, p)
}

// A broadcast is cut into chunks, so that a PE can pass one on while it gets the next.
const (
	smallestChunk = 1 << 20
	mostChunks    = 16
	firstChunk    = 128 // the step of its note, which no agreement has
)

// Broadcast copies n bytes of the root's file to the same place on every member.
func (ts *Teams) Broadcast(ctx context.Context, c Call, root int, at rma.Place, n int64) error {
	p := plan{steps: []func(*operation) error{func(op *operation) error { return op.broadcast(root, at, n) }}}
	if root == ts.net.PE() {
		p.input = span{ts.own(at, 0), n}
	}
	return ts.run(ctx, c, p)
}

// broadcast gets each chunk from this PE's parent, and then tells its children that they can get it from here.
func (op *operation) broadcast(root int, at rma.Place, n int64) (failure error) {
	me := op.net.PE()
	if me == root {
		return nil // its children know from the first agreement that its bytes are there
	}
	parent, children := broadcastTree(op.generation.members, root, me)
	size := max(smallestChunk, (n+mostChunks-1)/mostChunks)
	if parent == root && len(children) == 0 {
		size = n
	}
	for step, off := uint8(firstChunk), int64(0); off < n; step, off = step+1, off+size {
		var said opinion
		if parent != root {
			var err error
			if said, err = op.await(parent, step); err != nil {
				return err
			}
		}
		if said.reason == 0 {
			failure = op.engine.Copy(op.ctx, op.own(at, off), op.at(parent, at, off), min(size, n-off))
		}
		if failure != nil {
			said.reason = reasonOf(errno.Of(failure), me)
		}
		for _, child := range children {
			op.post(child, step, said)
		}
		if said.reason != 0 {
			break // the PE that failed reports it in the last agreement
		}
	}
	return failure
}

// broadcastTree places a PE in the tree of a broadcast. One PE of each host gets the bytes over
// the network, down a binary tree of hosts, and the others of its host copy them from it.
func broadcastTree(members []keyxchg.Member, root, pe int) (parent int, children []keyxchg.Member) {
	byNumber := func(pe int) int {
		i, _ := slices.BinarySearchFunc(members, pe, func(m keyxchg.Member, pe int) int { return m.PE - pe })
		return i
	}
	first := byNumber(root)
	hosts := peer.ByHost(slices.Concat(members[first:], members[:first]))
	i := slices.IndexFunc(hosts, func(host []int) bool { return slices.Contains(host, pe) })
	if pe != hosts[i][0] {
		return hosts[i][0], nil
	}
	for _, host := range hosts[min(2*i+1, len(hosts)):min(2*i+3, len(hosts))] {
		children = append(children, members[byNumber(host[0])])
	}
	for _, neighbour := range hosts[i][1:] {
		children = append(children, members[byNumber(neighbour)])
	}
	return hosts[(i-1)/2][0], children
}
