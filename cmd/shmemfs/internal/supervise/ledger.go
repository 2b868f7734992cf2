package supervise

import (
	"cmp"
	"syscall"

	"shmemfs/cmd/shmemfs/internal/notices"
)

// ledger is what the notices add up to. Every PE reads the same notices, and so comes to the same verdict.
type ledger struct {
	read   int // how many notices of the log it has taken in
	steps  map[stepKey]*step
	lost   []int
	signal syscall.Signal // the first ending signal that some PE was sent, or 0
}

type stepKey struct {
	kind    notices.Kind
	attempt int
}

// step is the notices of one kind and attempt, of which each PE posts one.
type step struct {
	posted  map[int]notices.Notice
	failure *notices.Notice // the first, or nil
	final   bool            // some PE rules out a restart
}

func (l *ledger) step(kind notices.Kind, attempt int) *step {
	key := stepKey{kind, attempt}
	if l.steps[key] == nil {
		if l.steps == nil {
			l.steps = map[stepKey]*step{}
		}
		l.steps[key] = &step{posted: map[int]notices.Notice{}}
	}
	return l.steps[key]
}

func (l *ledger) add(n notices.Notice) {
	l.read++
	switch n.Kind {
	case notices.Lost:
		l.lost = append(l.lost, n.PE)
	case notices.Signalled:
		l.signal = cmp.Or(l.signal, n.Signal)
	default:
		s := l.step(n.Kind, n.Attempt)
		s.posted[n.PE] = n
		s.final = s.final || n.Final
		if n.Status != 0 && (s.failure == nil || failedBefore(n, *s.failure)) {
			s.failure = &n
		}
	}
}

// failedBefore trusts the hosts' clocks only between failures of which neither PE had heard.
func failedBefore(a, b notices.Notice) bool {
	if a.Later != b.Later {
		return b.Later
	}
	return cmp.Or(cmp.Compare(a.Time, b.Time), cmp.Compare(a.PE, b.PE)) < 0
}

// isComplete reports whether every PE has posted its notice for the step, or is lost.
func (l *ledger) isComplete(s *step, npes int) bool {
	count := len(s.posted)
	for _, pe := range l.lost {
		if _, posted := s.posted[pe]; !posted {
			count++
		}
	}
	return count == npes
}
