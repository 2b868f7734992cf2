package job

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"shmemfs/job/peer"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

// A restart makes the job as good as new, but for its files. Every PE calls PrepareRestart
// once its processes have gone, and when all have done that, every PE calls Restart.

// keepFiles tells PE 0 the ids of the segments that are files. Only the PE that made one knows.
const keepFiles rpc.Method[[]uint64, rpc.None] = "keep-files"

// keptFiles is what PE 0 has been told for the coming restart.
type keptFiles struct {
	mu  sync.Mutex
	ids map[uint64]bool
}

func (k *keptFiles) add(_ context.Context, ids []uint64) (rpc.None, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.ids == nil {
		k.ids = map[uint64]bool{}
	}
	for _, id := range ids {
		k.ids[id] = true
	}
	return rpc.None{}, nil
}

func (k *keptFiles) take() map[uint64]bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	ids := k.ids
	k.ids = nil
	return ids
}

// PrepareRestart returns when nothing that this PE's processes wrote is still on its way.
func (j *Job) PrepareRestart(ctx context.Context) error {
	j.Files.AwaitCloses()
	_ = j.RMA.NewFence().Wait(ctx)                 // it no longer matters whether those writes succeeded
	if err := j.Catalogue.Flush(ctx); err != nil { // a killed process may have begun an alloc
		return err
	}
	_, err := peer.Call(ctx, j.Peers, 0, keepFiles, j.Files.Made())
	return err
}

// Restart removes the segments that are not files, zeroes this PE's heap unless keepHeap is
// set, and has collectives count afresh. count is the number of restarts, this one included.
func (j *Job) Restart(ctx context.Context, count int, keepHeap bool) error {
	j.Teams.Restart(count)
	heap := j.Catalogue.Lookup(state.HeapName)
	if !keepHeap {
		if err := j.RMA.File(j.Peers.PE(), heap).Zero(ctx, 0, heap.Size()); err != nil {
			return fmt.Errorf("zeroing the heap of PE %d: %w", j.Peers.PE(), err)
		}
	}
	if j.Peers.PE() != 0 {
		return nil
	}
	if err := j.Catalogue.Group.Sync(ctx); err != nil {
		return err
	}
	files := j.kept.take()
	for _, s := range j.Catalogue.Segments() {
		if s == heap || files[s.ID] {
			continue
		}
		name := j.Catalogue.Name(s)
		if err := j.Catalogue.Free(ctx, name); err != nil && !errors.Is(err, syscall.ENOENT) {
			return fmt.Errorf("removing segment %q: %w", name, err)
		}
	}
	return nil
}
