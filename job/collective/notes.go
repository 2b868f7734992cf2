package collective

import (
	"slices"
	"sync"

	"shmemfs/heap"
)

// note is one message of a collective, from one member to another.
type note struct {
	address
	opinion
}

// address says which step of which collective of a team a note belongs to.
type address struct {
	generation uint32
	number     uint32 // its low bits
	step       uint8
}

// A note travels as three words:
//
//	the team's id
//	generation (32 bits), number (24), step (8)
//	digest (37 bits), parity (2), timed (1), reason (24)
const (
	numberMask = 1<<24 - 1
	digestMask = 1<<37 - 1
	reasonMask = 1<<24 - 1
	timedBit   = 1 << 24
)

func (n note) encode(team teamID) heap.Note {
	words := heap.Note{uint64(team), uint64(n.generation)<<32 | uint64(n.number)<<8 | uint64(n.step), n.digest<<27 | uint64(n.parity)<<25 | uint64(n.reason)}
	if n.timed {
		words[2] |= timedBit
	}
	return words
}

func decode(words heap.Note) (teamID, note) {
	return teamID(words[0]), note{
		address{uint32(words[1] >> 32), uint32(words[1]>>8) & numberMask, uint8(words[1])},
		opinion{words[2] >> 27, words[2]&timedBit != 0, parity(words[2]>>25) & mixed, reason(words[2] & reasonMask)},
	}
}

// precedes reports whether a is in the same generation as b, and in an earlier collective.
func (a address) precedes(b address) bool {
	distance := (b.number - a.number) & numberMask
	return a.generation == b.generation && distance > 0 && distance < numberMask/2
}

// source is the notes of one team from one PE.
type source struct {
	team teamID
	from int
}

// mostEarly bounds the notes that are kept from one source. Only a source's last two
// collectives can still be wanted, and those have fewer notes than this.
const mostEarly = 2 * (mostChunks + 8)

// notes reads the inbox. That has one ring for each PE, which all teams share, so on the way
// to the note that one team wants it may take others. It keeps those until they are wanted.
type notes struct {
	inbox *heap.Inbox

	mu    sync.Mutex
	early map[source][]note
}

func (ns *notes) take(from source, want address) (opinion, bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if early := ns.early[from]; len(early) > 0 {
		i := slices.IndexFunc(early, func(n note) bool { return n.address == want })
		var found opinion
		if i >= 0 {
			found = early[i].opinion
		}
		ns.deleteLocked(from, func(n note) bool { return n.address == want || n.precedes(want) })
		if i >= 0 {
			return found, true
		}
	}
	for {
		words, ok := ns.inbox.Take(from.from)
		if !ok {
			return opinion{}, false
		}
		switch team, n := decode(words); {
		case team == from.team && n.address == want:
			return n.opinion, true
		case team != from.team || !n.precedes(want):
			other := source{team, from.from}
			early := append(ns.early[other], n)
			ns.early[other] = slices.Delete(early, 0, max(len(early)-mostEarly, 0))
			ns.inbox.Ring() // whoever wants it may have looked already
		}
	}
}

func (ns *notes) deleteLocked(from source, unwanted func(note) bool) {
	if left := slices.DeleteFunc(ns.early[from], unwanted); len(left) > 0 {
		ns.early[from] = left
	} else {
		delete(ns.early, from)
	}
}

// drop forgets those of a team's notes that nobody will ask for.
func (ns *notes) drop(t *team, unwanted func(note) bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	for i := 0; i < len(t.members) && len(ns.early) > 0; i++ {
		ns.deleteLocked(source{t.id, t.members[i]}, unwanted)
	}
}
