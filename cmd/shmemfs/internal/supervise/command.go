package supervise

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
)

// restartVariable holds the number of restarts so far. It is not set for the first attempt.
const restartVariable = "SHMEMFS_RESTART"

// command is what a PE runs, and what that gets from `run`'s caller.
type command struct {
	args      []string
	inherited []*os.File
	cpus      unix.CPUSet // the launcher's, before the PE narrows them to one NUMA node
}

// newCommand must come before the PE starts.
func newCommand(args []string) (command, error) {
	inherited, err := takeInherited()
	c := command{args: args, inherited: inherited}
	return c, errors.Join(err, unix.SchedGetaffinity(0, &c.cpus))
}

// start runs the command in a process group of its own, and returns that group's id. The caller must reap it.
func (c command) start(spec daemon.Spec, attempt int) (pid int, _ error) {
	cmd := exec.Command(c.args[0], c.args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdin, os.Stdout, os.Stderr, c.inherited
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, restartVariable+"=") })
	cmd.Env = append(cmd.Env, "SHMEMFS_DIR="+spec.Dir,
		fmt.Sprint("SHMEMFS_PE=", spec.PE), fmt.Sprint("SHMEMFS_NPES=", spec.NPEs), fmt.Sprint("SHMEMFS_LOCAL_PE=", spec.LocalPE))
	if attempt > 0 {
		cmd.Env = append(cmd.Env, fmt.Sprint(restartVariable, "=", attempt))
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
	// The command gets the CPUs of the thread that starts it, and is killed when that thread
	// ends. So the thread is never unlocked.
	runtime.LockOSThread()
	if err := unix.SchedSetaffinity(0, &c.cpus); err != nil {
		return 0, err
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	pid = cmd.Process.Pid
	return pid, cmd.Process.Release()
}

// statusForStartError tells a command that is missing from one that cannot be run.
func statusForStartError(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return statusNotFound
	}
	return statusCannotExecute
}
