package rma

import (
	"context"
	"slices"

	"shmemfs/heap"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/parallel"
	"shmemfs/job/peer"
	"shmemfs/keyxchg/rpc"
)

// Place is an offset in a file.
type Place struct {
	File
	Offset int64
}

// Copy moves n bytes from src to dst, as memmove does.
func (e *Engine) Copy(ctx context.Context, dst, src Place, n int64) error {
	return e.CopySpans(ctx, dst.File, src.File, []heap.Span{{Local: dst.Offset, Remote: src.Offset, Len: n}})
}

// CopySpans moves each span, in order and as memmove does, from its Remote offset
// in src to its Local offset in dst. It may overwrite spans.
func (e *Engine) CopySpans(ctx context.Context, dst, src File, spans []heap.Span) error {
	for _, span := range spans {
		if err := heap.CheckRange(span.Local, span.Len, dst.Size()); err != nil {
			return err
		}
	}
	if err := heap.CheckSpans(spans, src.Size()); err != nil {
		return err
	}
	from, err := src.reachToRead(ctx)
	if err != nil {
		return err
	}
	defer from.extent.Release()
	w, err := dst.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer dst.endWrite(w)
	to, err := dst.reach(ctx)
	if err != nil {
		return err
	}
	defer to.extent.Release()

	var written []heap.Span
	for i := 0; to.lost && i < len(spans); i++ {
		written = append(written, heap.Span{Remote: spans[i].Local, Len: spans[i].Len})
	}
	target, source := to.mapped(), from.mapped()
	for _, memory := range []*heap.Segment{target, source} {
		if memory != nil {
			defer memory.Release()
		}
	}
	switch {
	case target != nil && source != nil:
		err = copyWithinHost(interrupt.Abandoned(ctx), target, source, spans, dst.Is(src))
		dst.count(putting, heap.Length(spans), 0)
	case target != nil:
		get := func(local []byte, spans []heap.Span) error { return src.get(ctx, from, local, spans) }
		err = from.check(copyAcrossHosts(from, dst, target, spans, func(spans []heap.Span) error { return target.Receive(spans, get) }))
	case source != nil:
		for i, span := range spans {
			spans[i].Local, spans[i].Remote = span.Remote, span.Local
		}
		put := func(local []byte, spans []heap.Span) error { return dst.put(to, local, spans) }
		err = to.check(copyAcrossHosts(to, src, source, spans, func(spans []heap.Span) error { return source.Send(spans, put) }))
	default:
		err = e.askToPull(to, from, src.PE, spans)
	}
	if err == nil && to.lost {
		err = dst.cover(to, written)
	}
	return MayHaveHappened(err)
}

// copyWithinHost copies between two mappings, or within one if they are the same memory.
// It works in pieces, and stops between two when ctx ends.
func copyWithinHost(ctx context.Context, target, source *heap.Segment, spans []heap.Span, same bool) error {
	const piece = 16 << 20
	if same {
		source = target // so that StoreFrom sees any overlap
	}
	move := func(spans []heap.Span) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return target.StoreFrom(source, spans)
	}
	if heap.Length(spans) <= piece {
		return move(spans)
	}
	for _, span := range spans {
		for part := range span.Pieces(piece, same) {
			if err := move([]heap.Span{part}); err != nil {
				return err
			}
		}
	}
	return nil
}

// copyAcrossHosts has move carry spans between a far file and the memory of a near one.
// One long span is shared among several streams, so that several cores encrypt and copy it.
func copyAcrossHosts(far access, near File, memory *heap.Segment, spans []heap.Span, move func([]heap.Span) error) error {
	const worthSplitting = 8 << 20
	if near.PE == near.engine.net.PE() {
		_, _ = far.Transport.Export(memory) // lets a NIC use it directly; otherwise the transport buffers
	}
	if len(spans) != 1 {
		return move(spans)
	}
	whole, share := spans[0], max(spans[0].Len, 1)
	if whole.Len >= worthSplitting {
		share = whole.Len/int64(parallel.Streams) + 1
	}
	return parallel.Stripes(parallel.Streams, whole.Len, share, func(off, n int64) error {
		return move([]heap.Span{{Local: whole.Local + off, Remote: whole.Remote + off, Len: n}})
	})
}

type pullRequest struct {
	Dst, Src peer.Ref
	SrcPE    int
	Spans    []heap.Span
}

const pullSpans rpc.Method[pullRequest, rpc.None] = "pull"

// askToPull has the destination's PE fetch the bytes. They then cross the network once,
// and the copy ends with this PE's link to the destination, like any other write to it.
func (e *Engine) askToPull(to, from access, srcPE int, spans []heap.Span) error {
	for some := range slices.Chunk(spans, batchSpans) {
		if _, err := peer.CallOver(e.net.Life(), to.Link, pullSpans, pullRequest{to.extent.Ref(), from.extent.Ref(), srcPE, some}); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) pull(ctx context.Context, r pullRequest) (rpc.None, error) {
	if err := e.net.CheckPE(r.SrcPE); err != nil {
		return rpc.None{}, err
	}
	dst, err := e.catalogue.Resolve(ctx, r.Dst)
	if err != nil {
		return rpc.None{}, err
	}
	src, err := e.catalogue.Resolve(ctx, r.Src)
	if err != nil {
		return rpc.None{}, err
	}
	return rpc.None{}, e.CopySpans(ctx, e.File(e.net.PE(), dst).Unordered(), e.File(r.SrcPE, src).Unordered(), r.Spans)
}

// Scratch makes a file that only this PE knows of, for use within one operation.
func (e *Engine) Scratch(size int64) (_ File, free func(), _ error) {
	s, free, err := e.catalogue.Scratch(size)
	return e.File(e.net.PE(), s).Unordered(), free, err
}
