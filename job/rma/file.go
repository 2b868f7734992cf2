package rma

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/peer"
	"shmemfs/job/state"
	"shmemfs/transport"
)

// File is one PE's part of a segment.
type File struct {
	PE      int
	Segment *state.Segment

	engine      *Engine
	incarnation int64  // of the PE when the file was opened; 0 if it was not
	locks       *Locks // taken through the same descriptor; may be nil
	unordered   bool
}

// File names a PE's part of a segment. pe must be in range.
func (e *Engine) File(pe int, s *state.Segment) File { return File{PE: pe, Segment: s, engine: e} }

// Size is the segment's length in bytes.
func (f File) Size() int64 { return f.Segment.Size() }

// Is reports whether f and other are the same memory.
func (f File) Is(other File) bool { return f.PE == other.PE && f.Segment == other.Segment }

func (f File) String() string {
	return fmt.Sprintf("pe/%d/%s", f.PE, f.engine.catalogue.Name(f.Segment))
}

// Incarnation is that of the file's PE when the file was opened. It is 0 for this PE's own files.
func (f File) Incarnation() int64 { return f.incarnation }

// Open reaches the file, and returns one that goes stale if its PE restarts.
func (f File) Open(ctx context.Context) (File, error) {
	if err := f.beginRead(ctx); err != nil {
		return f, err
	}
	a, err := f.reach(ctx) // A lost part can be opened, so that it can be written.
	if err != nil {
		return f, err
	}
	if a.Link != nil {
		f.incarnation = a.Link.Member().Incarnation
	}
	return f, a.done(nil)
}

// access is the right to use a file for one step.
type access struct {
	peer.Attachment // with no link or transport for this PE's own memory
	extent          *state.Extent
	lost            bool // see lost.go
}

// done ends the access, and passes its error on.
func (a access) done(err error) error {
	a.extent.Release()
	return a.check(err)
}

func (a access) check(err error) error {
	if a.Link != nil {
		return a.Link.Check(err)
	}
	return err
}

// mapped returns the memory, retained, if it is on this host.
func (a access) mapped() *heap.Segment {
	if memory, ok := a.Region.(*heap.Segment); ok && memory.Retain() {
		return memory
	}
	return nil
}

func (f File) reachToRead(ctx context.Context) (access, error) {
	if err := f.beginRead(ctx); err != nil {
		return access{}, err
	}
	a, err := f.reach(ctx)
	if err == nil && a.lost {
		return access{}, a.done(f.lostError())
	}
	return a, err
}

// reach finds the way to the file's memory, and connects to its PE if need be.
func (f File) reach(ctx context.Context) (access, error) {
	link, err := f.link(ctx)
	if err == nil {
		err = f.locks.Check() // after choosing the link, which may have replaced the one that held the locks
	}
	if err != nil {
		return access{}, err
	}
	lost, err := f.isLost(ctx, link)
	if err != nil {
		return access{}, err
	}
	e, err := f.Segment.Hold()
	if err != nil {
		return access{}, err
	}
	if link == nil {
		return access{peer.Attachment{Region: e.Memory}, e, lost}, nil
	}
	a, err := e.Parts.Over(ctx, link, e.Ref())
	if err != nil {
		e.Release()
		return access{}, err
	}
	return access{*a, e, lost}, nil
}

// link gives nil for a file of this PE's own.
func (f File) link(ctx context.Context) (*peer.Link, error) {
	if f.PE == f.engine.net.PE() {
		return nil, nil
	}
	l, err := f.engine.net.Link(ctx, f.PE)
	if err != nil {
		return nil, err
	}
	if f.incarnation != 0 && f.incarnation != l.Member().Incarnation {
		return nil, errno.New(syscall.ESTALE, "PE %d has restarted: open the file again", f.PE)
	}
	return l, nil
}

// Memory returns the file's memory, which the caller must Release, or nil if it is
// not on this host.
func (f File) Memory(ctx context.Context) (*heap.Segment, error) {
	a, err := f.reachToRead(ctx)
	if err != nil {
		return nil, err
	}
	return a.mapped(), a.done(nil)
}

// View is bytes that were read. They last until Release.
type View struct {
	Data   []byte
	memory *heap.Segment
}

// Release ends the view.
func (v View) Release() {
	if v.memory != nil {
		v.memory.Release()
	}
}

// Read gets len(buffer) bytes at off. Where it can, it shows the memory itself
// and leaves the buffer alone.
func (f File) Read(ctx context.Context, buffer []byte, off int64) (View, error) {
	a, err := f.reachToRead(ctx)
	if err != nil {
		return View{}, err
	}
	const worthAView = 1024 // and more than a word, which must be read whole
	if n := int64(len(buffer)); n >= worthAView {
		if memory := a.mapped(); memory != nil {
			if heap.CheckRange(off, n, memory.Size()) == nil {
				if data, ok := memory.Resident(off, n); ok {
					f.count(getting, n, 0)
					return View{data, memory}, a.done(nil)
				}
			}
			memory.Release()
		}
	}
	span := oneSpan(off, buffer)
	defer spareSpans.Put(span)
	return View{Data: buffer}, a.done(f.get(ctx, a, buffer, span[:]))
}

// Get fills p from the bytes at off.
func (f File) Get(ctx context.Context, p []byte, off int64) error {
	span := oneSpan(off, p)
	defer spareSpans.Put(span)
	return f.getSpans(ctx, p, span[:])
}

// Write puts data at off.
func (f File) Write(ctx context.Context, data []byte, off int64) error {
	span := oneSpan(off, data)
	defer spareSpans.Put(span)
	return f.putSpans(ctx, data, span[:])
}

// Fill has produce make the n bytes at off, at most heap.ViewBytes, of one of this PE's own files.
// Where it can, it gives produce the memory itself. It is a step of an operation, and waits for no earlier write.
func (f File) Fill(off, n int64, produce func([]byte) error) error {
	e, err := f.Segment.Hold()
	if err != nil {
		return err
	}
	defer e.Release()
	f.count(putting, n, 0)
	return e.Memory.Fill(off, n, produce)
}

func (f File) getSpans(ctx context.Context, local []byte, spans []heap.Span) error {
	a, err := f.reachToRead(ctx)
	if err != nil {
		return err
	}
	return a.done(f.get(ctx, a, local, spans))
}

func (f File) putSpans(ctx context.Context, local []byte, spans []heap.Span) error {
	w, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer f.endWrite(w)
	a, err := f.reach(ctx)
	if err != nil {
		return err
	}
	return a.done(f.put(a, local, spans))
}

// spareSpans keeps a plain get or put from allocating, which passing a slice to an interface would.
var spareSpans = sync.Pool{New: func() any { return new([1]heap.Span) }}

func oneSpan(off int64, local []byte) *[1]heap.Span {
	span := spareSpans.Get().(*[1]heap.Span)
	span[0] = heap.Span{Remote: off, Len: int64(len(local))}
	return span
}

// get stops soon after its caller abandons it, even if the file's PE is silent.
func (f File) get(ctx context.Context, a access, local []byte, spans []heap.Span) (err error) {
	start := clock()
	if far, ok := a.Region.(transport.Stoppable); ok {
		err = far.GetUntil(interrupt.Abandoned(ctx), local, spans)
	} else {
		err = a.Region.Get(local, spans)
	}
	if err == nil {
		f.count(getting, heap.Length(spans), clock()-start)
	}
	return err
}

func (f File) put(a access, local []byte, spans []heap.Span) error {
	start := clock()
	err := a.Region.Put(local, spans)
	if err == nil && a.lost {
		err = f.cover(a, spans)
	}
	if err == nil {
		f.count(putting, heap.Length(spans), clock()-start)
	}
	return err
}

// Apply runs ops on the file, in order.
func (f File) Apply(ctx context.Context, ops []heap.Op) error {
	if !slices.ContainsFunc(ops, func(op heap.Op) bool { return op.Kind != heap.Fetch }) {
		return f.ApplyHarmless(ctx, ops)
	}
	w, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer f.endWrite(w)
	a, err := f.reach(ctx)
	if err != nil {
		return err
	}
	if a.lost {
		return a.done(f.applyToLost(a, ops))
	}
	start := clock()
	if err := a.done(a.Region.Apply(ops)); err != nil {
		return MayHaveHappened(err)
	}
	f.count(applying, 0, clock()-start)
	return nil
}

// ApplyHarmless is Apply for ops that do no harm if they land late, such as loads and notes.
// Like a get, it stops when it is abandoned, and nothing waits for it.
func (f File) ApplyHarmless(ctx context.Context, ops []heap.Op) error {
	a, err := f.reachToRead(ctx)
	if err != nil {
		return err
	}
	start := clock()
	if far, ok := a.Region.(transport.Stoppable); ok {
		err = far.ApplyUntil(interrupt.Abandoned(ctx), ops)
	} else {
		err = a.Region.Apply(ops)
	}
	if err == nil {
		f.count(applying, 0, clock()-start)
	}
	return a.done(err)
}

// Zero clears n bytes at off.
func (f File) Zero(ctx context.Context, off, n int64) error {
	return f.Apply(ctx, []heap.Op{{Kind: heap.Zero, Offset: off, Args: [3]uint64{uint64(n)}}})
}
