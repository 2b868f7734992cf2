// Package machine is what the PEs of a job agree on: who the members are, which of
// them vote, and which names exist.
//
// It is a pure state machine. It reads no clock and does no I/O, so PEs that apply the
// same commands in the same order hold the same state. Whatever needs a unique number
// takes the index of the log entry that made it: a member's incarnation, its epoch,
// and a segment's ID.
package machine

import (
	"encoding/json"
	"errors"
	"slices"

	"shmemfs/keyxchg"
)

// State is one PE's copy. Only its methods may change it.
type State struct {
	// Founding is a random number that tells this job from another of the same name.
	Founding uint64
	// Group identifies the Raft group. It rises each time that the job is re-formed.
	Group uint64
	// Index and Term are those of the last entry that was applied.
	Index, Term uint64
	// Started says that enough PEs have joined for names to change.
	Started bool
	// MayHaveLost says why changes may have been lost when the job was re-formed, if they may.
	MayHaveLost string

	Voters   []int64 // incarnations, in order
	Members  []Member
	Sessions map[int]Session // by PE
	Segments map[uint64]Segment

	// The rest is derived from the fields above.
	byIncarnation map[int64]int
	byName        map[Name]uint64
	reserved      int64
	tightest      *Room // nil when the roster has changed since it was worked out
	touched       Touched
}

// Command is one entry of the log. Exactly one field is set.
type Command struct {
	Join   *Join   `json:",omitempty"`
	Down   *Target `json:",omitempty"` // the member has left, has died or is silent
	Return *Target `json:",omitempty"` // the member was taken for down, but is still there
	Renew  *Target `json:",omitempty"` // the member gets a new epoch
	Start  bool    `json:",omitempty"`
	Batch  *Batch  `json:",omitempty"`
}

// Touched lists what has changed, so that a caller need not compare everything.
type Touched struct {
	Everything bool
	PEs        []int
	Segments   []uint64
}

// FirstIndex is the index of a new job's state. The numbers below it are free for
// segments that every PE has from its start.
const FirstIndex = 8

// New makes the state of a job that has only its founder.
func New(founding uint64, npes int, founder Member) *State {
	s := &State{
		Founding: founding, Index: FirstIndex, Term: 1, Voters: []int64{FirstIndex},
		Members: make([]Member, npes), Sessions: map[int]Session{}, Segments: map[uint64]Segment{},
	}
	for pe := range s.Members {
		s.Members[pe].Member = keyxchg.Member{PE: pe, State: keyxchg.Absent}
	}
	s.derive()
	s.join(Join{Member: founder})
	return s
}

// Snapshot encodes the state for Restore.
func (s *State) Snapshot() []byte {
	data, _ := json.Marshal(s) // Every field can be encoded.
	return data
}

// Restore decodes a snapshot of a job that has npes PEs.
func Restore(snapshot []byte, npes int) (*State, error) {
	s := new(State)
	if err := json.Unmarshal(snapshot, s); err != nil {
		return nil, err
	}
	valid := len(s.Members) == npes && len(s.Voters) > 0 && s.Sessions != nil && s.Segments != nil && s.Term > 0
	for pe, m := range s.Members {
		valid = valid && m.PE == pe
	}
	for id, segment := range s.Segments {
		valid = valid && segment.ID == id && id > FirstIndex && segment.Size >= 0
	}
	s.derive()
	for _, voter := range s.Voters {
		_, known := s.Find(voter)
		valid = valid && known
	}
	if !valid {
		return nil, errors.New("the snapshot of the job's state is malformed")
	}
	return s, nil
}

func (s *State) derive() {
	s.byIncarnation, s.byName = map[int64]int{}, map[Name]uint64{}
	for _, m := range s.Members {
		if m.State != keyxchg.Absent {
			s.byIncarnation[m.Incarnation] = m.PE
		}
	}
	for id, segment := range s.Segments {
		s.byName[segment.Name] = id
		s.reserved += segment.Reserved
	}
	s.touched = Touched{Everything: true}
}

// TakeTouched returns what has changed since it was last called.
func (s *State) TakeTouched() Touched {
	touched := s.touched
	s.touched = Touched{}
	return touched
}

// Encode makes the data of a log entry.
func (c Command) Encode() []byte {
	data, _ := json.Marshal(c) // Every field can be encoded.
	return data
}

// Apply applies the next entry of the log. One that is empty or malformed changes nothing.
func (s *State) Apply(index, term uint64, data []byte) {
	s.Index, s.Term = index, term
	var c Command
	if len(data) == 0 || json.Unmarshal(data, &c) != nil || !s.Accepts(c) {
		return
	}
	switch {
	case c.Join != nil:
		s.join(*c.Join)
	case c.Down != nil:
		s.markDown(c.Down.PE)
	case c.Return != nil:
		s.beginEpoch(c.Return.PE)
	case c.Renew != nil:
		s.beginEpoch(c.Renew.PE)
	case c.Start:
		s.Started = true
	case c.Batch != nil:
		s.applyBatch(*c.Batch)
	}
}

// Accepts reports whether a command would have an effect now. No command is accepted
// twice, so any of them may be sent again when it is not known to have arrived.
func (s *State) Accepts(c Command) bool {
	switch {
	case c.Join != nil:
		pe := c.Join.Member.PE
		return s.hasPE(pe) && s.Members[pe].Incarnation == c.Join.Replaces && !s.IsVoter(c.Join.Replaces)
	case c.Down != nil:
		return s.isIn(*c.Down, keyxchg.Up)
	case c.Return != nil:
		return s.isIn(*c.Return, keyxchg.Down)
	case c.Renew != nil:
		return s.isIn(*c.Renew, keyxchg.Up)
	case c.Start:
		return !s.Started
	case c.Batch != nil:
		m, known := s.Find(c.Batch.From)
		return s.Started && known && c.Batch.Number > s.Sessions[m.PE].Number
	}
	return false
}

// SetVoter applies an entry that adds or removes a voter. It reports false, and changes
// nothing, if that would add a PE that is no longer a member or remove the last voter.
func (s *State) SetVoter(index, term uint64, id int64, votes bool) bool {
	s.Index, s.Term = index, term
	m, known := s.Find(id)
	if !known || votes == s.IsVoter(id) || !votes && len(s.Voters) == 1 {
		return false
	}
	voters := slices.DeleteFunc(slices.Clone(s.Voters), func(voter int64) bool { return voter == id })
	if votes {
		voters = append(voters, id)
		slices.Sort(voters)
	}
	s.Voters = voters
	s.touched.PEs = append(s.touched.PEs, m.PE)
	return true
}

// Reform starts a new group whose only voter is first, and marks the lost members down.
//
// The new group's indexes start far above the old one's, so that no incarnation or
// segment ID is given out again even if the end of the old log was lost. salt keeps two
// groups apart if a user forces both sides of a partition to re-form.
func (s *State) Reform(first int64, lost []int64, salt uint32, mayHaveLost string) {
	s.Group = (s.Index>>32+1)<<32 + uint64(salt>>8)
	s.Index, s.Voters = s.Group, []int64{first}
	for _, id := range lost {
		if m, known := s.Find(id); known {
			s.markDown(m.PE)
		}
	}
	if mayHaveLost != "" {
		s.MayHaveLost = mayHaveLost
	}
	s.touched.Everything = true
}
