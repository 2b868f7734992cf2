package keyxchg

import (
	"context"
	"fmt"
	"slices"
	"time"

	"shmemfs/internal/block"
	"shmemfs/keyxchg/rpc"
)

const fanOut = 4

// Parent returns the PE directly above any but PE 0.
func Parent(pe int) int { return (pe - 1) / fanOut }

// Children returns the PEs directly below pe in the job's tree, whose root is PE 0.
func Children(pe, npes int) (children []int) {
	for child := fanOut*pe + 1; child <= fanOut*pe+fanOut && child < npes; child++ {
		children = append(children, child)
	}
	return children
}

const recordsPerMessage = 1024

const update rpc.Method[[]Member, rpc.None] = "update"

// liveBelow adds the nearest PEs below pe that are up, by epoch.
func (n *Node) liveBelow(pe int, found map[int64]Member) {
	for _, child := range Children(pe, n.config.NPEs) {
		if m := n.Member(child); m.State == Up {
			found[m.Epoch] = m
		} else {
			n.liveBelow(child, found)
		}
	}
}

// feedChildren keeps one feed running to each PE that hangs from this one.
func (n *Node) feedChildren() {
	feeds := map[int64]context.CancelFunc{}
	for {
		changed, wanted := n.Changed(), map[int64]Member{}
		n.liveBelow(n.config.PE, wanted)
		for epoch, stop := range feeds {
			if _, ok := wanted[epoch]; !ok {
				stop()
				delete(feeds, epoch)
			}
		}
		for epoch, child := range wanted {
			if feeds[epoch] == nil {
				ctx, stop := context.WithCancel(n.life)
				feeds[epoch] = stop
				n.running.Go(func() { n.watch(ctx, child) })
			}
		}
		select {
		case <-changed:
		case <-n.life.Done():
			return
		}
	}
}

// watch feeds a child, and tells PE 0 each time that it cannot.
func (n *Node) watch(ctx context.Context, child Member) {
	for {
		s := suspicion{child, isSilence(n.feed(ctx, child))}
		if ctx.Err() != nil {
			return
		}
		if n.config.PE == 0 {
			n.investigate(s)
		} else {
			_ = tellRoot(ctx, n, toReport, s) // if it is lost, the next round repeats it
		}
		_ = block.For(ctx, 250*time.Millisecond)
	}
}

func (n *Node) feed(ctx context.Context, child Member) error {
	stream, err := n.dial(ctx, child, toFeed, Topic{}, n.config.Timeout)
	if err != nil {
		return err
	}
	client := rpc.NewClient(stream, fmt.Sprint("PE ", child.PE), n.config.Timeout-n.lastChance())
	defer client.Close(context.Canceled)
	for version := 0; ; {
		changed := n.Changed()
		var records []Member
		records, version = n.since(version)
		for batch := range slices.Chunk(records, recordsPerMessage) {
			if _, err := update.Call(ctx, client, batch); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-client.Life().Done():
			return context.Cause(client.Life())
		case <-ctx.Done():
			return nil
		}
	}
}

// follow takes the roster from a parent for as long as that lasts.
func (n *Node) follow(parent Caller, stream *Stream) {
	n.mu.Lock()
	n.parents++
	n.wake()
	n.mu.Unlock()

	handlers := rpc.Handlers{}
	update.Handle(handlers, func(_ context.Context, records []Member) (rpc.None, error) {
		n.merge(records...)
		return rpc.None{}, nil
	})
	silent := rpc.Serve(n.life, stream, parent.Timeout-lastChance(parent.Timeout), handlers)

	n.mu.Lock()
	defer n.mu.Unlock()
	n.parents--
	n.orphanAt = time.Now()
	if parent.PE != 0 {
		n.orphanAt = n.orphanAt.Add(adoptionTime)
	} else if silent {
		n.patience = n.lastChance()
	}
	n.wake()
}
