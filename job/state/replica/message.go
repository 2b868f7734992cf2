package replica

import (
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"shmemfs/job/state/machine"
)

type kind string

const (
	raftMessage kind = "raft"
	ping        kind = "ping" // is answered by a pong
	pong        kind = "pong"
	feed        kind = "feed"    // passes new entries down the tree
	propose     kind = "propose" // gives the leader a Command
	askRead     kind = "ask"     // asks how far a PE must catch up before it looks a name up
	grantRead   kind = "grant"
	revoke      kind = "revoke" // takes a lease back, and is answered by release
	release     kind = "release"
	askLog      kind = "survey" // asks how far a PE's log goes, before the job is re-formed
	tellLog     kind = "log"
	askReform   kind = "reform" // asks the PE whose task that is to re-form the job
)

// Message is what one node says to another. It can be encoded as JSON. Any message may
// be lost, repeated or overtaken.
type Message struct {
	Kind kind
	From int64 `json:"-"` // the sender's incarnation, which the transport must vouch for

	// Every message describes its sender.
	Group    uint64 `json:",omitempty"`
	Applied  uint64
	Leader   int64  `json:",omitempty"` // whom it follows as a voter; itself if it leads
	Term     uint64 `json:",omitempty"` // of that leader
	Hint     int64  `json:",omitempty"` // whom it takes for the leader, if it follows none itself
	Working  bool   `json:",omitempty"` // it leads, and has committed an entry of its own
	Stalled  bool   `json:",omitempty"`
	Survivor bool   `json:",omitempty"` // it has no leader, but can answer askRead

	// Any message may bring the receiver up to date, with committed entries or a snapshot.
	Entries  []*raftpb.Entry `json:",omitempty"`
	Snapshot []byte          `json:",omitempty"`

	Raft    *raftpb.Message  `json:",omitempty"`
	Command *machine.Command `json:",omitempty"`
	// Number is that of a read or a survey. In a proposal it gives back the leases up to that read.
	Number  uint64        `json:",omitempty"`
	Lease   time.Duration `json:",omitempty"`
	Replace bool          `json:",omitempty"`
	Last    position      `json:",omitzero"`  // the end of the sender's log, committed or not
	Whole   []byte        `json:",omitempty"` // the state after Last, if that is past the asker's log
}

// IsPartOfAChange reports whether another message is likely to follow this one at once.
func (m Message) IsPartOfAChange() bool {
	return m.Kind == propose || m.Raft.GetType() == raftpb.MsgApp || m.Raft.GetType() == raftpb.MsgAppResp
}

// position is a place in the log.
type position struct{ Term, Index uint64 }

func (p position) after(other position) bool {
	return p.Term > other.Term || p.Term == other.Term && p.Index > other.Index
}

// Envelope is a message to be sent.
type Envelope struct {
	To int64
	// Redial says that the receiver has long been silent, so that a new connection may
	// get through sooner than the old one, which TCP retries ever more slowly.
	Redial bool
	Message
}
