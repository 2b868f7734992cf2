package supervise

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/internal/proc"
)

// Exit statuses of `run`'s own, as env(1) and the shells have them.
const (
	StatusFailed        = 125
	statusCannotExecute = 126
	statusNotFound      = 127
	statusSignalled     = 128
)

var (
	endingSignals    = []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT}
	forwardedSignals = append([]os.Signal{unix.SIGUSR1, unix.SIGUSR2}, endingSignals...)
)

// signalStatus is the exit status that shells give to a process that the signal killed.
func signalStatus(s os.Signal) int { return statusSignalled + int(s.(syscall.Signal)) }

// notifyForwarded leaves alone what the caller ignores, as nohup does, so that commands ignore it too.
func notifyForwarded() chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, s := range forwardedSignals {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	return signals
}

// task is a PE that runs one command, and lives until every PE's has ended.
type task struct {
	*daemon.PE
	signals chan os.Signal
	asked   bool // the command has had a signal that should end it
}

func runTask(wanted context.Context, spec daemon.Spec, command []string, tell func(report)) int {
	t := &task{signals: notifyForwarded()}
	var cpus unix.CPUSet // the launcher's, before the PE narrows them
	inherited, err := takeInherited()
	if err == nil {
		err = errors.Join(unix.SchedGetaffinity(0, &cpus), os.Mkdir(spec.Dir, 0o700))
	}
	if err == nil {
		defer func() { _ = os.Remove(spec.Dir) }()
		t.PE, err = daemon.Start(spec)
	}
	status := StatusFailed
	if err == nil {
		defer t.Close()
		status, err = t.join(wanted)
		if status != 0 {
			t.Abandon()
		} else {
			tell(report{Warnings: t.Warnings})
			status, err = t.run(wanted, newCommand(spec, command, inherited), cpus)
			endSession(os.Getpid(), !t.asked)
		}
	}
	if err != nil {
		tell(report{Problem: err.Error()})
	}
	return status
}

// join returns 0 once every PE is up.
func (t *task) join(wanted context.Context) (int, error) {
	ctx, cancel := context.WithCancel(wanted)
	defer cancel()
	joined := make(chan error, 1)
	go func() {
		err := t.Join(ctx)
		if err == nil {
			err = t.Job.AwaitEveryone(ctx)
		}
		joined <- err
	}()
	for status := 0; ; {
		select {
		case s := <-t.signals:
			if slices.Contains(endingSignals, s) {
				status = signalStatus(s)
				cancel()
			}
		case err := <-joined:
			if status != 0 || err == nil {
				return status, nil
			}
			return t.lost(wanted, err)
		}
	}
}

// lost gives the status when a PE has gone, which is another's if that failed first.
func (t *task) lost(wanted context.Context, err error) (int, error) {
	select {
	case status := <-t.Job.Aborted():
		return status, nil
	case <-wanted.Done():
		return StatusFailed, nil
	case <-time.After(100 * time.Millisecond):
		return StatusFailed, err
	}
}

func newCommand(spec daemon.Spec, command []string, inherited []*os.File) *exec.Cmd {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.ExtraFiles = inherited
	cmd.Env = append(os.Environ(), "SHMEMFS_DIR="+spec.Dir,
		fmt.Sprint("SHMEMFS_PE=", spec.PE), fmt.Sprint("SHMEMFS_NPES=", spec.NPEs), fmt.Sprint("SHMEMFS_LOCAL_PE=", spec.LocalPE))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
	return cmd
}

func (t *task) run(wanted context.Context, cmd *exec.Cmd, cpus unix.CPUSet) (int, error) {
	runtime.LockOSThread() // for good: the command takes this thread's CPUs, and dies with it
	if err := errors.Join(unix.SchedSetaffinity(0, &cpus), cmd.Start()); err != nil {
		status := statusCannotExecute
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			status = statusNotFound
		}
		t.Job.Abort(status)
		return status, err
	}
	ctx, cancel := context.WithCancel(wanted)
	defer cancel()
	exited, finished, lost := make(chan int, 1), make(chan error, 1), make(chan error, 1)
	go func() { exited <- exitStatus(cmd) }()
	go func() { lost <- t.Job.AwaitLoss(ctx) }()
	for {
		select {
		case s := <-t.signals:
			ending := slices.Contains(endingSignals, s)
			t.asked = t.asked || ending
			if exited != nil {
				_ = unix.Kill(-cmd.Process.Pid, s.(syscall.Signal))
			}
		case status := <-exited:
			if status != 0 {
				t.Job.Abort(status)
				if len(t.Job.Aborted()) > 0 {
					status = <-t.Job.Aborted() // another may have failed first
				}
				return status, nil
			}
			exited, lost = nil, nil // from here on, a PE may leave because all have finished
			go func() { finished <- t.Job.Finish(ctx) }()
		case err := <-finished:
			if err == nil {
				return 0, nil
			}
			return t.lost(wanted, err)
		case err := <-lost:
			return t.lost(wanted, err)
		case status := <-t.Job.Aborted():
			return status, nil
		}
	}
}

func exitStatus(cmd *exec.Cmd) int {
	_ = cmd.Wait() // the state says it all
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return signalStatus(status.Signal())
	}
	return cmd.ProcessState.ExitCode()
}

// endSession ends every process of a session but this one. They have a little time to go by themselves.
func endSession(id int, ask bool) {
	const grace, patience = 2 * time.Second, 5 * time.Second
	for start := time.Now(); time.Since(start) < patience; ask = false {
		others := slices.DeleteFunc(proc.Session(id), func(pid int) bool { return pid == os.Getpid() })
		if len(others) == 0 {
			return
		}
		for _, pid := range others {
			if time.Since(start) > grace {
				_ = unix.Kill(pid, unix.SIGKILL)
			} else if ask {
				_ = unix.Kill(pid, unix.SIGTERM)
				_ = unix.Kill(pid, unix.SIGCONT)
			}
		}
		time.Sleep(time.Millisecond + time.Since(start)/4)
	}
}
