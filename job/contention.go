package job

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"shmemfs/job/collective"
	"shmemfs/job/peer"
	"shmemfs/job/rma/locks"
	"shmemfs/job/state"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// Contention is what scripts are waiting for, on one PE or across the job.
type Contention struct {
	Collectives []collective.Waiting `json:"collectives"`
	Locks       []LockStatus         `json:"locks"`
	LockWaiters []LockStatus         `json:"lock_waiters"` // for each file, in the order in which they came
	Lines
	Silent []int `json:"silent,omitempty"` // PEs that a survey did not hear from
}

// LockStatus is a lock that is held or waited for.
type LockStatus struct {
	File  string `json:"file"`
	PE    int    `json:"pe"`
	Pid   uint32 `json:"pid"`
	Kind  string `json:"kind"`
	Mode  string `json:"mode"`
	Start uint64 `json:"start"`
	End   uint64 `json:"end"`
}

// contention is this PE's collectives and lines, and the locks on its files.
func (j *Job) contention() Contention {
	c := Contention{Collectives: j.Teams.Waiting(), Locks: []LockStatus{}, LockWaiters: []LockStatus{}, Lines: j.ownLines()}
	for _, s := range j.Catalogue.Segments() {
		table := j.RMA.LockTable(s)
		if table == nil {
			continue
		}
		c.Locks = append(c.Locks, j.describeLocks(s, table.Held())...)
		c.LockWaiters = append(c.LockWaiters, j.describeLocks(s, table.Waiting())...)
	}
	return c
}

func (j *Job) describeLocks(s *state.Segment, list []locks.Lock) (described []LockStatus) {
	file, last := j.RMA.File(j.Peers.PE(), s).String(), uint64(max(s.Size()-1, 0))
	for _, l := range list {
		kind := "fcntl"
		if l.Flock {
			kind = "flock"
		}
		described = append(described, LockStatus{file, l.PE, l.Pid, kind, string(l.Mode), l.Start, min(l.End, last)})
	}
	return described
}

// askContention takes the time that the PE has to answer for its subtree.
const askContention rpc.Method[time.Duration, Contention] = "contention"

// Survey asks every PE, down the job's tree. It waits only briefly for a silent one.
func (j *Job) Survey(ctx context.Context) Contention {
	const patience = 2 * time.Second
	c, reached := j.ask(ctx, 0, patience)
	if !reached {
		c = j.surveyBelow(ctx, 0, c, patience/2)
	}
	for i := range c.Collectives {
		w := &c.Collectives[i]
		w.WaitingFor = slices.Clone(w.PEs)
		if w.PEs == nil {
			w.WaitingFor = j.Peers.Everyone()
		}
		slices.Sort(w.Arrived)
		w.WaitingFor = slices.DeleteFunc(w.WaitingFor, func(pe int) bool {
			_, arrived := slices.BinarySearch(w.Arrived, pe)
			return arrived
		})
	}
	slices.Sort(c.Silent)
	for _, list := range [][]LockStatus{c.Locks, c.LockWaiters} {
		slices.SortStableFunc(list, func(a, b LockStatus) int { return strings.Compare(a.File, b.File) })
	}
	return c
}

// ask has a PE answer for itself and the PEs below it. It reports false if that PE is down or silent.
func (j *Job) ask(ctx context.Context, pe int, patience time.Duration) (_ Contention, reached bool) {
	if pe != j.Peers.PE() && j.Peers.Member(pe).State != keyxchg.Up {
		return Contention{}, false
	}
	patient, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c, err := peer.Call(patient, j.Peers, pe, askContention, patience*3/4)
	if err != nil {
		return Contention{Silent: []int{pe}}, false
	}
	return c, true
}

func (j *Job) survey(ctx context.Context, patience time.Duration) (Contention, error) {
	return j.surveyBelow(ctx, j.Peers.PE(), j.contention(), patience), nil
}

// surveyBelow adds the answers of the PEs below pe to total.
func (j *Job) surveyBelow(ctx context.Context, pe int, total Contention, patience time.Duration) Contention {
	var adding sync.Mutex
	j.Peers.FanOut(pe, func(child, bypassed int) bool {
		c, reached := j.ask(ctx, child, patience>>min(bypassed, 2))
		adding.Lock()
		defer adding.Unlock()
		total.add(c)
		return reached
	})
	return total
}

func (c *Contention) add(other Contention) {
	c.Locks, c.Silent = append(c.Locks, other.Locks...), append(c.Silent, other.Silent...)
	c.LockWaiters = append(c.LockWaiters, other.LockWaiters...)
	c.Lines.add(other.Lines)
	for _, w := range other.Collectives {
		if i := slices.IndexFunc(c.Collectives, func(mine collective.Waiting) bool { return mine.Line == w.Line && slices.Equal(mine.PEs, w.PEs) }); i >= 0 {
			c.Collectives[i].Arrived = append(c.Collectives[i].Arrived, w.Arrived...)
		} else {
			c.Collectives = append(c.Collectives, w)
		}
	}
}
