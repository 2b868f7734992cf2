package state_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/heap"
	"shmemfs/internal/parallel"
	"shmemfs/job/jobtest"
	"shmemfs/keyxchg"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEveryPEFindsAChangeThatHasReturned(t *testing.T) {
	pes := jobtest.Start(t, 7, 8)
	jobtest.Must(t, parallel.Each(len(pes), func(pe int) error {
		for round := range 20 {
			name, other := fmt.Sprint("s", pe), pes[(pe+round)%len(pes)].Catalogue
			if err := pes[pe].Catalogue.Alloc(t.Context(), name, int64(round)); err != nil {
				return err
			}
			s, err := other.FindPart(t.Context(), name)
			if s == nil || s.Size() != int64(round) {
				return fmt.Errorf("round %d found %+v: %w", round, s, err)
			}
			if err := pes[pe].Catalogue.Free(t.Context(), name); err != nil {
				return err
			}
			if again, err := other.Find(t.Context(), name); again != nil || err != nil {
				return fmt.Errorf("round %d still found it: %w", round, err)
			}
			if _, err := s.Hold(); !errors.Is(err, heap.ErrStale) {
				return fmt.Errorf("holding a removed segment gave %w", err)
			}
		}
		return nil
	}))
}

func TestTheTreeHealsRoundTheDead(t *testing.T) {
	pes := jobtest.Start(t, 30, 8) // three levels
	var gone []int
	for _, leaver := range []int{0, 1, 5, 29} {
		// A job on one host has three voters, and bears the loss of one at a time.
		eventually(t, "three voters are up", func() bool {
			names := pes[2].Catalogue.Group.Status()
			return len(names.Voters) == 3 && !slices.ContainsFunc(names.Voters, func(pe int) bool { return slices.Contains(gone, pe) })
		})
		pes[leaver].Peers.Leave()
		gone = append(gone, leaver)
		for i, pe := range pes {
			eventually(t, fmt.Sprint("PE ", i, " knows that PE ", leaver, " is down"), func() bool {
				return slices.Contains(gone, i) || pe.Peers.Member(leaver).State == keyxchg.Down
			})
		}
	}
	jobtest.Must(t, pes[22].Catalogue.Alloc(t.Context(), "x", 8))
	eventually(t, "an idle leaf has the segment", func() bool { return pes[21].Catalogue.Lookup("x") != nil })
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 3*jobtest.Timeout {
			t.Fatal("never true: ", what)
		}
	}
}
