package collective

import (
	"syscall"
	"time"
)

// Kept counts the teams that are kept whole, and the notes that are kept for later.
func (ts *Teams) Kept() (teams, notes int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.notes.mu.Lock()
	defer ts.notes.mu.Unlock()
	for _, early := range ts.notes.early {
		notes += len(early)
	}
	return len(ts.active), notes
}

// The bounds that Kept must stay within.
const MostActive, MostEarly = mostActive, mostEarly

// LoseAfterVoting fails the operation that has voted and is waiting, if there is one, as the loss of a member would.
func (ts *Teams) LoseAfterVoting() bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, t := range ts.active {
		if op := t.runningLocked(t.generation); op != nil && op.voted && op.awaited.Load() >= 0 {
			op.fail(syscall.EHOSTDOWN)
			time.Sleep(20 * time.Millisecond) // for it to notice
			return true
		}
	}
	return false
}
