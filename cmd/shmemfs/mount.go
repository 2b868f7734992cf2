package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/cmd/shmemfs/internal/launcher"
	"shmemfs/cmd/shmemfs/internal/supervise"
	"shmemfs/config"
	"shmemfs/keyxchg"
)

// mountFailed is mount(8)'s status for anything but a mistake in the command, which is 1.
const mountFailed = 32

func mountCommand() *cobra.Command {
	var sloppy, fake, verbose bool
	var namespace string
	cmd := &cobra.Command{
		Use:     "mount SOURCE DIR [-o OPTIONS]",
		Short:   "Mount one PE of a job; SOURCE is JOB or HOST[+HOST...][:PORT]/JOB",
		Example: "  shmemfs mount node0/demo /mnt/shmem -o pe=1,npes=2",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 2 {
				return errors.New("usage: shmemfs mount SOURCE DIR [-o OPTIONS]")
			} else if namespace != "" {
				return fmt.Errorf("-N is not supported: run the mount under `nsenter --mount=%s`", namespace)
			}
			options, err := config.Load(cmd.Flags(), sloppy)
			if err != nil {
				return err
			}
			spec, err := mountSpec(options, args[0], args[1])
			if err != nil {
				return err
			}
			if verbose {
				warn(fmt.Sprintf("mounting PE %d of %d of job %q on %s", spec.PE, spec.NPEs, spec.Job, spec.Dir))
			}
			serve := supervise.Background
			if fake {
				return nil
			} else if spec.Foreground {
				serve = supervise.Foreground
			}
			if err := serve(spec, warn); err != nil {
				return &exit{mountFailed, err}
			}
			return nil
		},
	}
	flags := cmd.Flags()
	config.AddFlags(flags)
	flags.BoolVarP(&sloppy, "sloppy", "s", false, "pass over unknown options")
	flags.BoolVarP(&fake, "fake", "f", false, "check the command, and mount nothing")
	flags.BoolVarP(&verbose, "verbose", "v", false, "say what is mounted")
	flags.StringVarP(&namespace, "namespace", "N", "", "")
	flags.BoolP("no_mtab", "n", false, "")
	flags.StringP("types", "t", "", "")
	for _, name := range []string{"namespace", "no_mtab", "types"} { // only mount(8) passes these
		_ = flags.MarkHidden(name)
	}
	return cmd
}

func mountSpec(options config.Options, source, dir string) (daemon.Spec, error) {
	spec := daemon.Spec{Options: options}
	task, launched := launcher.Detect()
	err := errors.Join(place(&spec, task, launched), locate(&spec, source))
	if err == nil {
		spec.Dir, err = resolve(dir)
	}
	return spec, err
}

// place gives a PE its number: from the options, else from the launcher, else 0 of 1.
func place(spec *daemon.Spec, task launcher.Task, launched bool) error {
	spec.LocalPE = task.Local
	if spec.PE == config.Unset {
		spec.PE = task.Rank
	} else if !launched {
		spec.LocalPE = spec.PE
	}
	if spec.NPEs == config.Unset {
		spec.NPEs = max(task.Size, 1)
		if launched && task.Size == 0 {
			return fmt.Errorf("%s does not say how many PEs there are: set npes=", task.Launcher)
		}
	}
	if spec.PE >= spec.NPEs || spec.NPEs > config.MostPEs {
		return fmt.Errorf("pe=%d is out of range for npes=%d: PEs are numbered from 0 to npes-1, and npes is at most %d", spec.PE, spec.NPEs, config.MostPEs)
	}
	return nil
}

func locate(spec *daemon.Spec, text string) error {
	source, err := config.ParseSource(text)
	spec.Source, spec.Job, spec.Rendezvous = text, source.Job, keyxchg.Rendezvous{Host: source.Host, Port: source.Port}
	return err
}

// resolve follows links as the mount table does. It does not touch a dead mount at dir.
func resolve(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if _, err := os.Readlink(dir); err == nil {
		return filepath.EvalSymlinks(dir)
	}
	if parent, err := filepath.EvalSymlinks(filepath.Dir(dir)); err == nil {
		dir = filepath.Join(parent, filepath.Base(dir))
	}
	return dir, nil
}
