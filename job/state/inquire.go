package state

import (
	"context"
	"time"

	"shmemfs/job/peer"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// A PE that has prepared a change may never hear how it ended, because it was away or
// PE 0 died while telling. So it asks. If no survivor was told to commit, none does.

// recallVerdict takes a change's stamp. It gives a verdict with no stamp if the PE has not heard.
const recallVerdict rpc.Method[int64, verdict] = "recall"

func (k *Catalogue) recall(_ context.Context, stamp int64) (verdict, error) {
	k.changes.mu.Lock()
	defer k.changes.mu.Unlock()
	for _, v := range []verdict{k.changes.lastCommit, k.changes.lastAbort} {
		if v.Stamp == stamp {
			return v, nil
		}
	}
	return verdict{}, nil
}

func (k *Catalogue) keepInquiring(p *plan) {
	for delay := 100 * time.Millisecond; ; delay = min(2*delay, 2*time.Second) {
		select {
		case <-p.finished:
			return
		case <-k.net.Life().Done():
			return
		case <-time.After(delay):
			k.inquire()
		}
	}
}

// inquire finishes the prepared change, if there is one and a PE knows how it ended.
func (k *Catalogue) inquire() {
	k.changes.mu.Lock()
	p := k.changes.prepared
	k.changes.mu.Unlock()
	if p == nil || k.net.PE() == 0 {
		return
	}
	ask := func(pe int) (answered, knew bool) {
		v, err := peer.Call(k.net.Life(), k.net, pe, recallVerdict, p.Stamp)
		if err == nil && v.Stamp == p.Stamp {
			_, _ = k.finish(k.net.Life(), v) // any below that miss it will ask in turn
		}
		return err == nil, v.Stamp == p.Stamp
	}
	// The nearest PE above that is there will pass the news on when it has any.
	for pe := keyxchg.Parent(k.net.PE()); pe != 0; pe = keyxchg.Parent(pe) {
		if answered, knew := ask(pe); knew || answered && k.net.Member(pe).Incarnation < p.Stamp {
			return
		}
	}
	for _, pe := range append([]int{0}, keyxchg.Children(0, k.net.NPEs())...) {
		if _, knew := ask(pe); knew {
			return
		}
	}
}
