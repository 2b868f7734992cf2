package collective_test

import (
	"syscall"
	"testing"
	"time"

	"shmemfs/job/collective"
	"shmemfs/job/jobtest"
)

func TestOnlyWhatAnEndedCommandNeverStartedFails(t *testing.T) {
	pes := jobtest.Start(t, 3, 8)
	barrier := func(_ int, pe *jobtest.PE) error {
		return pe.Teams.Barrier(t.Context(), collective.Call{Line: "barrier"})
	}
	end := func() {
		for _, pe := range pes {
			pe.Teams.CommandEnded(0)
		}
	}

	// PE 0 starts this one before it ends. PE 1 hears of the end while it still waits for PE 2.
	allGive(t, 0, onEach(pes, func(i int, pe *jobtest.PE) error {
		if i == 2 {
			for len(pes[0].Teams.Waiting()) == 0 {
				time.Sleep(time.Millisecond)
			}
			time.Sleep(50 * time.Millisecond)
			end()
			time.Sleep(100 * time.Millisecond)
		}
		return barrier(i, pe)
	}))
	allGive(t, syscall.EHOSTDOWN, onEach(pes, barrier))
	allGive(t, syscall.EHOSTDOWN, onEach(pes[1:2], barrier))

	// The three have now counted differently.
	for _, pe := range pes {
		pe.Teams.Restart(1)
	}
	allGive(t, 0, onEach(pes, barrier))

	time.AfterFunc(50*time.Millisecond, end)
	allGive(t, syscall.EHOSTDOWN, onEach(pes[1:], barrier))
}
