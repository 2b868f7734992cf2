package replica

import (
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"shmemfs/job/state/machine"
)

// leadership is what a PE keeps while it leads in one term.
//
// Leases rest on one rule: a new leader changes no name for leaseTime after its election.
// So a leader that a majority still followed at time T knows that no other will change a
// name before T + leaseTime, and until then it can vouch for its own state.
type leadership struct {
	term      uint64
	beatAt    time.Duration
	electedAt time.Duration

	// working says that an entry of this term has been applied, and so all earlier ones.
	working     bool
	changesFrom time.Duration
	last        uint64 // the index of the last entry in the log
	lastChange  uint64 // of the last that changes names
	lastVoters  uint64 // of the last that changes the voters

	sureUntil  time.Duration // T + leaseTime
	confirmsAt time.Duration // when a majority may be asked again
	leases     map[int64]*lease

	requests []request        // in order of arrival
	batches  map[int64]uint64 // the number of each member's last batch in requests or in the log
	wanted   []int64          // the voters that there should be; nil after the roster changes
	busy     bool

	// These are for callDownMember.
	callAt     time.Duration
	lastCalled int
	exited     map[int]int64 // the incarnation of each PE that is known to have exited
}

type lease struct {
	number    uint64 // of the read that it was granted for
	until     time.Duration
	revokedAt time.Duration
}

// request is a read or a proposal that has yet to be answered.
type request struct {
	Message
	arrived time.Duration
	inLog   bool
	after   uint64 // the entry that must be applied first
}

func newLeadership(term uint64, now time.Duration) *leadership {
	return &leadership{term: term, electedAt: now, beatAt: now + beat, leases: map[int64]*lease{}, batches: map[int64]uint64{}, exited: map[int]int64{}}
}

func (l *leadership) isBusy() bool { return l != nil && (l.busy || len(l.requests) > 0) }

// prolongLeases allows for a time that may not have passed for other PEs, if this one's
// clock has jumped. It leaves alone what had ended before that.
func (l *leadership) prolongLeases(before, by time.Duration) {
	if l == nil || by == 0 {
		return
	}
	l.electedAt += by
	if l.changesFrom > before {
		l.changesFrom += by
	}
	for id, held := range l.leases {
		if held.until <= before {
			delete(l.leases, id)
		}
		held.until += by
	}
}

// released ends a lease that its holder has given back.
func (l *leadership) released(m Message) {
	if l != nil && l.leases[m.From] != nil && l.leases[m.From].number <= m.Number {
		delete(l.leases, m.From)
	}
}

// confirmed takes Raft's word that a majority followed this PE after the time in context.
func (l *leadership) confirmed(context []byte) {
	if l != nil {
		l.sureUntil = max(l.sureUntil, time.Duration(binary.LittleEndian.Uint64(context))+leaseTime)
		l.confirmsAt = 0
	}
}

// serve takes a read or a proposal.
func (n *Node) serve(m Message) {
	l := n.leader
	switch {
	case m.Kind == askRead && n.isSurvivor():
		n.answer(m, Message{Kind: grantRead, Number: m.Number})
	case l == nil:
		if m.From != n.id {
			n.answer(m, Message{Kind: pong}) // That says who leads.
		}
	case m.Kind == askRead:
		l.requests = slices.DeleteFunc(l.requests, func(r request) bool { return r.From == m.From && r.Kind == askRead && r.Number < m.Number })
		l.requests = append(l.requests, request{Message: m, arrived: n.now, after: l.lastChange})
	case m.Command == nil:
	case m.Command.Down != nil:
		n.accuse(*m.Command.Down) // The reporter may be the one that is cut off.
		n.answer(m, Message{Kind: pong})
	case m.Command.Batch != nil && m.Command.Batch.Number <= l.batches[m.From]:
		n.answer(m, Message{Kind: pong})
	default:
		if m.Command.Batch != nil {
			l.released(m)
			l.batches[m.From] = m.Command.Batch.Number
		}
		l.requests = append(l.requests, request{Message: m, arrived: n.now})
	}
}

func (n *Node) isWorkingLeader() bool { return n.leader != nil && n.state.Term == n.leader.term }

func (n *Node) leadGroup() {
	if l := n.leader; l != nil && n.now >= l.beatAt {
		l.beatAt = n.now + beat
		n.raft.Tick()
		n.drainRaft()
	}
	l := n.leader
	if l == nil || n.state.Term != l.term {
		return
	}
	if !l.working {
		l.working, l.last = true, n.log.last().Index
		if n.state.Started { // No lease is granted before that.
			l.changesFrom = l.electedAt + withDrift(leaseTime)
		}
	}
	l.busy = false
	n.arrangeVoters()
	n.startJob()
	n.callDownMember()
	n.proposeRequests()
	n.answerRequests()
}

func (n *Node) appendCommand(c machine.Command) {
	if l := n.leader; l != nil && l.working && n.state.Accepts(c) && n.raft.Propose(c.Encode()) == nil {
		l.last++
	}
}

// arrangeVoters takes one step towards the voters that the job should have. It removes
// a voter that is down before it adds another, since each would otherwise raise the majority.
func (n *Node) arrangeVoters() {
	l := n.leader
	if n.state.Index < l.lastVoters {
		return
	}
	if l.wanted == nil {
		l.wanted = n.state.WantedVoters(n.id)
	}
	var add, remove int64
	for _, id := range l.wanted {
		if n.state.IsVoter(id) {
			continue
		}
		l.busy = true
		if n.isResponsive(id) {
			add = id
		}
	}
	for _, id := range n.state.Voters {
		if slices.Contains(l.wanted, id) {
			continue
		}
		if !n.isUp(id) {
			add, remove = 0, id
			break
		}
		if !l.busy {
			remove = id
		}
	}
	if id := max(add, remove); id != 0 && n.raft.ProposeConfChange(voterChange(id, add != 0)) == nil {
		l.last++
		l.lastVoters = l.last
	}
}

// startJob allows changes once it is clear that this is no second job beside an older one.
func (n *Node) startJob() {
	l, joined, npes := n.leader, n.state.Joined(), len(n.state.Members)
	if n.state.Started || 2*joined <= npes || n.state.Index < l.last {
		return
	}
	if joined < npes && n.now < n.born+FoundingTime {
		l.busy = true
		return
	}
	n.appendCommand(machine.Command{Start: true})
}

// proposeRequests puts waiting proposals in the log.
func (n *Node) proposeRequests() {
	l := n.leader
	mayChange := slices.ContainsFunc(l.requests, request.isHeldChange) && n.revokeLeases()
	// With a second voter about to be added, a change should not rest on one copy.
	mayChange = mayChange && (len(n.state.Voters) > 1 || len(l.wanted) == 1)
	// A voter must know that it is one of two before it takes a change: see commitWhatBothHold.
	mayChange = mayChange && n.state.Index >= l.lastVoters
	for i := range l.requests {
		r := &l.requests[i]
		if r.Kind != propose || r.inLog || r.isHeldChange() && !mayChange {
			continue
		}
		n.appendCommand(*r.Command)
		r.inLog, r.after = true, l.last
		if r.Command.Batch != nil {
			l.lastChange = l.last
		}
	}
}

func (r request) isHeldChange() bool { return r.Kind == propose && !r.inLog && r.Command.Batch != nil }

// revokeLeases asks for every lease back, and reports whether none is left.
func (n *Node) revokeLeases() bool {
	l := n.leader
	for _, id := range slices.Sorted(maps.Keys(l.leases)) {
		switch held := l.leases[id]; {
		case n.now >= held.until:
			delete(l.leases, id)
		case held.revokedAt == 0 || n.now >= held.revokedAt+beat:
			held.revokedAt = n.now
			n.send(id, Message{Kind: revoke, Number: held.number})
		}
	}
	return len(l.leases) == 0 && n.now >= l.changesFrom
}

func (n *Node) answerRequests() {
	l := n.leader
	if slices.ContainsFunc(l.requests, func(r request) bool { return r.Kind == askRead }) {
		n.confirmLeadership()
	}
	quiet := n.state.Started && n.state.Index >= l.lastChange && !slices.ContainsFunc(l.requests, request.isHeldChange)
	l.requests = slices.DeleteFunc(l.requests, func(r request) bool {
		switch {
		case r.isHeldChange() && n.now > r.arrived+ElectionTime:
			// Its sender may have given up, and sends it again if not.
			delete(l.batches, r.From)
		case r.Kind == askRead && n.isSurvivor():
			n.answer(r.Message, Message{Kind: grantRead, Number: r.Number})
		case r.isHeldChange() || n.state.Index < r.after || r.Kind == askRead && n.now >= l.sureUntil:
			return false
		case r.Kind == askRead:
			n.grant(r.Message, quiet)
		case r.From != n.id && r.Leader == 0:
			n.answer(r.Message, Message{Kind: pong})
		}
		return true
	})
}

// confirmLeadership keeps sureUntil well ahead, so that leases are worth having.
func (n *Node) confirmLeadership() {
	l := n.leader
	switch {
	case n.neededByAll() && n.state.Index >= l.lastVoters:
		l.sureUntil = n.now + leaseTime // No other PE can be elected without this one's vote.
	case l.sureUntil < n.now+leaseTime*3/4 && n.now >= l.confirmsAt:
		l.confirmsAt = n.now + beat
		n.raft.ReadIndex(binary.LittleEndian.AppendUint64(nil, uint64(n.now-leaseTime/16)))
	}
}

// grant answers a read. While names are changing it gives no lease, which it would only have to take back.
func (n *Node) grant(m Message, withLease bool) {
	l, reply := n.leader, Message{Kind: grantRead, Number: m.Number}
	if withLease {
		reply.Lease = l.sureUntil - n.now
		held := &lease{number: m.Number, until: n.now + withDrift(reply.Lease)}
		if old := l.leases[m.From]; old != nil {
			held.number, held.until = max(held.number, old.number), max(held.until, old.until)
		}
		l.leases[m.From] = held
	}
	n.answer(m, reply)
}
