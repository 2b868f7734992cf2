package machine

import (
	"cmp"
	"math"
	"slices"

	"shmemfs/keyxchg"
)

// Member is one PE, with what it announced when it joined.
type Member struct {
	keyxchg.Member
	// Place is equal for PEs that would be lost together, because they share a host.
	Place string `json:",omitempty"`
	// Budget is the memory that the segments of all the PEs of its Node may take, and
	// BudgetOf says what sets that.
	Budget   int64  `json:",omitempty"`
	BudgetOf string `json:",omitempty"`
}

// Join gives a PE's number to a new daemon.
type Join struct {
	Member Member
	// Replaces is the incarnation that has the number now, or 0. Of two daemons that
	// claim one number at once, only the first is therefore admitted.
	Replaces int64
}

// Target names a member in one epoch, so that a late command cannot touch a later one.
type Target struct {
	PE    int
	Epoch int64
}

// Target names the member as it is now.
func (m Member) Target() *Target { return &Target{m.PE, m.Epoch} }

func (s *State) hasPE(pe int) bool { return pe >= 0 && pe < len(s.Members) }

func (s *State) isIn(t Target, state keyxchg.State) bool {
	return s.hasPE(t.PE) && s.Members[t.PE].Epoch == t.Epoch && s.Members[t.PE].State == state
}

// Find returns the member that has an incarnation, unless it has been replaced.
func (s *State) Find(incarnation int64) (Member, bool) {
	pe, known := s.byIncarnation[incarnation]
	if !known {
		return Member{}, false
	}
	return s.Members[pe], true
}

// IsVoter reports whether an incarnation votes.
func (s *State) IsVoter(incarnation int64) bool { return slices.Contains(s.Voters, incarnation) }

// Joined counts the PEs that have ever joined.
func (s *State) Joined() int { return len(s.byIncarnation) }

func (s *State) join(j Join) {
	m := j.Member
	m.Incarnation, m.Restarted = int64(s.Index), j.Replaces != 0
	delete(s.byIncarnation, j.Replaces)
	delete(s.Sessions, m.PE)
	s.Members[m.PE], s.byIncarnation[m.Incarnation] = m, m.PE
	s.beginEpoch(m.PE)
}

func (s *State) beginEpoch(pe int) {
	s.Members[pe].State, s.Members[pe].Epoch = keyxchg.Up, int64(s.Index)
	s.touched.PEs, s.tightest = append(s.touched.PEs, pe), nil
}

func (s *State) markDown(pe int) {
	s.Members[pe].State = keyxchg.Down
	s.touched.PEs, s.tightest = append(s.touched.PEs, pe), nil
}

// WantedVoters chooses who should vote, among the members that are up. It keeps the
// leader, and as many of the present voters as it can.
//
// Voters are on different hosts: five if there are that many, otherwise three, or two in
// a job of two hosts. A job on one host has up to three voters there.
func (s *State) WantedVoters(leader int64) []int64 {
	rank := func(m *Member) int {
		switch {
		case m.Incarnation == leader:
			return 0
		case s.IsVoter(m.Incarnation):
			return 1
		}
		return 2
	}
	var candidates []*Member
	for pe := range s.Members {
		if m := &s.Members[pe]; m.State == keyxchg.Up || m.Incarnation == leader {
			candidates = append(candidates, m)
		}
	}
	slices.SortStableFunc(candidates, func(a, b *Member) int { return cmp.Compare(rank(a), rank(b)) })

	const few, many = 3, 5
	var wanted []int64
	var places []string
	for _, m := range candidates {
		if len(places) < many && !slices.Contains(places, m.Place) {
			wanted, places = append(wanted, m.Incarnation), append(places, m.Place)
		}
	}
	switch len(places) {
	case 1:
		for _, m := range candidates[1:min(few, len(candidates))] {
			wanted = append(wanted, m.Incarnation)
		}
	case many - 1: // A fourth voter would not let the job lose any more of them.
		wanted = wanted[:few]
	}
	return wanted
}

// Room is the memory that segments may take on the PE that has the least.
type Room struct {
	Bytes   int64
	PE      int
	Sharers int // how many PEs divide that PE's budget
}

// Reserved is the memory that the segments take on each PE, or may grow to.
func (s *State) Reserved() int64 { return s.reserved }

// Room returns the limit on Reserved.
func (s *State) Room() Room {
	if s.tightest == nil {
		sharers := map[string]int{}
		for _, m := range s.Members {
			if m.State == keyxchg.Up {
				sharers[m.Node]++
			}
		}
		s.tightest = &Room{Bytes: math.MaxInt64}
		for _, m := range s.Members {
			if n := sharers[m.Node]; m.State == keyxchg.Up && m.Budget/int64(n) < s.tightest.Bytes {
				*s.tightest = Room{m.Budget / int64(n), m.PE, n}
			}
		}
	}
	return *s.tightest
}
