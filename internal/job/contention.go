package job

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// Contention is what scripts are waiting for, on one PE or across the job.
type Contention struct {
	Collectives []Waiting    `json:"collectives"`
	Locks       []LockStatus `json:"locks"`
	Silent      []int        `json:"silent,omitempty"` // PEs that a survey did not hear from
}

// Waiting is a collective in progress.
type Waiting struct {
	Line    string `json:"line"`
	Members int    `json:"members"`
	PEs     []int  `json:"pes,omitempty"` // the members, unless they are every PE
	Arrived []int  `json:"arrived"`
	// WaitingFor is every member that has not written the line. One PE knows only
	// of those that are not up, or else of the one whose word it is waiting for.
	WaitingFor []int `json:"waiting_for"`
}

// LockStatus is a lock that is held.
type LockStatus struct {
	File  string `json:"file"`
	PE    int    `json:"pe"`
	Pid   uint32 `json:"pid"`
	Kind  string `json:"kind"`
	Mode  string `json:"mode"`
	Start uint64 `json:"start"`
	End   uint64 `json:"end"`
}

// contention is this PE's collectives, and the locks on its files.
func (j *Job) contention() Contention {
	c := Contention{Collectives: []Waiting{}, Locks: []LockStatus{}}
	for _, s := range j.Segments() {
		for _, l := range s.locks.Held() {
			kind := "fcntl"
			if l.Flock {
				kind = "flock"
			}
			c.Locks = append(c.Locks, LockStatus{j.File(j.PE(), s).String(), l.PE, l.Pid, kind, string(l.Mode), l.Start, min(l.End, uint64(max(s.Size()-1, 0)))})
		}
	}
	j.teams.mu.Lock()
	defer j.teams.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(j.teams.byKey)) {
		t := j.teams.byKey[key]
		i := slices.IndexFunc(t.operations, func(op *operation) bool { return !op.finished() })
		if i < 0 || key == privateTeam {
			continue
		}
		w := Waiting{Line: t.operations[i].line, Members: len(t.members), Arrived: []int{j.PE()}}
		if len(t.members) < j.NPEs() {
			w.PEs = t.members
		}
		w.WaitingFor = slices.DeleteFunc(slices.Clone(t.members), func(pe int) bool { return j.node.Member(pe).State == keyxchg.Up })
		if pe := t.era.awaitedPE(); len(w.WaitingFor) == 0 && pe >= 0 {
			w.WaitingFor = []int{pe}
		}
		c.Collectives = append(c.Collectives, w)
	}
	return c
}

// askContention takes the time that the PE has to answer for its subtree.
const askContention rpc.Method[time.Duration, Contention] = "contention"

// Survey asks every PE, down the job's tree. It waits only briefly for a silent one.
func (j *Job) Survey(ctx context.Context) Contention {
	c := j.surveyFrom(ctx, 0, 2*time.Second)
	for i := range c.Collectives {
		w := &c.Collectives[i]
		if w.WaitingFor = slices.Clone(w.PEs); w.PEs == nil {
			w.WaitingFor = j.Everyone()
		}
		slices.Sort(w.Arrived)
		w.WaitingFor = slices.DeleteFunc(w.WaitingFor, func(pe int) bool {
			_, arrived := slices.BinarySearch(w.Arrived, pe)
			return arrived
		})
	}
	slices.Sort(c.Silent)
	slices.SortStableFunc(c.Locks, func(a, b LockStatus) int { return strings.Compare(a.File, b.File) })
	return c
}

// surveyFrom goes round a PE that does not answer.
func (j *Job) surveyFrom(ctx context.Context, pe int, patience time.Duration) Contention {
	if pe == j.PE() {
		return j.surveyBelow(ctx, pe, j.contention(), patience)
	}
	var missing Contention
	if j.node.Member(pe).State == keyxchg.Up {
		patient, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		c, err := call(patient, j, pe, askContention, patience*3/4)
		if err == nil {
			return c
		}
		missing.Silent, patience = []int{pe}, patience/2
	}
	return j.surveyBelow(ctx, pe, missing, patience)
}

func (j *Job) survey(ctx context.Context, patience time.Duration) (Contention, error) {
	return j.surveyFrom(ctx, j.PE(), patience), nil
}

func (j *Job) surveyBelow(ctx context.Context, pe int, total Contention, patience time.Duration) Contention {
	var adding sync.Mutex
	var asking sync.WaitGroup
	for _, child := range keyxchg.Children(pe, j.NPEs()) {
		asking.Go(func() {
			c := j.surveyFrom(ctx, child, patience)
			adding.Lock()
			defer adding.Unlock()
			total.add(c)
		})
	}
	asking.Wait()
	return total
}

func (c *Contention) add(other Contention) {
	c.Locks, c.Silent = append(c.Locks, other.Locks...), append(c.Silent, other.Silent...)
	for _, w := range other.Collectives {
		if i := slices.IndexFunc(c.Collectives, func(mine Waiting) bool { return mine.Line == w.Line && slices.Equal(mine.PEs, w.PEs) }); i >= 0 {
			c.Collectives[i].Arrived = append(c.Collectives[i].Arrived, w.Arrived...)
		} else {
			c.Collectives = append(c.Collectives, w)
		}
	}
}
