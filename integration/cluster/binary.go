package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
)

// Binary is a program that tests run, named by its path under Work.
type Binary string

// Usual is built before the sandbox is entered. The others are built when a test first needs them.
const (
	Usual    Binary = "bin/shmemfs"
	Race     Binary = "race/shmemfs"   // with the race detector
	Static   Binary = "static/shmemfs" // without cgo
	RDMATest Binary = "rdma.test"      // the tests of package rdma that need a device
)

var building sync.Mutex

// Build builds the binary, unless it is there already.
func (b Binary) Build() error { return b.buildIn(Work()) }

func (b Binary) buildIn(work string) error {
	building.Lock()
	defer building.Unlock()
	to := filepath.Join(work, string(b))
	if _, err := os.Stat(to); err == nil {
		return nil
	}
	build := exec.Command("go", "build", "-o", to, "./cmd/shmemfs")
	switch b {
	case Race:
		build = exec.Command("go", "build", "-race", "-o", to, "./cmd/shmemfs")
	case Static:
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
	case RDMATest:
		build = exec.Command("go", "test", "-c", "-tags=vm", "-o", to, "./rdma")
	}
	build.Dir = Root()
	if output, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("building %s: %w: %s", b, err, output)
	}
	return nil
}
