package replica

import (
	"io"
	"log"
	"math"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"shmemfs/job/state/machine"
)

// storage is the log, which every member keeps whether or not it votes. Snapshots are
// made from the state when they are wanted, so none is stored.
type storage struct {
	*raft.MemoryStorage
	node       *Node
	term, vote uint64
}

func (s *storage) InitialState() (*raftpb.HardState, *raftpb.ConfState, error) {
	state := s.node.state
	if state.Term > s.term {
		s.term, s.vote = state.Term, 0
	}
	return &raftpb.HardState{Term: new(s.term), Vote: new(s.vote), Commit: new(state.Index)}, metadata(state).ConfState, nil
}

func (s *storage) Snapshot() (*raftpb.Snapshot, error) {
	return &raftpb.Snapshot{Data: s.node.state.Snapshot(), Metadata: metadata(s.node.state)}, nil
}

func metadata(state *machine.State) *raftpb.SnapshotMetadata {
	voters := new(raftpb.ConfState)
	for _, id := range state.Voters {
		voters.Voters = append(voters.Voters, uint64(id))
	}
	return &raftpb.SnapshotMetadata{Index: new(state.Index), Term: new(state.Term), ConfState: voters}
}

// restartAt empties the log, so that it goes on from the state.
func (s *storage) restartAt(state *machine.State) {
	s.MemoryStorage = raft.NewMemoryStorage()
	_ = s.ApplySnapshot(&raftpb.Snapshot{Metadata: metadata(state)}) // An empty log takes any snapshot.
}

func (s *storage) holds(index, term uint64) bool {
	stored, err := s.Term(index)
	return err == nil && stored == term
}

func (s *storage) last() position {
	index, _ := s.LastIndex()
	term, _ := s.Term(index)
	return position{term, index}
}

// between returns the entries after one index and up to another, or nil if they have been dropped.
func (s *storage) between(after, upTo uint64) []*raftpb.Entry {
	if after >= upTo {
		return nil
	}
	entries, _ := s.Entries(after+1, upTo+1, math.MaxUint64)
	return entries
}

// startGroup forgets the old group's log, votes and leader.
func (n *Node) startGroup(state *machine.State) {
	n.stopRaft()
	n.state, n.log, n.survey, n.onBoth = state, &storage{node: n}, nil, 0
	n.log.restartAt(state)
	n.contact, n.contactTerm, n.leaseUntil = 0, 0, 0
	n.campaignAt = n.now + n.jitter(electionTimeout)
	if len(state.Voters) == 1 {
		n.contact, n.campaignAt = state.Voters[0], n.now
	}
}

// stopRaft is, for Raft, a crash that loses nothing that was stored, which is always safe.
func (n *Node) stopRaft() { n.raft, n.leader, n.lead = nil, nil, 0 }

var quiet = &raft.DefaultLogger{Logger: log.New(io.Discard, "", 0)}

func (n *Node) startRaft() *raft.RawNode {
	if n.raft == nil {
		var err error
		n.raft, err = raft.NewRawNode(&raft.Config{
			ID: uint64(n.id), Storage: n.log, Applied: n.state.Index, Logger: quiet,
			HeartbeatTick: 1, ElectionTick: int(electionTimeout / beat), MaxSizePerMsg: 1 << 20, MaxInflightMsgs: 256,
			CheckQuorum: true, PreVote: true, StepDownOnRemoval: true, DisableProposalForwarding: true,
		})
		if err != nil {
			panic(err) // Only a mistake in the settings above can cause this.
		}
	}
	return n.raft
}

// jitter returns a time from d to one and a half times d.
func (n *Node) jitter(d time.Duration) time.Duration {
	return d + time.Duration(n.config.Random.Int64N(int64(d/2)))
}

// elect tells Raft when its leader is overdue. Raft could count ticks instead, but then
// it could not act at once on a leader that has exited, and it would draw its timeouts
// from a source that a test cannot seed.
func (n *Node) elect() {
	if n.leader != nil {
		return
	}
	if n.lead != 0 && (n.now >= n.ledAt+electionTimeout || n.hasExited(n.lead)) {
		if n.hasExited(n.lead) {
			// The voters take turns, so that they seldom split the vote.
			n.campaignAt = n.now + time.Duration(slices.Index(n.state.Voters, n.id)+1)*beat/16
		}
		_ = n.raft.ForgetLeader()
		n.lead = 0
	}
	if n.now >= n.campaignAt && n.state.IsVoter(n.id) {
		n.campaignAt = n.now + n.jitter(beat)
		_ = n.startRaft().Campaign()
	}
	n.commitWhatBothHold()
}

// commitWhatBothHold lets the survivor of two voters apply the end of its log. The
// leader may have committed those entries, and told a user so, just before it was lost.
// They are in both logs and of the leader's own term, which is Raft's rule for a commit.
func (n *Node) commitWhatBothHold() {
	if n.lead == 0 && n.onBoth > n.state.Index && len(n.state.Voters) == 2 && n.state.IsVoter(n.id) {
		n.drainRaft()
		n.applyCommitted(n.log.between(n.state.Index, n.onBoth))
	}
}

// neededByAll reports whether no entry can be committed without this PE, as when there are two voters.
func (n *Node) neededByAll() bool {
	if len(n.state.Voters) > 2 || !n.state.IsVoter(n.id) {
		return false
	}
	return !slices.ContainsFunc(n.log.between(n.state.Index, n.log.last().Index), func(e *raftpb.Entry) bool {
		return e.GetType() != raftpb.EntryNormal
	})
}

// isSurvivor reports whether this PE, though the job has no leader, holds every change that was ever acknowledged.
func (n *Node) isSurvivor() bool {
	return (n.lead == 0 || n.leader != nil && n.lacksMajority()) && n.onBoth <= n.state.Index && n.neededByAll()
}

func (n *Node) stepRaft(m Message) {
	switch m.Raft.GetType() {
	case raftpb.MsgApp, raftpb.MsgAppResp, raftpb.MsgHeartbeat, raftpb.MsgHeartbeatResp,
		raftpb.MsgVote, raftpb.MsgVoteResp, raftpb.MsgPreVote, raftpb.MsgPreVoteResp:
	case raftpb.MsgSnap:
		state, err := machine.Restore(m.Raft.GetSnapshot().GetData(), len(n.state.Members))
		if err != nil || !proto.Equal(metadata(state), m.Raft.GetSnapshot().GetMetadata()) {
			return
		}
	default:
		return
	}
	if m.Raft.GetFrom() != uint64(m.From) || m.Raft.GetTerm() == 0 || !isRun(m.Raft.GetEntries(), m.Raft.GetIndex()+1) {
		return
	}
	n.stepGuarded(m.Raft)
	n.drainRaft()
	if n.lead == m.From && n.term == m.Raft.GetTerm() {
		n.ledAt, n.campaignAt = n.now, n.now+n.jitter(electionTimeout)
		if entries := m.Raft.GetEntries(); len(entries) > 0 && len(n.state.Voters) == 2 {
			if last := entries[len(entries)-1]; last.GetTerm() == n.term && n.log.holds(last.GetIndex(), n.term) {
				n.onBoth = max(n.onBoth, last.GetIndex())
			}
		}
	}
}

// stepGuarded drops a message that no correct peer would send. Raft panics on some, such
// as a commit beyond the end of the log.
func (n *Node) stepGuarded(m *raftpb.Message) {
	defer func() {
		if recover() != nil {
			n.stopRaft()
			n.ready.Malformed++
		}
	}()
	_ = n.startRaft().Step(m) // It fails only for a sender that no longer votes.
}

// isRun reports whether the entries have consecutive indexes, from first.
func isRun(entries []*raftpb.Entry, first uint64) bool {
	for i, e := range entries {
		if e.GetIndex() != first+uint64(i) {
			return false
		}
	}
	return true
}

// drainRaft stores, applies and sends whatever Raft has ready.
func (n *Node) drainRaft() {
	for n.raft != nil && n.raft.HasReady() {
		ready := n.raft.Ready()
		if !raft.IsEmptyHardState(ready.HardState) {
			n.log.term, n.log.vote = ready.GetTerm(), ready.GetVote()
		}
		if !raft.IsEmptySnap(ready.Snapshot) {
			n.state, _ = machine.Restore(ready.Snapshot.GetData(), len(n.state.Members)) // stepRaft has checked it.
			n.log.restartAt(n.state)
			n.feedChildren(nil)
		}
		_ = n.log.Append(ready.Entries) // It cannot fail.
		for _, e := range ready.CommittedEntries {
			if change := applyEntry(n.state, e); change != nil {
				n.raft.ApplyConfChange(change)
			}
		}
		n.raft.Advance(ready)
		n.noteRole()
		for _, m := range ready.Messages {
			if n.repeatsAck(m) {
				continue
			}
			n.send(int64(m.GetTo()), Message{Kind: raftMessage, Raft: m})
			if m.GetType() == raftpb.MsgSnap {
				n.raft.ReportSnapshot(m.GetTo(), raft.SnapshotFinish) // If it is lost, Raft finds out and sends another.
			}
		}
		for _, read := range ready.ReadStates {
			n.leader.confirmed(read.RequestCtx)
		}
		if len(ready.CommittedEntries) > 0 {
			n.feedChildren(ready.CommittedEntries)
			n.compact()
		}
	}
}

// repeatsAck reports whether a message says what this PE has only just said. Raft acknowledges
// an entry again when it hears of its commit, which would be a quarter of a change's messages.
// If the first was lost, the leader asks again at its next heartbeat.
func (n *Node) repeatsAck(m *raftpb.Message) bool {
	if m.GetType() != raftpb.MsgAppResp || m.GetReject() {
		return false
	}
	acked := position{m.GetTerm(), m.GetIndex()}
	if acked == n.acked && n.now < n.ackedAt+beat/8 {
		return true
	}
	n.acked, n.ackedAt = acked, n.now
	return false
}

func (n *Node) noteRole() {
	status := n.raft.BasicStatus()
	if lead := int64(status.Lead); lead != n.lead && lead != 0 {
		n.ledAt = n.now
	}
	n.lead, n.term = int64(status.Lead), status.GetTerm()
	switch {
	case status.RaftState != raft.StateLeader:
		n.leader = nil
	case n.leader == nil || n.leader.term != n.term:
		n.leader = newLeadership(n.term, n.now)
	}
}

// applyEntry returns the change of voters that the entry made, if it made one.
func applyEntry(state *machine.State, e *raftpb.Entry) *raftpb.ConfChange {
	change := new(raftpb.ConfChange)
	if e.GetType() != raftpb.EntryConfChange || proto.Unmarshal(e.GetData(), change) != nil {
		state.Apply(e.GetIndex(), e.GetTerm(), e.GetData())
		return nil
	}
	votes := change.GetType() == raftpb.ConfChangeAddNode
	if !state.SetVoter(e.GetIndex(), e.GetTerm(), int64(change.GetNodeId()), votes) {
		return nil
	}
	return voterChange(int64(change.GetNodeId()), votes)
}

func voterChange(id int64, votes bool) *raftpb.ConfChange {
	if votes {
		return &raftpb.ConfChange{Type: raftpb.ConfChangeAddNode.Enum(), NodeId: new(uint64(id))}
	}
	return &raftpb.ConfChange{Type: raftpb.ConfChangeRemoveNode.Enum(), NodeId: new(uint64(id))}
}

func (n *Node) compact() {
	if first, _ := n.log.FirstIndex(); n.state.Index >= first+2*n.config.KeptEntries {
		_ = n.log.Compact(n.state.Index - n.config.KeptEntries) // It is within the log.
	}
}

// since returns what a PE needs that has applied a group's log up to an index.
func (n *Node) since(group, index uint64) ([]*raftpb.Entry, []byte) {
	if entries := n.log.between(index, n.state.Index); group == n.state.Group && entries != nil {
		return entries, nil
	}
	return nil, n.state.Snapshot()
}

// catchUp takes the committed entries or the snapshot in a message, and asks for more if
// the sender is still ahead.
func (n *Node) catchUp(m Message) {
	isAhead := func() bool {
		return m.Group > n.state.Group || m.Group == n.state.Group && m.Applied > n.state.Index && n.lead == 0
	}
	before := n.state.Index
	switch {
	case !isAhead():
		return
	case m.Snapshot != nil:
		n.Restore(m.Snapshot)
	case m.Group == n.state.Group && len(m.Entries) > 0:
		if first := m.Entries[0].GetIndex(); first <= n.state.Index+1 && isRun(m.Entries, first) {
			n.applyCommitted(m.Entries[min(n.state.Index+1-first, uint64(len(m.Entries))):])
		}
	}
	if n.state.Index != before && m.Kind == pong {
		n.fetchAt = 0
	}
	if isAhead() && n.now >= n.fetchAt && (m.Kind != raftMessage || m.Group > n.state.Group) {
		n.fetchAt = n.now + beat
		n.send(m.From, Message{Kind: ping})
	}
}

// Restore takes a snapshot of the job's state, if that is ahead of this PE's.
func (n *Node) Restore(snapshot []byte) {
	state, err := machine.Restore(snapshot, len(n.state.Members))
	switch {
	case err != nil || state.Founding != n.state.Founding:
		return
	case state.Group > n.state.Group:
		n.startGroup(state)
	case state.Group == n.state.Group && state.Index > n.state.Index:
		n.stopRaft()
		n.state = state
		if !n.log.holds(state.Index, state.Term) { // Otherwise a leader may be counting on the entries after it.
			n.log.restartAt(state)
		}
	default:
		return
	}
	n.feedChildren(nil)
}

// applyCommitted applies entries that this PE did not get from Raft. They must follow the state.
func (n *Node) applyCommitted(entries []*raftpb.Entry) {
	if len(entries) == 0 {
		return
	}
	n.stopRaft()
	voted := n.state.IsVoter(n.id)
	for i, e := range entries {
		if !n.log.holds(e.GetIndex(), e.GetTerm()) {
			_ = n.log.Append(entries[i:]) // It cannot fail.
		}
		applyEntry(n.state, e)
	}
	if !voted {
		n.campaignAt = n.now + n.jitter(electionTimeout) // If it votes now, its leader is about to call.
	}
	n.feedChildren(entries)
	n.compact()
}
