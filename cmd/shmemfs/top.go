package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"shmemfs/config/units"
	"shmemfs/fs"
	"shmemfs/job"
	"shmemfs/job/rma"
)

func topCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "top [-d DIR]", Short: "Show this PE's rates and latencies to each peer, live", Args: cobra.NoArgs}
	mount := mountFlag(cmd)
	interval := cmd.Flags().DurationP("interval", "i", time.Second, "the `time` between updates")
	count := cmd.Flags().IntP("count", "n", 0, "stop after this `number` of updates")
	cmd.RunE = func(*cobra.Command, []string) error {
		dir, err := mount.find()
		if err != nil {
			return err
		} else if *interval < 10*time.Millisecond {
			return errors.New("--interval must be 10ms or more")
		}
		before, _, err := readStatus(dir)
		for shown, then := 0, time.Now(); err == nil && (*count == 0 || shown < *count); shown++ {
			time.Sleep(*interval)
			var now fs.Status
			now, _, err = readStatus(dir)
			if err == nil {
				printRates(before, now, time.Since(then))
				before, then = now, time.Now()
			}
		}
		return err
	}
	return cmd
}

func printRates(before, now fs.Status, elapsed time.Duration) {
	pes := slices.Clone(now.PEs)
	for i := range min(len(pes), len(before.PEs)) {
		pes[i].Gets, pes[i].Puts, pes[i].Atomics = since(before.PEs[i].Gets, pes[i].Gets), since(before.PEs[i].Puts, pes[i].Puts), since(before.PEs[i].Atomics, pes[i].Atomics)
	}
	busy := func(pe job.PEStatus) int64 { return pe.Gets.Count + pe.Puts.Count + pe.Atomics.Count }
	slices.SortStableFunc(pes, func(a, b job.PEStatus) int { return cmp.Compare(busy(b), busy(a)) })
	if window, err := unix.IoctlGetWinsize(unix.Stdout, unix.TIOCGWINSZ); err == nil {
		const otherLines = 5
		fmt.Print("\x1b[H\x1b[2J")
		pes = pes[:min(len(pes), max(int(window.Row)-otherLines, 1))]
	}
	rate := func(n int64) int64 { return int64(float64(n) / elapsed.Seconds()) }
	rows := [][]string{{fmt.Sprintf("job %s, PE %d of %d", now.Job, now.MyPE, now.NPEs)}, nil,
		{"PE", "STATE", "VIA", "GETS/S", "GOT/S", "LATENCY", "PUTS/S", "PUT/S", "LATENCY", "ATOMICS/S", "LATENCY"}}
	for _, pe := range pes {
		rows = append(rows, []string{
			strconv.Itoa(pe.PE), string(pe.State), cmp.Or(pe.Transport, "-"),
			fmt.Sprint(rate(pe.Gets.Count)), units.FormatSize(rate(pe.Gets.Bytes)), latency(pe.Gets),
			fmt.Sprint(rate(pe.Puts.Count)), units.FormatSize(rate(pe.Puts.Bytes)), latency(pe.Puts),
			fmt.Sprint(rate(pe.Atomics.Count)), latency(pe.Atomics),
		})
	}
	if now.Passthrough {
		rows = append(rows, []string{"Passthrough and ptr/ bypass the daemon, and are not counted."})
	}
	table(os.Stdout, rows)
}

func since(before, now rma.Tally) rma.Tally {
	return rma.Tally{Count: now.Count - before.Count, Bytes: now.Bytes - before.Bytes, Seconds: now.Seconds - before.Seconds}
}

func latency(t rma.Tally) string {
	if t.Count == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f us", t.Seconds*1e6/float64(t.Count))
}
