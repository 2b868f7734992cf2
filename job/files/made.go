package files

import (
	"context"
	"sync"

	"shmemfs/job/state"
)

// made tells the files among the segments that this PE created through all/. A segment that
// `truncate -s` made is working memory, like one from alloc. Anything else is a file.
type made struct {
	// closing is held for reading by each Draft.Close in progress.
	closing sync.RWMutex

	mu     sync.Mutex
	isFile map[*state.Segment]bool // false until the first change, and after `truncate -s`
}

func (m *made) add(s *state.Segment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isFile == nil {
		m.isFile = map[*state.Segment]bool{}
	}
	m.isFile[s] = false
	context.AfterFunc(s.Life(), func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.isFile, s)
	})
}

func (m *made) markFile(s *state.Segment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, exists := m.isFile[s]; exists {
		m.isFile[s] = true
	}
}

// Made lists the ids of the files that this PE created. One that was left empty, as by touch, counts.
func (st *Store) Made() (ids []uint64) {
	st.made.mu.Lock()
	defer st.made.mu.Unlock()
	for s, isFile := range st.made.isFile {
		if isFile || s.Size() == 0 {
			ids = append(ids, s.ID)
		}
	}
	return ids
}

// AwaitCloses blocks until every PE has the drafts that are being closed.
func (st *Store) AwaitCloses() {
	st.made.closing.Lock()
	defer st.made.closing.Unlock()
}

// kind is what a draft has turned out to be.
type kind int

const (
	unchanged        kind = iota // any change makes it a file
	unchangedSizable             // a Truncate makes it working memory, and any other change a file
	file
	workingMemory
)

// OpenedLikeTruncate says that the draft was opened as `truncate -s` does it: write-only,
// and without O_TRUNC, O_EXCL or O_APPEND.
func (d *Draft) OpenedLikeTruncate() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kind = unchangedSizable
}

// noteChangeLocked lets a draft's first change decide what it is.
func (d *Draft) noteChangeLocked(isTruncate bool) {
	switch {
	case d.kind == unchangedSizable && isTruncate:
		d.kind = workingMemory
	case d.kind == unchangedSizable || d.kind == unchanged:
		d.kind = file
		d.store.made.markFile(d.segment)
	}
}
