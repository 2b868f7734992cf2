package fuseloop

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"
)

// childName is the argv[0] that makes any program with this package act as LookUpInChild's child.
const childName = "shmemfs-lookup"

func init() {
	if len(os.Args) != 2 || os.Args[0] != childName {
		return
	}
	for names := bufio.NewScanner(os.Stdin); names.Scan(); {
		_ = unix.Access(os.Args[1]+"/"+names.Text(), unix.F_OK) // the request matters, not its result
	}
	unix.Exit(0)
}

// LookUpInChild has a short-lived copy of this program look up each name in dir, in order.
// That is how a daemon can cause a LOOKUP on its own mount, which its own threads must never use.
func LookUpInChild(ctx context.Context, dir string, names []string) error {
	child := exec.CommandContext(ctx, "/proc/self/exe")
	child.Args, child.Stdin = []string{childName, dir}, strings.NewReader(strings.Join(names, "\n"))
	if err := child.Start(); err != nil {
		return fmt.Errorf("start a child process: %w", err)
	}
	// A child whose request is never answered cannot end until the device is closed, so do not wait for that.
	ended := make(chan error, 1)
	go func() { ended <- child.Wait() }()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
