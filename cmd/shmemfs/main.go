// Command shmemfs mounts an OpenSHMEM-style symmetric heap as files.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"shmemfs/cmd/shmemfs/internal/supervise"
	"shmemfs/keyxchg"
)

// version is set by the Makefile.
var version = "devel"

// exit is an error with a status other than 1. With no error, it prints nothing.
type exit struct {
	status int
	err    error
}

func (e *exit) Error() string { return fmt.Sprint(e.err) }

func warn(message string) { fmt.Fprintln(os.Stderr, "shmemfs:", message) }

func main() {
	if len(os.Args) > 1 && os.Args[1] == supervise.ServeCommand && filepath.Base(os.Args[0]) == "shmemfs" && supervise.HasOrders() {
		os.Exit(supervise.Serve(os.Args[2:]))
	}
	root := rootCommand()
	root.SetArgs(route(root, os.Args))
	err := root.Execute()
	if err == nil {
		return
	}
	e, ok := errors.AsType[*exit](err)
	if !ok {
		e = &exit{1, err}
	}
	if e.err != nil {
		warn(e.Error())
	}
	os.Exit(e.status)
}

// route sends mount(8)'s two ways of calling a helper to `mount`: `mount.shmemfs SOURCE
// DIR ...`, and for -t fuse.shmemfs, `shmemfs SOURCE DIR -o OPTIONS`.
func route(root *cobra.Command, argv []string) []string {
	args := argv[1:]
	isHelper := strings.HasPrefix(filepath.Base(argv[0]), "mount.")
	if len(args) >= 2 && filepath.IsAbs(args[1]) && !strings.HasPrefix(args[0], "-") {
		// A job may have a command's name. mount(8) always starts its options with rw or ro.
		command, _, _ := root.Find(args)
		isHelper = isHelper || command == root || len(args) == 4 && args[2] == "-o" && slices.Contains([]string{"rw", "ro"}, strings.Split(args[3], ",")[0])
	}
	if isHelper {
		return slices.Concat([]string{"mount"}, args)
	}
	return args
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "shmemfs",
		Short:         "Read and write the memory of a parallel job as files",
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(c *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, c.CommandPath())
	})
	root.AddCommand(runCommand(), mountCommand(), keygenCommand(), ctlCommand(), statusCommand(), topCommand(),
		devicesCommand(), doctorCommand(), benchCommand(), versionCommand())
	return root
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			transports := "shm, tcp"
			if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "1"}) {
				transports = "shm, verbs, tcp"
			}
			fmt.Printf("shmemfs %s (protocol %d; %s)\n", version, keyxchg.Protocol, transports)
		},
	}
}
