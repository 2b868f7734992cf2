package collective

import (
	"context"
	"slices"
	"sync"

	"shmemfs/heap"
	"shmemfs/internal/parallel"
	"shmemfs/job/rma"
)

// Within a host, a piece's operands and result stay in a core's cache. Across hosts, round trips cost more.
const nearPiece, farPiece = 256 << 10, heap.ViewBytes

// reduceBuffer holds the result of one piece, and room to get an operand.
type reduceBuffer struct{ result, operand [farPiece]byte }

var reduceBuffers = sync.Pool{New: func() any { return new(reduceBuffer) }}

// reduction is one member's part in a reduce.
type reduction struct {
	heap.Reduction
	dst, src rma.Place
	size     int64
}

// Reduce combines count elements at every member's src, and gives each the result at dst.
// Each element is combined in the members' order, so all get the same bits.
func (ts *Teams) Reduce(ctx context.Context, c Call, how heap.Reduction, dst, src rma.Place, count int64) error {
	r := &reduction{Reduction: how, dst: ts.own(dst, 0), src: ts.own(src, 0), size: count * how.Width}
	p := plan{input: span{r.src, r.size}, output: span{r.dst, r.size}}

	// In a small team with little data, each member reduces all of it, which saves an agreement.
	const smallTeam = 4
	if members := int64(ts.Size(c)); members <= smallTeam && r.size <= nearPiece/max(members-1, 1) {
		buffer := reduceBuffers.Get().(*reduceBuffer)
		defer reduceBuffers.Put(buffer)
		p.steps = append(p.steps, func(op *operation) error {
			return r.combine(op, buffer, 0, r.size, func(produce func([]byte) error) error { return produce(buffer.result[:r.size]) })
		})
		p.finish = func(op *operation) error {
			if op.abandoned.Err() != nil {
				return context.Cause(op.abandoned)
			}
			return r.dst.Write(op.abandoned, buffer.result[:r.size], r.dst.Offset)
		}
		return ts.run(ctx, c, p)
	}

	// Otherwise each member reduces one slice, and then gets the others' slices.
	if p.input.overlap(p.output).length > 0 && src.Offset != dst.Offset { // a member's result would overwrite another slice's input
		r.src = r.dst
		p.steps = append(p.steps, func(op *operation) error {
			op.overwrote.Store(true)
			return ts.engine.Copy(op.ctx, r.dst, p.input.Place, r.size)
		})
	}
	p.steps = append(p.steps, r.reduceOwnSlice, r.getOtherSlices)
	return ts.run(ctx, c, p)
}

// slice is the bytes that a member reduces.
func (r *reduction) slice(op *operation, rank int) (start, length int64) {
	const unit = 32 << 10 // below which fewer members do the work, in fewer messages
	each := (r.size/int64(len(op.team.members))/unit + 1) * unit
	start = min(int64(rank)*each, r.size)
	return start, min(each, r.size-start)
}

func (r *reduction) reduceOwnSlice(op *operation) error {
	workers, piece := 1, int64(nearPiece)
	if slices.ContainsFunc(op.team.members, func(pe int) bool { return !op.net.IsNear(pe) }) {
		workers, piece = parallel.Streams, farPiece
	}
	start, length := r.slice(op, op.team.rank)
	return parallel.Stripes(workers, length, piece, func(off, n int64) error {
		buffer := reduceBuffers.Get().(*reduceBuffer)
		defer reduceBuffers.Put(buffer)
		return r.combine(op, buffer, start+off, n, func(produce func([]byte) error) error {
			op.overwrote.Store(true)
			return r.dst.Fill(r.dst.Offset+start+off, n, produce)
		})
	})
}

// combine reduces n bytes at off. Once it has every operand it calls deliver, which has
// produce write the result to wherever that belongs. That saves copying it there.
func (r *reduction) combine(op *operation, buffer *reduceBuffer, off, n int64, deliver func(produce func([]byte) error) error) error {
	if op.ctx.Err() != nil {
		return context.Cause(op.ctx)
	}
	read := func(rank int, into []byte) (rma.View, error) {
		at := op.at(op.team.members[rank], r.src, off)
		return at.Read(op.ctx, into[:n], at.Offset)
	}
	first, err := read(0, buffer.result[:])
	if err != nil {
		return err
	}
	defer first.Release()
	soFar, last := first.Data, len(op.team.members)-1
	if last == 0 {
		return deliver(func(out []byte) error { copy(out, soFar); return nil })
	}
	for rank := 1; rank < last; rank++ {
		next, err := read(rank, buffer.operand[:])
		if err != nil {
			return err
		}
		r.Combine(buffer.result[:n], soFar, next.Data)
		next.Release()
		soFar = buffer.result[:n]
	}
	final, err := read(last, buffer.operand[:])
	if err != nil {
		return err
	}
	defer final.Release()
	return deliver(func(out []byte) error { r.Combine(out, soFar, final.Data); return nil })
}

func (r *reduction) getOtherSlices(op *operation) error {
	_, longest := r.slice(op, 0)
	return op.eachMember(longest, func(rank int) error {
		start, length := r.slice(op, rank)
		if rank == op.team.rank || length == 0 {
			return nil
		}
		op.overwrote.Store(true)
		return op.engine.Copy(op.ctx, op.own(r.dst, start), op.at(op.team.members[rank], r.dst, start), length)
	})
}
