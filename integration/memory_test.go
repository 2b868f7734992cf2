package integration

import (
	"testing"

	"shmemfs/integration/cluster"
)

// overShmAndTCP runs a test on the two paths that differ in who touches the memory.
func overShmAndTCP(t *testing.T, test func(*testing.T, cluster.Path)) {
	for _, path := range []cluster.Path{userPath, tcpPath} {
		t.Run(path.Name, func(t *testing.T) { test(t, path) })
	}
}

func TestReadingAllocatesNothing(t *testing.T) {
	overShmAndTCP(t, func(t *testing.T, path cluster.Path) {
		sh(t, startJob(t, path, 3, ""), "python3 $SUITE/sparse_reads.py")
	})
}

func TestEveryLineSurvivesACutBackingFile(t *testing.T) {
	overShmAndTCP(t, func(t *testing.T, path cluster.Path) {
		j := newJob(t, path, 4, "")
		for _, pe := range j.PEs {
			pe.Options += ",backing=" + j.Dir + "/heap%p"
		}
		must(t, j.Start())
		sh(t, j, "python3 $SUITE/cut_backing.py %s", j.Dir)
	})
}

func TestTheDescriptorLimitIsNamedAndPasses(t *testing.T) {
	overShmAndTCP(t, func(t *testing.T, path cluster.Path) {
		sh(t, startJob(t, path, 8, ""), "python3 $SUITE/descriptor_limit.py")
	})
}
