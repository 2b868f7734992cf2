package fs

import (
	"crypto/rand"
	"sync/atomic"
	"testing"
	"time"

	"shmemfs/job/jobtest"
)

func TestARestartWaitsUntilOldDescriptorsAreRevoked(t *testing.T) {
	pes, source := jobtest.Start(t, 2, heapSize), rand.Text()
	survivor, restarted := testTree(pes[0]), testTree(pes[1])
	survivor.options.Source, restarted.options.Source = source, source

	allow := survivor.delayRestart(1)
	expect(t, "another job may start", awaitClosed(revocationAddress("other"+source, 1, 0), time.Now()), true)
	expect(t, "the PE may start", awaitClosed(revocationAddress(source, 1, 0), time.Now()), false)

	var revoked atomic.Bool
	time.AfterFunc(20*time.Millisecond, func() {
		revoked.Store(true)
		allow()
	})
	start := time.Now()
	restarted.awaitRevocations()
	if took := time.Since(start); !revoked.Load() || took > longestRevocation/2 {
		t.Errorf("it waited for %v, and the descriptors had been revoked: %t", took, revoked.Load())
	}
}
