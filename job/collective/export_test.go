package collective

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
