package job

import (
	"context"
	"time"

	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// A PE that has prepared a change may never hear how it ended, because it was away or
// PE 0 died while telling. So it asks. If no survivor was told to commit, none does.

// recallVerdict takes a change's stamp. It gives a verdict with no stamp if the PE has not heard.
const recallVerdict rpc.Method[int64, verdict] = "recall"

func (j *Job) recall(_ context.Context, stamp int64) (verdict, error) {
	j.changes.mu.Lock()
	defer j.changes.mu.Unlock()
	for _, v := range []verdict{j.changes.lastCommit, j.changes.lastAbort} {
		if v.Stamp == stamp {
			return v, nil
		}
	}
	return verdict{}, nil
}

func (j *Job) keepInquiring(p *plan) {
	for delay := 100 * time.Millisecond; ; delay = min(2*delay, 2*time.Second) {
		select {
		case <-p.settled:
			return
		case <-j.life.Done():
			return
		case <-time.After(delay):
			j.inquire()
		}
	}
}

// inquire finishes the prepared change, if there is one and a PE knows how it ended.
func (j *Job) inquire() {
	j.changes.mu.Lock()
	p := j.changes.prepared
	j.changes.mu.Unlock()
	if p == nil || j.PE() == 0 {
		return
	}
	ask := func(pe int) (answered, knew bool) {
		v, err := call(j.life, j, pe, recallVerdict, p.Stamp)
		if err == nil && v.Stamp == p.Stamp {
			_, _ = j.finish(j.life, v) // any below that miss it will ask in turn
		}
		return err == nil, v.Stamp == p.Stamp
	}
	// The nearest PE above that is there will pass the news on when it has any.
	for pe := keyxchg.Parent(j.PE()); pe != 0; pe = keyxchg.Parent(pe) {
		if answered, knew := ask(pe); knew || answered && j.node.Member(pe).Incarnation < p.Stamp {
			return
		}
	}
	for _, pe := range append([]int{0}, keyxchg.Children(0, j.NPEs())...) {
		if _, knew := ask(pe); knew {
			return
		}
	}
}
