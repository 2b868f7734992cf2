// Package replica keeps one PE's copy of the job's state in step with the others'.
//
// A Node is pure: it has no goroutine, socket or clock. Its owner tells it the time and
// what has arrived, and then calls Ready to learn what to send and what has finished.
// Members are named by their incarnations, so a daemon that restarts with no memory is
// a new member and never forgets a vote.
//
//   - Up to five members vote. They order the log with etcd's Raft (log.go).
//   - The others get committed entries from their parent in a tree, and from anyone
//     who finds them behind. Neighbours in the tree also watch each other (watch.go).
//   - A lookup needs a lease, or the leader's word on how far to catch up (client.go).
//     The leader takes every lease back, or waits for it to end, before it puts a change
//     of names in the log. So lookups and changes are linearizable (leader.go).
//   - A job that has lost its majority for good is re-formed (reform.go).
package replica

import (
	"math/rand/v2"
	"time"

	"go.etcd.io/raft/v3"

	"shmemfs/job/state/machine"
)

// These times are the same on every PE, whatever its timeout.
const (
	// beat is the time between the leader's heartbeats, and between attempts at anything.
	beat = 200 * time.Millisecond
	// electionTimeout is the least silence after which voters give up their leader.
	electionTimeout = 4 * beat
	// leaseTime is the longest that a lease lasts.
	leaseTime = time.Second
	// ElectionTime is long enough for a majority to find a new leader and get back to work.
	ElectionTime = 3 * time.Second
	// FoundingTime is how long the survivors of an older job get to find its restarted
	// founder, before a job that lacks some of its PEs counts as new.
	FoundingTime = 400 * time.Millisecond
)

// withDrift stretches a time that another PE measures. Its clock may run slower, and this
// PE's may jump ahead by up to a beat without Tick noticing.
func withDrift(d time.Duration) time.Duration { return d + d/16 + beat }

// Config is what a node needs besides the state.
type Config struct {
	PE      int
	Timeout time.Duration // how long a member may be silent
	Random  *rand.Rand
	// KeptEntries is how many applied entries the log keeps for PEs that lag. It holds up to twice that.
	KeptEntries uint64
}

// Node is one member. It is not safe for concurrent use.
type Node struct {
	config Config
	id     int64
	state  *machine.State

	now, due, born time.Duration
	ready          Ready
	toSelf         []Message

	log        *storage
	raft       *raft.RawNode // nil until it is needed
	lead       int64         // whom Raft follows, or 0
	term       uint64
	campaignAt time.Duration
	ledAt      time.Duration // when the leader was last heard
	acked      position      // what this PE last acknowledged to a leader
	ackedAt    time.Duration
	onBoth     uint64 // the last index known to be in the logs of both this PE and its leader

	leader *leadership // nil unless this PE leads
	survey *survey     // nil unless it is trying to re-form the job
	// surveyAt is when the next survey may begin.
	surveyAt time.Duration

	client
	watcher
}

// Ready is what the owner must act on, in the order of the fields.
type Ready struct {
	Messages []Envelope
	Touched  machine.Touched
	// LeaseUntil is the time up to which lookups may use the state without a Read.
	LeaseUntil time.Duration
	Outcomes   []Outcome
	// Malformed counts the messages that Raft could not take.
	Malformed int
	// Due is when Tick must be called, unless something else happens first.
	Due time.Duration
}

// New makes the node of the member that state shows for config.PE. Times are readings of
// any clock that never goes back and is above 0.
func New(config Config, state *machine.State, now time.Duration) *Node {
	n := &Node{config: config, id: state.Members[config.PE].Incarnation, now: now, due: now, born: now}
	n.watches = map[int64]*watch{}
	n.startGroup(state)
	return n
}

// State is the node's copy, which the caller must not change. Another call may replace it.
func (n *Node) State() *machine.State { return n.state }

// ID is this PE's incarnation.
func (n *Node) ID() int64 { return n.id }

// Leader is the incarnation that this PE takes for the leader, or 0.
func (n *Node) Leader() int64 {
	if n.Stalled() {
		return 0
	}
	return n.contact
}

// Replaced reports whether another daemon has this PE's number now. That is final.
func (n *Node) Replaced() bool { return n.state.Members[n.config.PE].Incarnation != n.id }

// Tick tells the node the time. Call it before each other input, and when Ready says so.
func (n *Node) Tick(now time.Duration) {
	late := max(now-max(n.due, n.now), 0)
	n.leader.prolongLeases(n.now, late)
	// A PE that was itself stopped has no reason to think that the others were silent.
	if late > min(beat, n.config.Timeout/8) {
		n.forgive(late)
		n.ledAt, n.campaignAt = n.ledAt+late, n.campaignAt+late
		if n.doubtSince != 0 {
			n.doubtSince += late
		}
		n.survey = nil
	}
	n.now = max(n.now, now)
}

// Step takes a message.
func (n *Node) Step(m Message) {
	if n.Replaced() {
		return
	}
	n.heard(m)
	n.catchUp(m)
	if m.Group != n.state.Group || n.Replaced() {
		if m.Group < n.state.Group && m.Kind != pong && m.Kind != raftMessage {
			n.answer(m, Message{Kind: pong})
		}
		return
	}
	n.learnLeader(m)
	switch m.Kind {
	case raftMessage:
		n.stepRaft(m)
	case ping:
		n.answer(m, Message{Kind: pong})
	case propose, askRead:
		n.serve(m)
	case grantRead:
		n.granted(m)
	case revoke:
		n.dropLease(m.Number)
		n.send(m.From, Message{Kind: release, Number: m.Number})
	case release:
		n.leader.released(m)
	case askLog:
		n.tellLog(m)
	case tellLog:
		n.toldLog(m)
	case askReform:
		n.beginSurvey(m.Replace)
	}
}

// Ready does whatever the inputs and the time call for.
func (n *Node) Ready() Ready {
	for again := true; again && !n.Replaced(); {
		n.elect()
		n.drainRaft()
		n.collectTouched()
		n.watchNeighbours()
		n.reform()
		n.leadGroup()
		n.request()
		messages := n.toSelf
		n.toSelf = nil
		for _, m := range messages {
			n.Step(m)
		}
		again = len(messages) > 0 || n.raft != nil && n.raft.HasReady()
	}
	n.collectTouched()
	if n.Replaced() {
		n.failAll(ErrReplaced)
		n.leaseUntil = 0
	}
	n.due = n.nextDue()
	ready := n.ready
	ready.LeaseUntil, ready.Due = n.usableLease(), n.due
	n.ready = Ready{}
	return ready
}

func (n *Node) collectTouched() {
	touched, all := n.state.TakeTouched(), &n.ready.Touched
	all.Everything = all.Everything || touched.Everything
	all.PEs, all.Segments = append(all.PEs, touched.PEs...), append(all.Segments, touched.Segments...)
	if touched.Everything || len(touched.PEs) > 0 {
		n.rosterChanged()
	}
}

func (n *Node) nextDue() time.Duration {
	const soon = beat / 4
	due := n.now + n.pingInterval()
	switch {
	case n.Replaced():
		return n.now + time.Hour
	case n.doubtSince != 0 || n.survey != nil || n.worried || n.hasRequests() || n.leader.isBusy():
		due = min(due, n.now+soon)
	}
	if n.leader != nil {
		return min(due, n.leader.beatAt)
	}
	if n.state.IsVoter(n.id) {
		due = min(due, n.campaignAt)
		if n.lead != 0 {
			due = min(due, n.ledAt+electionTimeout)
		}
	}
	return max(due, n.now+time.Millisecond)
}

func (n *Node) send(to int64, m Message) {
	m.From, m.Group, m.Applied, m.Stalled = n.id, n.state.Group, n.state.Index, n.Stalled()
	if n.lead != 0 && !n.lacksMajority() {
		m.Leader, m.Term, m.Working = n.lead, n.term, n.isWorkingLeader()
	} else {
		m.Survivor, m.Hint = n.isSurvivor(), n.contact
	}
	if to == n.id {
		n.toSelf = append(n.toSelf, m)
		return
	}
	w := n.watches[to]
	n.ready.Messages = append(n.ready.Messages, Envelope{To: to, Message: m, Redial: w != nil && w.unanswered(n.now) > ElectionTime})
}

// answer sends a reply, with whatever the sender of m lacks. A voter that has a leader
// gets that from Raft instead.
func (n *Node) answer(m, reply Message) {
	if m.Group < n.state.Group || m.Applied < n.state.Index && m.Leader == 0 && m.From != n.id {
		reply.Entries, reply.Snapshot = n.since(m.Group, m.Applied)
	}
	n.send(m.From, reply)
}
