// Package files holds the files that programs write into all/.
package files

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// Draft is a new segment that grows while its creator has it open. Writes go to
// this PE's part, and Sync sends them to the others.
type Draft struct {
	store *Store
	size  atomic.Int64

	mu        sync.Mutex
	segment   *state.Segment
	kind      kind
	published int64 // the size that the other PEs know
	reserved  int64
	unsent    []heap.Span
	sending   chan []heap.Span // while spans are on their way; it gives those that failed
}

// mostUnsent bounds the separate ranges that a draft remembers before it sends them.
const mostUnsent = 16384

// Store makes one PE's drafts.
type Store struct {
	net       *peer.Network
	catalogue *state.Catalogue
	engine    *rma.Engine
	made      made
}

// New makes a store.
func New(net *peer.Network, catalogue *state.Catalogue, engine *rma.Engine) *Store {
	return &Store{net: net, catalogue: catalogue, engine: engine}
}

// Create gives every PE an empty segment, which the caller may fill through the draft.
// It gives no draft for a segment that was there already and is kept.
func (st *Store) Create(ctx context.Context, name string, existing state.Existing) (*state.Segment, *Draft, error) {
	// The old bytes must not be thrown away when it is clear already that new ones cannot be written.
	if old := st.catalogue.Lookup(name); existing == state.Replace && old != nil && old.Size() > 0 {
		if err := st.awaitEveryone(ctx); err != nil {
			return nil, nil, err
		}
	}
	s, isNew, err := st.catalogue.Create(ctx, name, existing)
	if err != nil || !isNew {
		return s, nil, err
	}
	st.made.add(s)
	return s, &Draft{store: st, segment: s}, nil
}

// awaitEveryone is for a file's bytes, which need every PE although its name does not.
func (st *Store) awaitEveryone(ctx context.Context) error {
	_, err := st.net.Await(ctx, st.net.Everyone()...)
	return err
}

// Size is the length so far. It does not wait for other calls.
func (d *Draft) Size() int64 { return d.size.Load() }

// Read fills buffer with what the draft holds at off.
func (d *Draft) Read(_ context.Context, buffer []byte, off int64) (rma.View, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return rma.View{Data: buffer}, d.withMemory(func(memory *heap.Segment) error {
		_, err := memory.File().ReadAt(buffer, off)
		return err
	})
}

func (d *Draft) withMemory(use func(*heap.Segment) error) error {
	e, err := d.segment.Hold()
	if err != nil {
		return err
	}
	defer e.Release()
	return use(e.Memory)
}

// Write grows the draft as needed. It fails with ENOSPC if a PE could not hold it.
func (d *Draft) Write(ctx context.Context, data []byte, off int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.noteChangeLocked(false)
	return d.write(ctx, data, off)
}

func (d *Draft) write(ctx context.Context, data []byte, off int64) error {
	end := off + int64(len(data))
	if d.Size() == 0 { // The first write fails rather than the close, whose error a shell does not report.
		if err := d.store.awaitEveryone(ctx); err != nil {
			return err
		}
	}
	if err := d.reserve(ctx, end); err != nil {
		return err
	}
	err := d.withMemory(func(memory *heap.Segment) error {
		_, err := memory.File().WriteAt(data, off)
		return err
	})
	if err != nil {
		return err
	}
	d.size.Store(max(d.Size(), end))
	if n := len(d.unsent); n > 0 && d.unsent[n-1].Remote+d.unsent[n-1].Len == off {
		d.unsent[n-1].Len += int64(len(data))
	} else {
		d.unsent = append(d.unsent, heap.Span{Remote: off, Len: int64(len(data))})
	}
	if len(d.unsent) > mostUnsent {
		return d.sync(ctx)
	}
	d.sendAhead(ctx)
	return nil
}

// sendAhead starts to send a long draft while more is written. Each time the other PEs
// must grow the segment, so it waits for a share of the whole. Sync reports any failure.
func (d *Draft) sendAhead(ctx context.Context) {
	const least = 8 << 20
	if d.unsent[len(d.unsent)-1].Len < max(least, d.Size()/8) || d.sending != nil && len(d.sending) == 0 {
		return
	}
	if d.awaitSending(ctx) != nil || d.publish(ctx) != nil {
		return
	}
	segment, spans, sending := d.segment, d.unsent, make(chan []heap.Span, 1)
	d.unsent, d.sending = nil, sending
	d.store.net.Go(func() {
		left, _ := d.store.send(d.store.net.Life(), segment, spans)
		sending <- left
	})
}

func (d *Draft) awaitSending(ctx context.Context) error {
	if d.sending == nil {
		return nil
	}
	select {
	case left := <-d.sending:
		d.unsent, d.sending = append(left, d.unsent...), nil
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Reserve has every PE set room aside for a draft of that size.
func (d *Draft) Reserve(ctx context.Context, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.reserve(ctx, size)
}

// reserve asks for more than it needs while that is to be had, so that it seldom asks.
func (d *Draft) reserve(ctx context.Context, size int64) error {
	if size <= d.reserved {
		return nil
	}
	for extra := min(max(size, 1<<20), 1<<30); ; extra /= 16 {
		err := d.resize(ctx, state.Growth{Size: d.published, Reserve: max(size+extra, size)})
		if err == nil {
			d.reserved = size + extra
		}
		if errno.Of(err) != syscall.ENOSPC || extra == 0 {
			return err
		}
	}
}

func (d *Draft) resize(ctx context.Context, c state.Growth) error {
	c.From = d.published
	err := d.store.catalogue.Grow(ctx, d.segment, c)
	if err == nil {
		d.published = c.Size
	}
	return err
}

// Truncate sets the draft's length on every PE.
func (d *Draft) Truncate(ctx context.Context, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if size > 0 {
		d.noteChangeLocked(true)
	}
	if size < d.Size() {
		if err := d.restart(ctx, size); err != nil {
			return err
		}
	}
	if err := d.resize(ctx, state.Growth{Size: size}); err != nil {
		return err
	}
	d.size.Store(size)
	d.reserved = max(d.reserved, size)
	return nil
}

// restart replaces the segment with its first bytes, since memory that others may have mapped cannot shrink.
func (d *Draft) restart(ctx context.Context, keep int64) error {
	if err := d.awaitSending(ctx); err != nil {
		return err
	}
	var old *heap.Segment
	if err := d.withMemory(func(memory *heap.Segment) error { old = memory; memory.Retain(); return nil }); err != nil {
		return err
	}
	defer old.Release()
	s, _, err := d.store.Create(ctx, d.store.catalogue.Name(d.segment), state.Replace)
	if err != nil {
		return err
	}
	d.segment, d.published, d.reserved, d.unsent = s, 0, 0, nil
	d.size.Store(0)
	if d.kind == file {
		d.store.made.markFile(s)
	}
	const piece = 1 << 20
	buffer := make([]byte, piece)
	for off := int64(0); off < keep; off += piece {
		chunk := buffer[:min(piece, keep-off)]
		if _, err := old.File().ReadAt(chunk, off); err != nil {
			return err
		}
		if err := d.write(d.store.net.Life(), chunk, off); err != nil {
			return err
		}
	}
	return nil
}

// Zero clears a range on every PE.
func (d *Draft) Zero(ctx context.Context, off, n int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.sync(ctx); err != nil {
		return err
	}
	return d.store.engine.Everywhere(d.segment).Zero(ctx, off, n)
}

// Sync returns when every PE has what was written so far.
func (d *Draft) Sync(ctx context.Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sync(ctx)
}

func (d *Draft) publish(ctx context.Context) error {
	if d.Size() <= d.published {
		return nil
	}
	// If a PE is missing, the others must not show a size that they will get no bytes for.
	if err := d.store.awaitEveryone(ctx); err != nil {
		return err
	}
	return d.resize(ctx, state.Growth{Size: d.Size()})
}

func (d *Draft) sync(ctx context.Context) error {
	err := d.awaitSending(ctx)
	if err == nil {
		err = d.publish(ctx)
	}
	if err == nil && len(d.unsent) > 0 {
		d.unsent, err = d.store.send(ctx, d.segment, d.unsent)
	}
	return err
}

// send gives the other PEs spans of this one's part, and returns those that it could not.
func (st *Store) send(ctx context.Context, s *state.Segment, spans []heap.Span) ([]heap.Span, error) {
	for len(spans) > 0 {
		if err := st.engine.Everywhere(s).SendOwn(ctx, spans[0].Remote, spans[0].Len); err != nil {
			return spans, err
		}
		spans = spans[1:]
	}
	return nil, nil
}

// Close sends what is left, and fixes the segment's size.
func (d *Draft) Close() error {
	d.store.made.closing.RLock()
	defer d.store.made.closing.RUnlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.sync(d.store.net.Life()); err != nil {
		return err
	}
	d.published = d.segment.Size() // another PE may have sized it while it was empty
	return d.resize(d.store.net.Life(), state.Growth{Size: d.published, Seal: true})
}
