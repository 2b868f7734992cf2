package replica

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"shmemfs/job/state/machine"
	"shmemfs/keyxchg"
)

// claim is a new daemon's request for a PE's number, which this PE passes on.
type claim struct {
	machine.Join
	ticket      Ticket
	replace     bool
	sentAt      time.Duration
	behindVoter bool // the number was a voter's when the claim was last sent
}

// Admit asks for a daemon to be made a member. The caller must have found that the
// member which it replaces does not answer. If the job has lost its majority, Admit
// re-forms it, provided that the lost PEs have exited or that replace, the user's word, says so.
func (n *Node) Admit(join machine.Join, replace bool) Ticket {
	n.tickets++
	n.claims, n.sendAgain = append(n.claims, &claim{Join: join, ticket: n.tickets, replace: replace}), true
	return n.tickets
}

// commandFor gives the next step for a claim. A voter must lose its vote before it is replaced.
func (n *Node) commandFor(c *claim) machine.Command {
	if old, _ := n.state.Find(c.Replaces); n.state.IsVoter(c.Replaces) {
		return machine.Command{Down: old.Target()}
	}
	return machine.Command{Join: &c.Join}
}

func (n *Node) finishClaims() {
	n.claims = slices.DeleteFunc(n.claims, func(c *claim) bool {
		switch holder := n.state.Members[c.Member.PE]; {
		case holder.Token == c.Member.Token:
			n.finish(Outcome{Ticket: c.ticket})
		case holder.Incarnation != c.Replaces:
			n.finish(Outcome{Ticket: c.ticket, Err: ErrOvertaken})
		default:
			return false
		}
		return true
	})
}

func (n *Node) failClaims(err error, evenWithReplace bool) {
	n.claims = slices.DeleteFunc(n.claims, func(c *claim) bool {
		fails := evenWithReplace || !c.replace
		if fails {
			n.finish(Outcome{Ticket: c.ticket, Err: err})
		}
		return fails
	})
}

// ErrOvertaken ends an Admit when the number turns out to have passed to another daemon.
var ErrOvertaken = errors.New("another mount has claimed the number meanwhile")

// SilentError ends an Admit when the job has no majority, and PEs that may still be alive do not answer.
type SilentError struct{ PEs []int }

func (e *SilentError) Error() string {
	return fmt.Sprintf("the job has lost its majority, and %s may only be cut off", describePEs(e.PEs))
}

func describePEs(pes []int) string {
	const most = 8
	switch {
	case len(pes) == 1:
		return fmt.Sprint("PE ", pes[0])
	case len(pes) > most:
		return fmt.Sprintf("PEs %v and %d more", pes[:most], len(pes)-most)
	}
	return fmt.Sprint("PEs ", pes)
}

// surveyTime is how long the members get to answer a survey.
const surveyTime = 2 * time.Second

// survey asks every member how far its log goes.
//
// A new claimant does not prove that an old voter has died, and two groups must never
// run at once. So the job is re-formed only if each member has answered or has exited,
// the voters that answered are no majority, and this PE is the first of them.
type survey struct {
	replace bool
	number  uint64
	began   time.Duration
	askAt   time.Duration

	answered map[int64]bool
	gone     map[int64]bool
	// newlyGone says that a member was found to have exited in this round. It may have
	// helped to commit an entry after another had answered, so all are asked again.
	newlyGone bool
	last      position
	whole     []byte // the state at the end of the best log, unless that is this PE's
}

func (s *survey) exited(id int64) {
	if s != nil && !s.gone[id] {
		s.gone[id], s.newlyGone = true, true
	}
}

func (n *Node) beginSurvey(replace bool) {
	if n.survey == nil {
		n.survey = &survey{gone: map[int64]bool{}}
		n.beginRound()
	}
	n.survey.replace = n.survey.replace || replace
}

func (n *Node) beginRound() {
	s := n.survey
	s.number, s.began, s.askAt = n.config.Random.Uint64(), n.now, 0
	s.answered, s.newlyGone = map[int64]bool{n.id: true}, false
}

// wholeLog returns the state after every entry in this PE's log, committed or not.
func (n *Node) wholeLog() *machine.State {
	state, _ := machine.Restore(n.state.Snapshot(), len(n.state.Members)) // It is this PE's own.
	for _, e := range n.log.between(state.Index, n.log.last().Index) {
		applyEntry(state, e)
	}
	return state
}

func (n *Node) tellLog(m Message) {
	reply := Message{Kind: tellLog, Number: m.Number, Last: n.log.last()}
	if reply.Last.after(m.Last) {
		reply.Whole = n.wholeLog().Snapshot()
	}
	n.answer(m, reply)
}

func (n *Node) toldLog(m Message) {
	s := n.survey
	if s == nil || m.Number != s.number || m.Applied > n.state.Index {
		return
	}
	s.answered[m.From] = true
	delete(s.gone, m.From)
	if m.Whole != nil && m.Last.after(s.last) {
		s.last, s.whole = m.Last, m.Whole
	}
}

func (n *Node) reform() {
	if len(n.claims) > 0 && n.now >= n.surveyAt && (n.Stalled() || n.Doubt() > electionTimeout) {
		n.beginSurvey(slices.ContainsFunc(n.claims, func(c *claim) bool { return c.replace }))
	}
	s := n.survey
	if s == nil {
		return
	}
	var silent []int
	var lost []int64
	voters := slices.DeleteFunc(slices.Clone(n.state.Voters), func(id int64) bool { return !s.answered[id] })
	// Unless half of the voters answer, this PE's state may be old. A member that it has as down may then have come back, and be voting.
	mayBeOld := 2*len(voters) < len(n.state.Voters)
	ask := n.now >= s.askAt
	for _, m := range n.state.Members {
		if id := m.Incarnation; (m.State == keyxchg.Up || n.state.IsVoter(id) || mayBeOld && m.State == keyxchg.Down) && !s.answered[id] {
			lost = append(lost, id)
			if s.gone[id] {
				continue
			}
			silent = append(silent, m.PE)
			if ask {
				s.askAt = n.now + beat
				n.send(id, Message{Kind: askLog, Number: s.number, Last: n.log.last()})
			}
		}
	}
	switch {
	case 2*len(voters) > len(n.state.Voters): // They can elect a leader.
	case len(silent) > 0 && n.now < s.began+surveyTime:
		return
	case mayBeOld && n.now < s.began+surveyTime/2:
		// Every member that this PE knows of may have been replaced while it was away. This gives the job the time to find it.
		return
	case len(silent) > 0 && !s.replace:
		n.failClaims(&SilentError{silent}, false)
	case s.newlyGone:
		n.beginRound()
		n.reform()
		return
	case n.reformer(voters) != n.id:
		n.send(n.reformer(voters), Message{Kind: askReform, Replace: s.replace})
	default:
		n.startNewGroup(lost, silent, len(voters))
	}
	n.survey, n.surveyAt = nil, n.now+beat
}

// reformer chooses the same PE for everyone who surveys: the oldest voter that is left, or else the oldest member.
func (n *Node) reformer(voters []int64) int64 {
	if len(voters) > 0 {
		return voters[0]
	}
	var oldest int64
	for id := range n.survey.answered {
		if n.isUp(id) && (oldest == 0 || id < oldest) {
			oldest = id
		}
	}
	if oldest == 0 {
		return n.id
	}
	return oldest
}

func (n *Node) startNewGroup(lost []int64, silent []int, votersLeft int) {
	s, state := n.survey, n.wholeLog()
	if s.last.after(n.log.last()) {
		if best, err := machine.Restore(s.whole, len(state.Members)); err == nil {
			state = best
		}
	}
	if _, known := state.Find(n.id); !known {
		return // The best log has replaced this PE.
	}
	var warning string
	switch voters := len(n.state.Voters); {
	case len(silent) > 0:
		warning = fmt.Sprintf("the job was re-formed with -o replace while %s did not answer", describePEs(silent))
	case 2*votersLeft < voters:
		warning = fmt.Sprintf("the job was re-formed after it lost %d of its %d voters at once", voters-votersLeft, voters)
	}
	state.Reform(n.id, lost, n.config.Random.Uint32(), warning)
	n.startGroup(state)
	n.collectTouched()
	for _, m := range state.Members {
		if s.answered[m.Incarnation] && m.Incarnation != n.id {
			n.send(m.Incarnation, Message{Kind: feed})
		}
	}
	for _, c := range n.claims {
		c.sentAt = 0
	}
	n.elect()
}
