package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"shmemfs/cmd/shmemfs/internal/supervise"
	"shmemfs/config/units"
	"shmemfs/fs"
	"shmemfs/job"
	"shmemfs/job/state/group"
)

func readStatus(dir string) (status fs.Status, text []byte, err error) {
	text, err = os.ReadFile(filepath.Join(dir, "status"))
	if err == nil {
		err = json.Unmarshal(text, &status)
	}
	return status, text, err
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status [-d DIR]", Short: "Show the PEs, how each is reached, and what is waited for", Args: cobra.NoArgs}
	mount, asJSON := mountFlag(cmd), cmd.Flags().Bool("json", false, "print the status file")
	cmd.RunE = func(*cobra.Command, []string) error {
		dir, err := mount.find()
		if mounts, several := errors.AsType[severalMounts](err); several && !*asJSON {
			dir, err = mounts.list(), nil
			if dir == "" {
				return nil
			}
		}
		if err != nil {
			return err
		}
		status, text, err := readStatus(dir)
		if err != nil {
			return err
		} else if *asJSON {
			_, err = os.Stdout.Write(text)
			return err
		}
		printStatus(status)
		return printContention(dir, status)
	}
	return cmd
}

// table prints rows in columns. A cell cannot move the cursor, whatever a user named it.
func table(w io.Writer, rows [][]string) {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = supervise.Printable(cell)
		}
		_, _ = fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush()
}

func printStatus(s fs.Status) {
	passthrough := "on"
	if !s.Passthrough {
		passthrough = "off: " + s.PassthroughReason
	}
	rows := [][]string{{"job", s.Job}, {"pe", fmt.Sprintf("%d of %d", s.MyPE, s.NPEs)}, {"passthrough", passthrough}}
	if s.Commands != nil && s.Commands.Restarts > 0 {
		rows = append(rows, []string{"restarts", strconv.Itoa(s.Commands.Restarts)})
	}
	rows = append(rows, nameRows(s.Names)...)
	for _, name := range slices.Sorted(maps.Keys(s.Details)) {
		rows = append(rows, []string{name, s.Details[name]})
	}
	table(os.Stdout, rows)

	rows = [][]string{nil, {"PE", "HOST", "STATE", "TRANSPORT", "REASON"}}
	for _, pe := range s.PEs {
		rows = append(rows, []string{strconv.Itoa(pe.PE), cmp.Or(pe.Host, "-"), string(pe.State), cmp.Or(pe.Transport, "-"), pe.Reason})
	}
	rows = append(rows, nil, []string{"SEGMENT", "SIZE"})
	for _, segment := range s.Segments {
		row := []string{segment.Name, units.FormatSize(segment.Size)}
		if segment.Lost {
			row = append(row, "this PE's part was lost when it restarted")
		}
		rows = append(rows, row)
	}
	table(os.Stdout, rows)
}

// nameRows says who keeps the job's names, and what is wrong with them.
func nameRows(names group.Status) [][]string {
	voters := "PE " + ranges(names.Voters)
	if names.Leader >= 0 {
		voters += fmt.Sprint(", led by PE ", names.Leader)
	}
	rows := [][]string{{"voters", voters}}
	if names.Problem != "" {
		rows = append(rows, []string{"names cannot change", names.Problem})
	}
	if names.MayHaveLost != "" {
		rows = append(rows, []string{"warning", "recent changes may be lost: " + names.MayHaveLost})
	}
	return rows
}

// printContention asks the other PEs, which the status file never does.
func printContention(dir string, s fs.Status) error {
	survey, err := fs.Survey(dir)
	if err != nil {
		return err
	}
	process := func(pid uint32, pe int) string { return fmt.Sprintf("pid %d on PE %d (%s)", pid, pe, s.PEs[pe].Host) }
	age := func(line job.Line) string { return max(time.Since(line.Since), 0).Round(time.Second).String() }
	var rows [][]string
	heading := func(count int, columns ...string) {
		if count > 0 {
			rows = append(rows, nil, columns)
		}
	}

	ended := endedCommands(s.Commands)
	heading(len(ended), "COMMAND OF", "HAS ENDED")
	rows = append(rows, ended...)
	heading(len(survey.Collectives), "COLLECTIVE", "MEMBERS", "WAITING FOR")
	for _, c := range survey.Collectives {
		rows = append(rows, []string{c.Line, strconv.Itoa(c.Members), "PE " + ranges(c.WaitingFor)})
	}
	heading(len(survey.Blocked), "BLOCKED LINE", "WRITTEN BY", "FOR")
	for _, l := range survey.Blocked {
		rows = append(rows, []string{l.Text, process(l.Pid, l.PE), age(l)})
	}
	heading(len(survey.Locks)+len(survey.LockWaiters), "LOCK ON", "KIND", "BYTES", "HELD OR AWAITED")
	first := len(rows)
	for i, l := range slices.Concat(survey.Locks, survey.LockWaiters) {
		role := "held by "
		if i >= len(survey.Locks) {
			role = "awaited by "
		}
		rows = append(rows, []string{l.File, l.Mode + " " + l.Kind, fmt.Sprintf("%d-%d", l.Start, l.End), role + process(l.Pid, l.PE)})
	}
	slices.SortStableFunc(rows[first:], func(a, b []string) int { return strings.Compare(a[0], b[0]) })
	heading(len(survey.Unfinished), "UNFINISHED LINE", "AWAITS A NEWLINE FROM")
	for _, l := range survey.Unfinished {
		rows = append(rows, []string{l.Text, process(l.Pid, l.PE)})
	}
	heading(survey.Omitted, fmt.Sprintf("%d more blocked or unfinished lines are not shown", survey.Omitted))
	heading(len(survey.Failed), "FAILED LINE", "WRITTEN BY", "TIMES", "LAST", "CAUSE")
	for _, l := range survey.Failed {
		rows = append(rows, []string{l.Text, process(l.Pid, l.PE), strconv.Itoa(l.Count), age(l.Line) + " ago", l.Cause})
	}
	heading(len(survey.Silent), "No answer from PE "+ranges(survey.Silent))
	table(os.Stdout, rows)
	return nil
}

// endedCommands gives a row for each way in which commands have ended. commands may be nil.
func endedCommands(commands *fs.Commands) (rows [][]string) {
	if commands == nil {
		return nil
	}
	pes := map[string][]int{}
	for _, c := range commands.Ended {
		pes[c.How()] = append(pes[c.How()], c.PE)
	}
	for _, how := range slices.Sorted(maps.Keys(pes)) {
		rows = append(rows, []string{"PE " + ranges(pes[how]), "it " + how})
	}
	return rows
}

// ranges writes rising numbers as 0-3,8.
func ranges(numbers []int) string {
	var parts []string
	for len(numbers) > 0 {
		run := 1
		for run < len(numbers) && numbers[run] == numbers[0]+run {
			run++
		}
		parts = append(parts, strconv.Itoa(numbers[0]))
		if run > 1 {
			parts[len(parts)-1] += "-" + strconv.Itoa(numbers[run-1])
		}
		numbers = numbers[run:]
	}
	return cmp.Or(strings.Join(parts, ","), "none")
}
