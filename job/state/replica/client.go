package replica

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"shmemfs/internal/errno"
	"shmemfs/job/state/machine"
	"shmemfs/keyxchg"
)

// Ticket identifies a call of Propose, Read or Admit.
type Ticket uint64

// Outcome ends a call. Result is for Propose.
type Outcome struct {
	Ticket Ticket
	Result machine.Result
	Err    error
}

// Errors of an Outcome. A change that fails with one of them may still have been made.
var (
	ErrNoMajority = errno.New(syscall.EHOSTDOWN, "this PE cannot reach a majority of the PEs that keep the job's names")
	ErrReplaced   = errno.New(syscall.EHOSTDOWN, "another mount took this PE's number while it was away: unmount this one")
)

// client is this PE's own business with the leader.
type client struct {
	tickets     Ticket
	contact     int64 // where requests go: the leader, or the survivor of two voters
	contactTerm uint64
	sentTo      int64
	sentTerm    uint64
	resendAt    time.Duration
	fetchAt     time.Duration // when entries that this PE lacks may be asked for again
	// doubtSince is when this PE began to wait for a sign of a leader, or 0.
	doubtSince time.Duration

	queued  []proposal
	batch   *machine.Batch // on its way, or nil
	batchOf []Ticket       // 0 for a change that has been abandoned
	// vouchedFor is the last index that a leader is known to have committed. The survivor of two
	// voters may apply more, but the other would not show that, so it must not be acknowledged.
	vouchedFor uint64
	batches    uint64
	renewals   []machine.Target
	claims     []*claim
	sendAgain  bool // something about the roster has yet to be sent

	readers      []reader
	reads        uint64 // the number of the last read that was asked for
	askedAt      time.Duration
	asking       bool
	revokedUpTo  uint64
	leaseUntil   time.Duration
	leaseApplied uint64 // the lease counts once the state has reached this index
}

type proposal struct {
	ticket Ticket
	change machine.Change
}

// reader waits for the answer to a read that was asked for after it came, and then for that index.
type reader struct {
	ticket Ticket
	number uint64
	index  uint64 // 0 until the answer comes
}

// Propose asks for a change. It waits for the job to start.
func (n *Node) Propose(change machine.Change) Ticket {
	n.tickets++
	n.queued = append(n.queued, proposal{n.tickets, change})
	return n.tickets
}

// Read ends when the state holds every change that any PE had made or seen when it was
// called. It also asks for a lease. It waits for the job to start.
func (n *Node) Read() Ticket {
	n.tickets++
	n.readers = append(n.readers, reader{ticket: n.tickets, number: n.reads + 1})
	return n.tickets
}

// Abandon stops work on a call. A change that has been sent may still be made.
func (n *Node) Abandon(ticket Ticket) {
	n.queued = slices.DeleteFunc(n.queued, func(p proposal) bool { return p.ticket == ticket })
	n.readers = slices.DeleteFunc(n.readers, func(r reader) bool { return r.ticket == ticket })
	n.claims = slices.DeleteFunc(n.claims, func(c *claim) bool { return c.ticket == ticket })
	if i := slices.Index(n.batchOf, ticket); i >= 0 {
		n.batchOf[i] = 0
		if slices.Max(n.batchOf) == 0 {
			n.batch, n.batchOf = nil, nil
		}
	}
}

// Renew gives a member a new epoch as soon as there is a majority, unless it has had one by then.
func (n *Node) Renew(target machine.Target) {
	if !slices.Contains(n.renewals, target) {
		n.renewals, n.sendAgain = append(n.renewals, target), true
	}
}

// Doubt is how long this PE has waited for a sign of a leader.
func (n *Node) Doubt() time.Duration {
	if n.doubtSince == 0 {
		return 0
	}
	return n.now - n.doubtSince
}

// Stalled reports whether this PE has given up on reaching a majority, for now.
func (n *Node) Stalled() bool {
	return n.lacksMajority() && (n.doubtSince != 0 || n.leader != nil) || n.Doubt() > max(n.config.Timeout, ElectionTime)
}

func (n *Node) hasRequests() bool {
	return n.state.Started && (len(n.readers) > 0 || n.batch != nil) || len(n.claims) > 0 || len(n.renewals) > 0 || !n.isUp(n.id)
}

func (n *Node) doubt() { n.doubtSince = cmp.Or(n.doubtSince, n.now) }

// learnLeader takes what a message says about who leads.
func (n *Node) learnLeader(m Message) {
	switch {
	case m.Leader != 0 && m.Term >= n.contactTerm && !n.hasExited(m.Leader):
		n.contact, n.contactTerm = m.Leader, m.Term
		if m.Leader == m.From {
			n.doubtSince = 0
		}
	case m.Survivor && n.doubtSince != 0:
		n.contact = m.From
	case n.contact == 0 && m.Hint != n.id:
		n.contact = m.Hint
	}
	if m.Working {
		n.vouchedFor = max(n.vouchedFor, m.Applied)
	}
	if m.Stalled && m.From == n.parent {
		n.doubt()
	}
}

// request finishes the calls that it can, and sends the leader the rest.
func (n *Node) request() {
	switch {
	case n.lead != 0 && !n.lacksMajority():
		n.contact, n.contactTerm = n.lead, n.term
		if n.leader != nil {
			n.doubtSince = 0
		}
	case n.state.IsVoter(n.id):
		n.doubt()
		if n.isSurvivor() {
			n.contact = n.id
		}
	}
	n.finishBatch()
	n.finishReads()
	if n.Stalled() {
		n.failChanges(ErrNoMajority)
		if !n.mayFindSurvivor() {
			n.failReads(ErrNoMajority)
		}
	}
	// Requests follow a new leader at once. But PEs that disagree on whom to ask must not be able to keep this one switching.
	switches := n.contact != n.sentTo && (n.sentTo == 0 || n.contactTerm != n.sentTerm || n.now >= n.resendAt-beat*3/4)
	resend := n.now >= n.resendAt || switches
	if resend {
		n.resendAt, n.sentTo, n.sentTerm = n.now+beat, n.contact, n.contactTerm
	}
	if n.state.Started {
		n.sendBatch(resend)
		n.sendRead(resend)
	}
	n.sendRosterCommands(resend || n.sendAgain)
	n.sendAgain = false
}

// mayFindSurvivor reports whether one of two voters may still answer reads.
func (n *Node) mayFindSurvivor() bool {
	if n.state.IsVoter(n.id) {
		return n.isSurvivor()
	}
	return len(n.state.Voters) <= 2 && (!n.asking || n.now < n.askedAt+ElectionTime) &&
		slices.ContainsFunc(n.state.Voters, func(id int64) bool { return !n.isMissing(id) })
}

func (n *Node) toLeader(m Message) {
	if n.contact != n.id {
		n.doubt()
	}
	if n.contact != 0 {
		n.send(n.contact, m)
	}
}

func (n *Node) finish(o Outcome) {
	if o.Ticket != 0 {
		n.ready.Outcomes = append(n.ready.Outcomes, o)
	}
}

func (n *Node) finishBatch() {
	if n.isWorkingLeader() {
		n.vouchedFor = n.state.Index
	}
	session := n.state.Sessions[n.config.PE]
	if n.batch == nil || session.Index > n.vouchedFor || session.Number != n.batch.Number || len(session.Results) != len(n.batchOf) {
		return
	}
	for i, ticket := range n.batchOf {
		n.finish(Outcome{ticket, session.Results[i], session.Results[i].Err()})
	}
	n.batch, n.batchOf = nil, nil
}

func (n *Node) sendBatch(resend bool) {
	if n.batch == nil && len(n.queued) > 0 {
		n.batches++
		n.batch, resend = &machine.Batch{From: n.id, Number: n.batches}, true
		count := min(len(n.queued), machine.LongestBatch)
		for _, p := range n.queued[:count] {
			n.batch.Changes, n.batchOf = append(n.batch.Changes, p.change), append(n.batchOf, p.ticket)
		}
		n.queued = slices.Delete(n.queued, 0, count)
	}
	if n.batch != nil && resend {
		n.dropLease(n.reads) // That saves the leader from asking for it.
		n.toLeader(Message{Kind: propose, Command: &machine.Command{Batch: n.batch}, Number: n.reads})
	}
}

func (n *Node) sendRead(resend bool) {
	if !slices.ContainsFunc(n.readers, func(r reader) bool { return r.index == 0 }) {
		n.asking = false
		if resend && len(n.readers) > 0 { // The entries that they wait for were lost on the way.
			n.toLeader(Message{Kind: ping})
		}
		return
	}
	if !n.asking {
		n.reads++
		n.asking, n.askedAt, resend = true, n.now, true
	}
	if resend {
		n.toLeader(Message{Kind: askRead, Number: n.reads})
	}
}

func (n *Node) granted(m Message) {
	if !n.asking || m.Number != n.reads {
		return
	}
	n.asking = false
	for i := range n.readers {
		if r := &n.readers[i]; r.index == 0 && r.number <= m.Number {
			r.index = m.Applied
		}
	}
	// The lease is counted from the request, which was surely before the leader began to count.
	if m.Lease > 0 && m.Number > n.revokedUpTo {
		n.leaseUntil, n.leaseApplied = n.askedAt+min(m.Lease, leaseTime), m.Applied
	}
}

// dropLease gives up the lease, and any that is still on its way for the reads up to that number.
func (n *Node) dropLease(number uint64) { n.leaseUntil, n.revokedUpTo = 0, max(n.revokedUpTo, number) }

func (n *Node) usableLease() time.Duration {
	if n.state.Index < n.leaseApplied {
		return 0
	}
	return n.leaseUntil
}

func (n *Node) finishReads() {
	n.readers = slices.DeleteFunc(n.readers, func(r reader) bool {
		done := r.index != 0 && r.index <= n.state.Index
		if done {
			n.finish(Outcome{Ticket: r.ticket})
		}
		return done
	})
}

func (n *Node) sendRosterCommands(send bool) {
	n.renewals = slices.DeleteFunc(n.renewals, func(t machine.Target) bool { return !n.state.Accepts(machine.Command{Renew: &t}) })
	n.finishClaims()
	if !send {
		return
	}
	tell := func(c machine.Command) { n.toLeader(Message{Kind: propose, Command: &c}) }
	if self := n.state.Members[n.config.PE]; self.State == keyxchg.Down {
		tell(machine.Command{Return: self.Target()})
	}
	if n.Stalled() {
		return // The leader, if this is it, would only fill its log.
	}
	for _, target := range n.renewals {
		tell(machine.Command{Renew: &target})
	}
	for _, c := range n.claims {
		if c.sentAt == 0 || n.now >= c.sentAt+beat || c.behindVoter != n.state.IsVoter(c.Replaces) {
			c.sentAt, c.behindVoter = n.now, n.state.IsVoter(c.Replaces)
			tell(n.commandFor(c))
		}
	}
	for _, target := range n.suspects {
		tell(machine.Command{Down: &target})
	}
}

func (n *Node) failChanges(err error) {
	for _, ticket := range n.batchOf {
		n.finish(Outcome{Ticket: ticket, Err: err})
	}
	for _, p := range n.queued {
		n.finish(Outcome{Ticket: p.ticket, Err: err})
	}
	n.batch, n.batchOf, n.queued = nil, nil, nil
}

func (n *Node) failReads(err error) {
	for _, r := range n.readers {
		n.finish(Outcome{Ticket: r.ticket, Err: err})
	}
	n.readers, n.asking = nil, false
}

func (n *Node) failAll(err error) {
	n.failChanges(err)
	n.failReads(err)
	n.failClaims(err, true)
}
