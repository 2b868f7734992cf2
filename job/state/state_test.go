package state_test

import (
	"testing"

	"shmemfs/job/jobtest"
)

func TestSurvivorsFinishAChangeThatPE0ToldOneOf(t *testing.T) {
	pes := jobtest.Start(t, 10, 8)
	ref, err := pes[0].Catalogue.AllocTellingOnly(t.Context(), 3, "x")
	jobtest.Must(t, err)
	pes[0].Peers.Leave()
	for _, pe := range pes[1:] {
		if s, err := pe.Catalogue.Resolve(t.Context(), ref); err != nil || pe.Catalogue.Lookup("x") != s {
			t.Errorf("PE %d lacks the segment: %v", pe.Peers.PE(), err)
		}
	}
}
