package replica

import (
	"maps"
	"slices"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"shmemfs/job/state/machine"
	"shmemfs/keyxchg"
)

// watcher keeps an eye on a few members: this PE's neighbours in the tree, and the voters
// if it is one or is looking for the leader.
//
// A member whose parent is not up hangs from its nearest ancestor that is, and from the
// leader if there is none.
type watcher struct {
	parent   int64 // 0 for none
	children []int64
	asLeader bool // whether children was worked out for a leader

	watches    map[int64]*watch
	suspects   []machine.Target // to be reported to the leader
	worried    bool             // some member is overdue
	wasStalled bool
	searchAt   time.Duration
}

type watch struct {
	pe       int
	needed   bool
	heardAt  time.Duration // or when the watch began
	answered bool          // it has been heard at all
	pingedAt time.Duration
	askedAt  time.Duration // the first ping since it was heard, or 0

	exited  bool // its address refuses connections, or leads to another daemon
	missing bool // it has exited, or has been silent for the timeout
	// missedIn is the epoch in which it went missing, and renewBy how long it still counts as
	// down after it has been heard again, or 0.
	missedIn int64
	renewBy  time.Duration

	// These are used by the leader.
	accusedAt  time.Duration
	markedDown int64 // the epoch for which that has been proposed
}

func (w *watch) looksDown() bool { return w.missing || w.renewBy != 0 }

func (w *watch) unanswered(now time.Duration) time.Duration {
	if w.askedAt == 0 {
		return 0
	}
	return now - w.askedAt
}

// LastChance is how long a PE gets to answer when it has been silent already.
func LastChance(timeout time.Duration) time.Duration { return min(time.Second, timeout/4) }

func (n *Node) pingInterval() time.Duration { return n.config.Timeout / 8 }

// Member is a PE as this one sees it. One that it has found missing is down, even if
// there is no majority to record that.
func (n *Node) Member(pe int) keyxchg.Member {
	m := n.state.Members[pe].Member
	if w := n.watches[m.Incarnation]; w != nil && w.looksDown() || pe == n.config.PE && n.Replaced() {
		m.State = keyxchg.Down
	}
	return m
}

// Watches reports whether this PE keeps an eye on a member, and so wants to know when a connection to it breaks.
func (n *Node) Watches(id int64) bool { return n.watches[id] != nil }

// Disconnected says that a connection to a member has ended. That proves nothing, but is a reason to look.
func (n *Node) Disconnected(id int64) {
	if n.raft != nil {
		n.raft.ReportUnreachable(uint64(id))
	}
	if id == n.contact && n.hasRequests() {
		n.doubt()
		n.watch(id)
	}
	if w := n.watches[id]; w != nil && !w.missing {
		n.ping(id, w)
	}
}

// Exited says that a member's address refuses connections, or leads to another daemon.
func (n *Node) Exited(id int64) {
	n.survey.exited(id)
	if id == n.contact {
		n.doubt()
	}
	if w := n.watch(id); w != nil {
		w.exited = true
		if n.leader != nil {
			n.leader.exited[w.pe] = id
		}
	}
}

func (n *Node) hasExited(id int64) bool { return n.watches[id] != nil && n.watches[id].exited }
func (n *Node) isMissing(id int64) bool { return n.watches[id] != nil && n.watches[id].missing }

func (n *Node) isUp(id int64) bool {
	m, _ := n.state.Find(id)
	return m.State == keyxchg.Up
}

// isResponsive reports whether a member has just been heard, and otherwise asks it to speak.
func (n *Node) isResponsive(id int64) bool {
	w := n.watch(id)
	if w.answered && !w.exited && n.now < w.heardAt+2*beat {
		return true
	}
	if w.askedAt == 0 && !w.exited || n.now >= w.pingedAt+beat {
		n.ping(id, w)
	}
	return false
}

func (n *Node) lacksMajority() bool {
	present := 0
	for _, id := range n.state.Voters {
		if !n.isMissing(id) {
			present++
		}
	}
	return 2*present <= len(n.state.Voters)
}

// watch starts to watch a member. It returns nil for this PE, and for one that has been replaced.
func (n *Node) watch(id int64) *watch {
	if m, known := n.state.Find(id); known && id != n.id && n.watches[id] == nil {
		n.watches[id] = &watch{pe: m.PE, heardAt: n.now}
	}
	return n.watches[id]
}

func (n *Node) heard(m Message) {
	if w := n.watches[m.From]; w != nil {
		w.heardAt, w.answered, w.askedAt, w.accusedAt, w.exited = n.now, true, 0, 0, false
	}
}

func (n *Node) ping(id int64, w *watch) {
	w.pingedAt = n.now
	if w.askedAt == 0 {
		w.askedAt = n.now
	}
	n.send(id, Message{Kind: ping})
}

// forgive takes a time for which this PE was not running off every member's silence.
func (n *Node) forgive(pause time.Duration) {
	for _, w := range n.watches {
		for _, at := range []*time.Duration{&w.heardAt, &w.askedAt, &w.accusedAt} {
			if *at != 0 {
				*at += pause
			}
		}
	}
}

// accuse has the leader give a member that another PE has reported its last chance.
func (n *Node) accuse(target machine.Target) {
	if !n.state.Accepts(machine.Command{Down: &target}) {
		return
	}
	id := n.state.Members[target.PE].Incarnation
	if w := n.watch(id); w != nil && w.accusedAt == 0 {
		w.accusedAt = n.now
		n.ping(id, w)
	}
}

func (n *Node) rosterChanged() {
	if n.leader != nil {
		n.leader.wanted = nil
	}
	n.parent, n.children, n.asLeader, n.sendAgain = 0, nil, n.leader != nil, true
	for pe := n.config.PE; pe > 0 && n.parent == 0; {
		pe = keyxchg.Parent(pe)
		if m := n.state.Members[pe]; m.State == keyxchg.Up {
			n.parent = m.Incarnation
		}
	}
	if n.isUp(n.id) {
		n.adoptBelow(n.config.PE)
	}
	if n.asLeader {
		n.adopt(0)
	}
}

func (n *Node) adoptBelow(pe int) {
	for _, child := range keyxchg.Children(pe, len(n.state.Members)) {
		n.adopt(child)
	}
}

func (n *Node) adopt(pe int) {
	if m := &n.state.Members[pe]; m.State != keyxchg.Up {
		n.adoptBelow(pe)
	} else if m.Incarnation != n.id {
		n.children = append(n.children, m.Incarnation)
	}
}

// feedChildren passes on entries that have just been applied. A child that lacks earlier ones asks for them.
func (n *Node) feedChildren(entries []*raftpb.Entry) {
	n.collectTouched()
	for _, id := range n.children {
		if !n.state.IsVoter(id) && !n.isMissing(id) {
			n.send(id, Message{Kind: feed, Entries: entries})
		}
	}
}

func (n *Node) watchNeighbours() {
	if n.asLeader != (n.leader != nil) {
		n.rosterChanged()
	}
	need := func(ids ...int64) {
		for _, id := range ids {
			if w := n.watch(id); w != nil {
				w.needed = true
			}
		}
	}
	need(n.children...)
	need(n.parent)
	searching := n.doubtSince != 0 && (n.Doubt() >= beat || n.contact == 0 || n.hasExited(n.contact))
	if searching || n.state.IsVoter(n.id) {
		need(n.state.Voters...)
	}
	if searching || n.parent == 0 {
		need(n.contact)
	}
	if n.leader != nil {
		need(n.leader.wanted...)
	} else if n.parent == 0 && n.contact == 0 {
		n.doubt()
	}
	reported := len(n.suspects)
	n.suspects, n.worried = n.suspects[:0], false
	for _, id := range slices.Sorted(maps.Keys(n.watches)) {
		n.review(id, n.watches[id], searching && (id == n.contact || n.state.IsVoter(id)))
	}
	n.sendAgain = n.sendAgain || len(n.suspects) > reported
	n.announceStall()
}

// review pings a member when that is due, and draws the conclusions from its silence.
func (n *Node) review(id int64, w *watch, urgent bool) {
	m, known := n.state.Find(id)
	needed := w.needed || m.State == keyxchg.Up && (w.looksDown() || w.exited || w.accusedAt != 0 || w.askedAt != 0)
	w.needed = false
	if !known || !needed {
		delete(n.watches, id)
		if w.looksDown() {
			n.ready.Touched.PEs = append(n.ready.Touched.PEs, w.pe)
		}
		return
	}
	silence, lastChance := n.now-w.heardAt, LastChance(n.config.Timeout)
	n.noteMissing(m, w, w.exited || silence >= n.config.Timeout)
	overdue := w.exited || silence >= n.config.Timeout-lastChance
	n.worried = n.worried || overdue || w.renewBy != 0 || w.accusedAt != 0 || silence >= n.config.Timeout/2

	interval := n.pingInterval()
	if urgent || overdue || w.accusedAt != 0 {
		interval = min(interval, beat)
	}
	// Of two PEs that watch each other, the parent or the older calls first, so that they need only one connection.
	if w.pingedAt == 0 && !urgent && !slices.Contains(n.children, id) && (id == n.parent || id < n.id) {
		w.pingedAt = n.now
	}
	if w.pingedAt == 0 || n.now >= w.pingedAt+interval && (urgent || w.exited || silence >= interval) {
		n.ping(id, w)
	}
	if overdue && (id == n.parent || id == n.contact) && n.leader == nil {
		n.doubt()
	}
	switch l := n.leader; {
	case m.State != keyxchg.Up:
		w.accusedAt = 0
	case l == nil:
		w.markedDown, w.accusedAt = 0, 0
		if overdue {
			n.suspects = append(n.suspects, *m.Target())
		}
	case l.working && w.markedDown != m.Epoch && (w.missing || w.accusedAt != 0 && n.now >= w.accusedAt+lastChance):
		w.markedDown = m.Epoch
		n.appendCommand(machine.Command{Down: m.Target()})
	}
}

// noteMissing keeps this PE's own view of a member. It gives up its collectives with one that is
// missing, so when that comes back all must count afresh. The member looks down until it has its
// new epoch, or a collective begun meanwhile would fail too.
func (n *Node) noteMissing(m machine.Member, w *watch, missing bool) {
	lookedDown := w.looksDown()
	switch {
	case missing && !w.missing:
		w.missedIn = m.Epoch
	case !missing && w.missing:
		n.Renew(machine.Target{PE: m.PE, Epoch: w.missedIn})
		w.renewBy = n.now + ElectionTime
	}
	w.missing = missing
	if m.Epoch != w.missedIn || n.now >= w.renewBy || n.lacksMajority() {
		w.renewBy = 0
	}
	if w.looksDown() != lookedDown {
		n.ready.Touched.PEs = append(n.ready.Touched.PEs, w.pe)
	}
}

// callDownMember has the leader ping the members that are down, one each second. One that was only
// cut off looks for the job by itself, but everyone that it knows of may have been replaced meanwhile.
func (n *Node) callDownMember() {
	l := n.leader
	if n.now < l.callAt {
		return
	}
	l.callAt = n.now + time.Second
	for range n.state.Members {
		l.lastCalled = (l.lastCalled + 1) % len(n.state.Members)
		if m := &n.state.Members[l.lastCalled]; m.State == keyxchg.Down && l.exited[m.PE] != m.Incarnation {
			n.send(m.Incarnation, Message{Kind: ping})
			return
		}
	}
}

// announceStall tells the children when the majority is lost, so that they look for themselves.
// It also tries other members, in case the job has gone on with voters that this PE does not know.
func (n *Node) announceStall() {
	stalled := n.Stalled()
	if stalled && !n.wasStalled {
		n.feedChildren(nil)
	}
	n.wasStalled = stalled
	if (stalled || n.Doubt() > ElectionTime) && n.now >= n.searchAt {
		n.searchAt = n.now + beat
		if m := n.state.Members[n.config.Random.IntN(len(n.state.Members))]; m.State != keyxchg.Absent && m.Incarnation != n.id {
			n.send(m.Incarnation, Message{Kind: ping})
		}
	}
}
