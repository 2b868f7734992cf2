package fs

import (
	"cmp"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
)

// lookupRace keeps simultaneous opens of one path from taking quadratic time.
//
// Each lookup of a segment or of ctl gets a new node (see node.fresh), but the kernel has
// one directory entry for the name. A thread first checks that entry with a LOOKUP, finds
// that the node differs, forgets the new one, drops the entry and looks up again. Only one
// thread can make the next entry; the others wait for it, check it, and lose again. So each
// open among 1,000 threads would cost 1,000 lookups.
//
// When many nodes in a row go unused, the race therefore holds replies back and lets one
// thread through at a time. What happens to the last node that it gave out says whose reply is next:
//
//	the node is used        that thread has won: answer the oldest lookup
//	the node is forgotten   that thread is coming back: answer the newest lookup, or the next to come
//	neither, for a while    that thread has won silently, as access(2) does: answer the oldest
//
// A thread that does not come back is waiting in the kernel for one that is held here. Then
// the newest lookups are answered, twice as many each time, until it can go on.
//
// This changes only when replies are sent, never what they say.
type lookupRace struct {
	mu         sync.Mutex
	unused     int // nodes given out since one was last used
	lastCaller uint32

	pacing   bool
	awaited  uint64 // the node whose fate is not known yet; 0 if the next lookup may pass
	arrived  bool   // a lookup has been held since awaited was given out
	held     []heldLookup
	stalls   int // how often a thread has failed to come back since one last won
	timer    *time.Timer
	patience time.Duration // of the timer; 0 means defaultPatience
}

type heldLookup struct {
	reply fuseloop.Deferred
	entry fuse.EntryOut
}

const (
	unusedBeforePacing = 16
	defaultPatience    = time.Millisecond
)

// race returns the race for a node's name. Names may share one, which only makes its guesses worse.
func (t *tree) race(n node) *lookupRace { return &t.races[n.inode()%uint64(len(t.races))] }

// pace either lets the loop send entry as the reply to a LOOKUP, or takes that over.
func (r *lookupRace) pace(loop *fuseloop.Loop, header *fuse.InHeader, entry *fuse.EntryOut) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if header.Pid != r.lastCaller || header.Pid == 0 { // a lone thread races nobody
		r.unused++
	}
	r.lastCaller = header.Pid
	r.pacing = r.pacing || r.unused >= unusedBeforePacing
	switch {
	case !r.pacing:
	case r.awaited == 0:
		r.awaitLocked(entry.NodeId)
	default:
		r.held = append(r.held, heldLookup{loop.Defer(header), *entry})
		r.arrived = true
	}
}

// used notes that a thread has opened a node, or asked for its attributes.
func (r *lookupRace) used(id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unused, r.stalls = 0, 0
	if id == r.awaited {
		r.answerOldestLocked()
	}
}

func (r *lookupRace) forgotten(id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case id != r.awaited:
	case r.arrived:
		r.answerNewestLocked()
	default:
		r.awaited = 0
	}
}

// stalled runs when nothing has happened for a while.
func (r *lookupRace) stalled() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.awaited != 0 || len(r.held) == 0 {
		r.stalls = 0
		r.answerOldestLocked()
		return
	}
	for range min(1<<min(r.stalls, 20), len(r.held)) {
		r.answerNewestLocked()
	}
	r.stalls++
}

func (r *lookupRace) answerOldestLocked() {
	if len(r.held) == 0 {
		r.endLocked()
		return
	}
	r.answerLocked(&r.held[0])
	r.held = r.held[1:]
}

func (r *lookupRace) answerNewestLocked() {
	last := len(r.held) - 1
	r.answerLocked(&r.held[last])
	r.held = r.held[:last]
}

func (r *lookupRace) answerLocked(lookup *heldLookup) {
	r.awaitLocked(lookup.entry.NodeId)
	lookup.reply.SendEntry(&lookup.entry)
}

func (r *lookupRace) awaitLocked(id uint64) {
	r.awaited, r.arrived = id, false
	patience := cmp.Or(r.patience, defaultPatience)
	if r.timer == nil {
		r.timer = time.AfterFunc(patience, r.stalled)
	} else {
		r.timer.Reset(patience)
	}
}

func (r *lookupRace) endLocked() {
	r.pacing, r.awaited, r.held, r.unused, r.stalls = false, 0, nil, 0, 0
	r.timer.Stop()
}
