package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/cmd/shmemfs/internal/launcher"
	"shmemfs/cmd/shmemfs/internal/supervise"
	"shmemfs/config"
	"shmemfs/keyxchg"
)

func runCommand() *cobra.Command {
	var count int
	var source string
	run := &supervise.Run{}
	cmd := &cobra.Command{
		Use:     "run [-n PES] [--restart N | --keep-going] [-o OPTIONS] -- COMMAND...",
		Short:   "Run a command once for each PE of a new job, here or under a launcher",
		Example: "  shmemfs run -n 4 -- ./ring.sh\n  srun shmemfs run -- ./ring.sh",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("usage: shmemfs run [-n PES] [-o OPTIONS] -- COMMAND [ARGUMENT]")
			}
			if run.Restarts < 0 {
				return fmt.Errorf("--restart %d: it must be 0 or more", run.Restarts)
			}
			options, err := config.Load(cmd.Flags(), false)
			if err != nil {
				return err
			}
			options.Foreground, options.Background = true, false
			if cmd.Flags().Changed("count") {
				run.Specs, err = localSpecs(options, count)
			} else {
				run.Specs, err = launchedSpecs(options, source)
			}
			if err != nil {
				return &exit{supervise.StatusFailed, err}
			}
			run.Command = args
			if status := run.Wait(); status != 0 {
				return &exit{status: status}
			}
			return nil
		},
	}
	flags := cmd.Flags()
	config.AddFlags(flags)
	flags.SetInterspersed(false)
	flags.IntVarP(&count, "count", "n", 0, "start this `number` of PEs on this host (default one for each task of the launcher)")
	flags.BoolVar(&run.Tag, "tag", false, "start each line of output with its PE")
	flags.StringVar(&source, "source", "", "meet at this `HOST[:PORT]/JOB`, with the key file, whatever the launcher offers")
	flags.IntVar(&run.Restarts, "restart", 0, "when a command fails, stop all and start them again, at most this `number` of times")
	flags.BoolVar(&run.KeepGoing, "keep-going", false, "when a command fails, let the others finish")
	cmd.MarkFlagsMutuallyExclusive("count", "source")
	cmd.MarkFlagsMutuallyExclusive("restart", "keep-going")
	return cmd
}

func localSpecs(options config.Options, count int) ([]daemon.Spec, error) {
	const mostOnOneHost = 4096
	if count < 1 || count > mostOnOneHost {
		return nil, fmt.Errorf("-n %d: it must be from 1 to %d", count, mostOnOneHost)
	}
	if count > 1 && (options.SysV != config.Unset || options.Backing != "" && !strings.Contains(options.Backing, "%p")) {
		return nil, errors.New("backing= would give every PE the same memory: name a file with %p, which stands for the PE's number")
	}
	job, key := fmt.Sprintf("run-%.12s", rand.Text()), keyxchg.NewKey()
	specs := make([]daemon.Spec, count)
	for pe := range specs {
		options.PE, options.NPEs = pe, count
		specs[pe] = daemon.Spec{Options: options, Source: job, Job: job, Secret: key.Reveal(), LocalPE: pe}
		offsetMetricsPort(&specs[pe])
	}
	return specs, nil
}

// offsetMetricsPort gives each PE of a host a port of its own, counting up from the one in the option.
func offsetMetricsPort(spec *daemon.Spec) {
	host, text, _ := net.SplitHostPort(spec.Metrics)
	if port, _ := strconv.Atoi(text); port > 0 {
		spec.Metrics = net.JoinHostPort(host, strconv.Itoa(port+spec.LocalPE))
	}
}

func launchedSpecs(options config.Options, source string) ([]daemon.Spec, error) {
	task, launched := launcher.Detect()
	if !launched && source == "" {
		return localSpecs(options, max(options.NPEs, 1))
	}
	spec := daemon.Spec{Options: options}
	var err error
	switch {
	case source != "":
		err = errors.Join(place(&spec, task, launched), locate(&spec, source))
	case task.OpenBoard != nil:
		err = introduce(&spec, task)
	case task.Job == "":
		err = fmt.Errorf("%s does not say where PE 0 is: give --source HOST/JOB", task.Launcher)
	default:
		spec.PE, spec.NPEs = config.Unset, config.Unset // an outer `run` may have set them
		spec.Job, spec.Rendezvous = task.Job, task.Rendezvous(options.Timeout)
		err = place(&spec, task, true)
	}
	spec.Source = cmp.Or(spec.Source, spec.Job)
	offsetMetricsPort(&spec)
	return []daemon.Spec{spec}, err
}

// introduce wires the job up through the launcher's board.
func introduce(spec *daemon.Spec, task launcher.Task) error {
	done := make(chan error, 1)
	go func() { done <- meetAtBoard(spec, task) }()
	limit := 2 * spec.Timeout // ranks may start a timeout apart, and then have as long to reach rank 0
	select {
	case err := <-done:
		return err
	case <-time.After(limit):
		return fmt.Errorf("the other ranks did not come to %s within %v: every task must run `shmemfs run`", task.Launcher, limit)
	}
}

func meetAtBoard(spec *daemon.Spec, task launcher.Task) error {
	board, err := task.OpenBoard()
	if err != nil {
		return err
	}
	in, err := keyxchg.Introduce(board, task.Rank, board.Size(), spec.Listen, spec.Timeout)
	if err != nil {
		return err // without closing the board, so that the launcher sees a failure and ends the job
	}
	spec.PE, spec.NPEs, spec.LocalPE = task.Rank, board.Size(), task.Local
	spec.Job, spec.Rendezvous, spec.Secret = in.Job, in.Rendezvous, in.Key.Reveal()
	// The command may be an MPI program. PMI's descriptor serves only one client, so it is hidden.
	// PMIx accepts a second client if that one keeps its data in a private table, which is what gds=hash selects.
	return errors.Join(board.Close(), os.Unsetenv("PMI_FD"), os.Setenv("PMIX_MCA_gds", "hash"))
}
