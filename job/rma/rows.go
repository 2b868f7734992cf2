package rma

import (
	"context"
	"encoding/binary"
	"math/bits"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/state"
)

// MostRows bounds the rows of one strided copy, gather or scatter.
const MostRows = 1 << 27

// Strided is rows that start at a place, Stride bytes apart.
type Strided struct {
	Place
	Stride int64
}

// rows is a transfer between evenly spaced rows and rows anywhere in a table.
type rows struct {
	flat        Strided
	table       *state.Segment
	locate      func(row int64) (pe int, off int64)
	count, size int64
	toTable     bool
}

// Span returns the bytes from the start of the first of count rows to the end of
// the last, or a negative number if that overflows.
func Span(count, size, stride int64) int64 {
	if count == 0 {
		return 0
	}
	high, low := bits.Mul64(uint64(count-1), uint64(stride))
	if high != 0 || int64(low) < 0 {
		return -1
	}
	return int64(low) + size
}

// CopyStrided moves count rows of size bytes, as if through a buffer. The caller has checked the ranges.
func (e *Engine) CopyStrided(ctx context.Context, dst, src Strided, count, size int64) error {
	if count == 1 || dst.Stride == size && src.Stride == size {
		return e.Copy(ctx, dst.Place, src.Place, count*size)
	}
	if _, err := src.Open(ctx); err != nil {
		return err
	}
	return e.transfer(ctx, src.File, rows{dst, src.Segment, src.locate, count, size, false})
}

func (s Strided) locate(row int64) (int, int64) { return s.PE, s.Offset + row*s.Stride }

// Indexed describes a gather or a scatter. The caller has checked the ranges of Packed and Index.
type Indexed struct {
	Table       File // its PE may be EveryPE
	Packed      Place
	Index       Place
	Count, Size int64
}

// Gather packs the table's rows that the index numbers.
func (e *Engine) Gather(ctx context.Context, x Indexed) error { return e.indexed(ctx, x, false) }

// Scatter is the reverse of Gather. Of two rows with one number, the later wins.
func (e *Engine) Scatter(ctx context.Context, x Indexed) error { return e.indexed(ctx, x, true) }

func (e *Engine) indexed(ctx context.Context, x Indexed, toTable bool) error {
	index := make([]byte, 8*x.Count) // a copy, so that what was checked is what is used
	if err := x.Index.Get(ctx, index, x.Index.Offset); err != nil {
		return err
	}
	number := func(row int64) int64 { return int64(binary.LittleEndian.Uint64(index[8*row:])) }
	perPE := x.Table.Size() / x.Size
	total := perPE * int64(e.net.NPEs())
	locate := func(row int64) (int, int64) { n := number(row); return int(n / perPE), n % perPE * x.Size }
	if x.Table.PE != EveryPE {
		total = perPE
		locate = func(row int64) (int, int64) { return x.Table.PE, number(row) * x.Size }
	}
	for row := range x.Count {
		if n := number(row); n < 0 || n >= total {
			return errno.New(syscall.ERANGE, "INDEX: entry %d is row %d, and the table has %d rows of %d bytes", row, n, total, x.Size)
		}
	}
	return e.transfer(ctx, x.Table, rows{Strided{x.Packed, x.Size}, x.Table.Segment, locate, x.Count, x.Size, toTable})
}

// transfer is one operation, however many gets and puts it takes. table's PE may be EveryPE.
func (e *Engine) transfer(ctx context.Context, table File, r rows) error {
	if _, err := r.flat.Open(ctx); err != nil {
		return err
	}
	dst, src := r.flat.File, table
	if r.toTable {
		dst, src = src, dst
	}
	if err := src.beginRead(ctx); err != nil {
		return err
	}
	w, err := dst.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer dst.endWrite(w)
	// From here a signal does not end it: a repeat could read rows, or an index, that it had overwritten.
	ctx = interrupt.Abandoned(ctx)
	if !r.overlap() {
		return MayHaveHappened(e.moveRows(ctx, r))
	}
	buffer, free, err := e.Scratch(Span(r.count, r.size, r.size))
	if err != nil {
		return err
	}
	defer free()
	packed := Strided{Place{File: buffer}, r.size}
	first := rows{packed, r.table, r.locate, r.count, r.size, r.toTable}
	second := rows{packed, r.flat.Segment, r.flat.locate, r.count, r.size, !r.toTable}
	if r.toTable {
		first, second = second, first
	}
	if err := e.moveRows(ctx, first); err != nil {
		return err
	}
	return MayHaveHappened(e.moveRows(ctx, second))
}

func (r rows) overlap() bool {
	start := r.flat.Offset
	end := start + Span(r.count, r.size, r.flat.Stride)
	for row := int64(0); r.table == r.flat.Segment && row < r.count; row++ {
		if pe, off := r.locate(row); pe == r.flat.PE && off < end && start < off+r.size {
			return true
		}
	}
	return false
}

// rowSpans is the spans of some rows, by the PE of the table that they lie on.
type rowSpans struct {
	byPE [][]heap.Span
	pes  []int // that have any
}

var rowBuffers = sync.Pool{New: func() any { return new(rowSpans) }}

func (b *rowSpans) fill(r rows, npes int, start, end int64) {
	for _, pe := range b.pes {
		b.byPE[pe] = b.byPE[pe][:0]
	}
	b.pes = b.pes[:0]
	if len(b.byPE) < npes {
		b.byPE = make([][]heap.Span, npes)
	}
	for row := start; row < end; row++ {
		pe, off := r.locate(row)
		span := heap.Span{Local: r.flat.Offset + row*r.flat.Stride, Remote: off, Len: r.size}
		if r.toTable {
			span.Local, span.Remote = span.Remote, span.Local
		}
		if len(b.byPE[pe]) == 0 {
			b.pes = append(b.pes, pe)
		}
		b.byPE[pe] = append(b.byPE[pe], span)
	}
}

func (e *Engine) moveRows(ctx context.Context, r rows) error {
	const rowsAtOnce = 1 << 17
	b := rowBuffers.Get().(*rowSpans)
	defer rowBuffers.Put(b)
	for start := int64(0); start < r.count; start += rowsAtOnce {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		b.fill(r, e.net.NPEs(), start, min(start+rowsAtOnce, r.count))
		err := e.EachPE(b.pes, r.count*r.size, func(i int) error {
			dst, src := r.flat.Unordered(), e.File(b.pes[i], r.table).Unordered()
			if r.toTable {
				dst, src = src, dst
			}
			return e.CopySpans(ctx, dst, src, b.byPE[b.pes[i]])
		})
		if err != nil {
			return err
		}
	}
	return nil
}
