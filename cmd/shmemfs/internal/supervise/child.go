// Package supervise runs PEs as processes: one that stays after `mount` has returned, or several
// that each run a command for `run`.
//
// A PE's process is this binary again, in a session of its own. It gets its orders
// on a socket, reports on it, and learns from its closing that its parent has gone.
package supervise

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/fs/fuseloop"
	"shmemfs/keyxchg/rpc"
)

// ServeCommand is the hidden subcommand that calls Serve.
const ServeCommand = "serve"

type orders struct {
	Spec    daemon.Spec
	Command bool // the process's arguments end with one to run
	Policy  Policy
}

// report is news from a PE's process: that it is mounted, why it failed, or that it has ended.
type report struct {
	Warnings []string
	Problem  string

	// The rest are for `run`.
	Messages []message
	Started  bool   // every PE has joined. From then on the PEs end the job among themselves
	Loss     string // says that LostPE is lost
	LostPE   int
	// Last says that the command has ended and the mount is gone. Status is then the job's exit status.
	// A process that ends without saying so was killed, or has crashed.
	Last   bool
	Status int
}

// message is a line for standard error. PEs mostly fail alike, so only the first with each Topic is printed.
type message struct{ Text, Topic string }

// socketVariable tells a PE's process which of its descriptors is the socket to its parent.
const socketVariable = "SHMEMFS_SERVE_FD"

// child is a PE's process, as its parent sees it.
type child struct {
	*exec.Cmd
	socket   *os.File
	childEnd *os.File // of the socket; the parent has it only until the process starts

	dismissed bool
}

// newChild shows the source and the directory in the arguments, for ps. Secrets go by the socket.
// The process gets the descriptors in inherited, which comes from takeInherited or is nil.
func newChild(o orders, command []string, inherited []*os.File) (*child, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	c := &child{socket: os.NewFile(uintptr(pair[0]), "child"), childEnd: os.NewFile(uintptr(pair[1]), "parent")}
	files, socketFd := withFile(inherited, c.childEnd)
	self, err := os.Executable()
	c.Cmd = &exec.Cmd{
		Path:        self,
		Args:        append([]string{"shmemfs", ServeCommand, o.Spec.Source, o.Spec.Dir}, command...),
		Env:         append(os.Environ(), fmt.Sprint(socketVariable, "=", socketFd)),
		ExtraFiles:  files,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	return c, errors.Join(err, rpc.Send(c.socket, o))
}

func (c *child) start() error {
	defer func() { _ = c.childEnd.Close() }()
	return c.Start()
}

// dismiss asks the process to end. It closes only one direction of the socket, so the last reports still arrive.
func (c *child) dismiss() {
	if c.dismissed {
		return
	}
	c.dismissed = true
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
	}
	_ = c.Process.Signal(unix.SIGCONT) // a stopped process would never notice
}

// Background returns once a new process serves the mount, or with why it could not.
func Background(spec daemon.Spec, warn func(string)) error {
	c, err := newChild(orders{Spec: spec}, nil, nil)
	if err != nil {
		return err
	}
	c.Dir = "/"
	if spec.Log == "stderr" {
		c.Stderr = os.Stderr
	}
	if err := c.start(); err != nil {
		return err
	}
	r, err := rpc.Receive[report](c.socket)
	for _, warning := range r.Warnings {
		warn(warning)
	}
	if err == nil && r.Problem == "" {
		return nil
	}
	ended := c.Wait()
	if err != nil {
		return errors.Join(fmt.Errorf("the daemon died (%w): run it with -o foreground to see why", ended), fuseloop.ClearDead(spec.Dir))
	}
	return errors.New(r.Problem)
}

// HasOrders tells a PE's process from a mount of a job that is called "serve".
func HasOrders() bool { return os.Getenv(socketVariable) != "" }

// Serve is a PE's process. args follow ServeCommand. It returns the exit status.
func Serve(args []string) int {
	socketFd, _ := strconv.Atoi(os.Getenv(socketVariable))
	_ = os.Unsetenv(socketVariable) // the command must not see it
	unix.CloseOnExec(socketFd)
	parent := os.NewFile(uintptr(socketFd), "parent")
	o, err := rpc.Receive[orders](parent)
	if err != nil || len(args) < 2 {
		fmt.Fprintln(os.Stderr, "shmemfs: serve is for `mount` and `run` to call")
		return 1
	}
	orphaned, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, parent)
		cancel()
	}()
	// A file's writes do not overlap, so any goroutine may call this. A parent that has gone needs no news.
	tell := func(r report) { _ = rpc.Send(parent, r) }
	if o.Command {
		// If `run` is killed, the pipe of the log breaks. That must not kill this process before it has unmounted.
		signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
		status := runTask(orphaned, o, args[2:], tell)
		tell(report{Last: true, Status: status})
		return status
	}
	if err := serve(orphaned, o.Spec, func(warnings []string) { tell(report{Warnings: warnings}) }); err != nil {
		tell(report{Problem: err.Error()})
		return 1
	}
	return 0
}

// Foreground serves a mount until it is unmounted or a signal ends it.
func Foreground(spec daemon.Spec, warn func(string)) error {
	return serve(context.Background(), spec, func(warnings []string) {
		for _, warning := range warnings {
			warn(warning)
		}
	})
}

// serve calls ready once the mount is usable. Until then it gives up if wanted ends.
func serve(wanted context.Context, spec daemon.Spec, ready func(warnings []string)) error {
	// Signals stay caught to the end, so that a second one cannot cut the unmounting short.
	signalled, _ := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	ctx, stop := context.WithCancel(signalled)
	defer stop()
	pe, err := daemon.Start(spec)
	if err != nil {
		return err
	}
	defer pe.Close()
	go func() {
		<-pe.Mount.Done()
		stop()
	}()
	if spec.Background {
		ready(pe.Warnings)
		if err := pe.Join(ctx); err != nil && ctx.Err() == nil {
			pe.Log.Error("cannot join the job", "error", err)
			return err
		}
	} else {
		keep := context.AfterFunc(wanted, stop)
		err := pe.Join(ctx)
		stillWanted := keep()
		if err != nil || !stillWanted {
			pe.Abandon()
			return err
		}
		ready(pe.Warnings)
	}
	<-ctx.Done()
	return nil
}
