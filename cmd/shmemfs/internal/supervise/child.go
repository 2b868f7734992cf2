// Package supervise runs PEs as processes: one that outlives `mount`, or several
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
}

// report is the news that the PE is mounted, or why it failed.
type report struct {
	Warnings []string
	Problem  string
}

// child is a PE's process, as its parent sees it.
type child struct {
	*exec.Cmd
	socket *os.File
}

// newChild shows the source and the directory in the arguments, for ps. Secrets go by the socket.
func newChild(spec daemon.Spec, command []string) (*child, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	c := &child{&exec.Cmd{
		Path: self, Args: append([]string{"shmemfs", ServeCommand, spec.Source, spec.Dir}, command...),
		ExtraFiles: []*os.File{os.NewFile(uintptr(pair[1]), "parent")}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}, os.NewFile(uintptr(pair[0]), "child")}
	return c, errors.Join(err, rpc.Send(c.socket, orders{spec, command != nil}))
}

func (c *child) start() error {
	defer func() { _ = c.ExtraFiles[0].Close() }()
	return c.Start()
}

// Background returns once a new process serves the mount, or with why it could not.
func Background(spec daemon.Spec, warn func(string)) error {
	c, err := newChild(spec, nil)
	if err != nil {
		return err
	}
	if c.Dir = "/"; spec.Log == "stderr" {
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
	if ended := c.Wait(); err != nil {
		return errors.Join(fmt.Errorf("the daemon died (%w): run it with -o foreground to see why", ended), fuseloop.ClearDead(spec.Dir))
	}
	return errors.New(r.Problem)
}

const socketFd = 3

// HasOrders tells a PE's process from a mount of a job that is called "serve".
func HasOrders() bool {
	domain, err := unix.GetsockoptInt(socketFd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	return err == nil && domain == unix.AF_UNIX
}

// Serve is a PE's process. args follow ServeCommand. It returns the exit status.
func Serve(args []string) int {
	unix.CloseOnExec(socketFd)
	parent := os.NewFile(socketFd, "parent")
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
	tell := func(r report) { _ = rpc.Send(parent, r) } // a parent that has gone needs no news
	if o.Command {
		return runTask(orphaned, o.Spec, args[2:], tell)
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
		if err := pe.Join(ctx); !keep() || err != nil {
			pe.Abandon()
			return err
		}
		ready(pe.Warnings)
	}
	<-ctx.Done()
	return nil
}
