package job

import (
	"context"
	"runtime"
	"slices"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg/rpc"
)

// Place is an offset in a file.
type Place struct {
	File
	Offset int64
}

// Copy moves n bytes from src to dst, as memmove does.
func (j *Job) Copy(ctx context.Context, dst, src Place, n int64) error {
	return j.CopySpans(ctx, dst.File, src.File, []heap.Span{{Local: dst.Offset, Remote: src.Offset, Len: n}})
}

// CopySpans moves each span, in order and as memmove does, from its Remote offset
// in src to its Local offset in dst. It may overwrite spans.
func (j *Job) CopySpans(ctx context.Context, dst, src File, spans []heap.Span) error {
	for _, span := range spans {
		if err := heap.CheckRange(span.Local, span.Len, dst.Size()); err != nil {
			return err
		}
	}
	if err := heap.CheckSpans(spans, src.Size()); err != nil {
		return err
	}
	to, err := dst.reach(ctx)
	if err != nil {
		return err
	}
	from, err := src.reach(ctx)
	if err != nil {
		_ = to.done(nil)
		return err
	}
	target, source := to.mapped(), from.mapped()
	for _, memory := range []*heap.Segment{target, source} {
		if memory != nil {
			defer memory.Release()
		}
	}
	switch {
	case target != nil && source != nil:
		err = copyWithin(target, source, spans, dst.Is(src))
		dst.count(putting, heap.Length(spans), 0)
	case target != nil:
		err = from.link.blame(src.exchange(from, getting, dst, target, spans))
		target.Ring()
	case source != nil:
		for i, span := range spans {
			spans[i].Local, spans[i].Remote = span.Remote, span.Local
		}
		err = to.link.blame(dst.exchange(to, putting, src, source, spans))
	default:
		err = j.delegate(to, from, src.PE, spans)
	}
	to.extent.release()
	from.extent.release()
	return MayHaveHappened(err)
}

func copyWithin(target, source *heap.Segment, spans []heap.Span, same bool) error {
	return heap.Guard(func() error {
		if !same {
			return target.StoreFrom(source, spans)
		}
		defer target.Ring()
		for _, span := range spans { // through one mapping, so that copy sees any overlap
			copy(target.Bytes()[span.Local:], target.Bytes()[span.Remote:][:span.Len])
		}
		return nil
	})
}

// A span this long is split among streams, so that several cores encrypt and copy it.
const worthSplitting = 8 << 20

var streams = min(max(runtime.NumCPU()/2, 1), 4)

// exchange moves spans between a remote file and the memory of a near one.
func (f File) exchange(a access, way activity, near File, memory *heap.Segment, spans []heap.Span) error {
	if near.PE == f.job.PE() {
		_, _ = a.transport.Export(memory) // lets a NIC use it directly; otherwise the transport buffers
	}
	move := func(spans []heap.Span) error {
		if len(spans) == 1 {
			memory.Populate(spans[0].Local, spans[0].Len)
		}
		return f.move(a, way, memory.Bytes(), spans)
	}
	if len(spans) != 1 || spans[0].Len < worthSplitting {
		return move(spans)
	}
	whole := spans[0]
	return atOnce(streams, func(i int) error {
		start, end := whole.Len/int64(streams)*int64(i), whole.Len/int64(streams)*int64(i+1)
		if i == streams-1 {
			end = whole.Len
		}
		return move([]heap.Span{{Local: whole.Local + start, Remote: whole.Remote + start, Len: end - start}})
	})
}

type pullRequest struct {
	Dst, Src ref
	SrcPE    int
	Spans    []heap.Span
}

const pullSpans rpc.Method[pullRequest, rpc.None] = "pull"

// delegate has the destination's PE fetch the bytes, so they cross the network once,
// and a late copy is fenced like any other operation on that PE.
func (j *Job) delegate(to, from access, srcPE int, spans []heap.Span) error {
	for some := range slices.Chunk(spans, batchSpans) {
		if _, err := pullSpans.Call(j.life, to.link.client, pullRequest{to.extent.ref(), from.extent.ref(), srcPE, some}); err != nil {
			return err
		}
	}
	return nil
}

func (j *Job) pull(ctx context.Context, r pullRequest) (rpc.None, error) {
	if err := j.CheckPE(r.SrcPE); err != nil {
		return rpc.None{}, err
	}
	dst, err := j.resolve(ctx, r.Dst)
	if err != nil {
		return rpc.None{}, err
	}
	src, err := j.resolve(ctx, r.Src)
	if err != nil {
		return rpc.None{}, err
	}
	return rpc.None{}, j.CopySpans(ctx, j.File(j.PE(), dst), j.File(r.SrcPE, src), r.Spans)
}

// CheckPE fails with ENOENT unless the job has such a PE.
func (j *Job) CheckPE(pe int) error {
	if pe < 0 || pe >= j.NPEs() {
		return errno.New(syscall.ENOENT, "there is no PE %d: they are numbered 0 to %d", pe, j.NPEs()-1)
	}
	return nil
}

// scratch makes memory that only this PE knows of.
func (j *Job) scratch(size int64) (f File, free func(), err error) {
	if err := j.checkRoom(size); err != nil {
		return File{}, nil, err
	}
	memory, err := heap.New("scratch", size, nil)
	if err != nil {
		return File{}, nil, err
	}
	s := newSegment(0, "", memory)
	return j.File(j.PE(), s), func() { j.free(s.current.Load()) }, nil
}
