package collective

import (
	"slices"

	"shmemfs/keyxchg"
)

// Waiting is a collective in progress.
type Waiting struct {
	Line    string `json:"line"`
	Members int    `json:"members"`
	PEs     []int  `json:"pes,omitempty"` // the members, unless they are every PE
	Arrived []int  `json:"arrived"`
	// WaitingFor is every member that has not written the line. One PE knows only
	// of those that are not up, or else of the one whose note it is waiting for.
	WaitingFor []int `json:"waiting_for"`
}

// Waiting lists the collectives that this PE is in.
func (ts *Teams) Waiting() []Waiting {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	all := []Waiting{}
	for _, t := range ts.active {
		if len(t.queue) == 0 {
			continue
		}
		op := t.queue[0]
		w := Waiting{Line: op.call.Line, Members: len(t.members), Arrived: []int{ts.net.PE()}}
		if len(t.members) < ts.net.NPEs() {
			w.PEs = t.members
		}
		w.WaitingFor = slices.DeleteFunc(slices.Clone(t.members), func(pe int) bool { return ts.net.Member(pe).State == keyxchg.Up })
		if pe := op.awaited.Load(); len(w.WaitingFor) == 0 && pe >= 0 {
			w.WaitingFor = []int{int(pe)}
		}
		all = append(all, w)
	}
	slices.SortFunc(all, func(a, b Waiting) int { return slices.Compare(a.PEs, b.PEs) })
	return all
}
