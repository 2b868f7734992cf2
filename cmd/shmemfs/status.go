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

	"github.com/spf13/cobra"

	"shmemfs/config/units"
	"shmemfs/fs"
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
			if strings.ContainsFunc(cell, func(r rune) bool { return !strconv.IsPrint(r) }) {
				row[i] = strconv.Quote(cell)
			}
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
		rows = append(rows, []string{segment.Name, units.FormatSize(segment.Size)})
	}
	table(os.Stdout, rows)
}

// printContention asks the other PEs, which the status file never does.
func printContention(dir string, s fs.Status) error {
	survey, err := fs.Survey(dir)
	if err != nil {
		return err
	}
	var rows [][]string
	if len(survey.Collectives) > 0 {
		rows = append(rows, nil, []string{"COLLECTIVE", "MEMBERS", "WAITING FOR"})
	}
	for _, c := range survey.Collectives {
		rows = append(rows, []string{c.Line, strconv.Itoa(c.Members), "PE " + ranges(c.WaitingFor)})
	}
	if len(survey.Locks) > 0 {
		rows = append(rows, nil, []string{"LOCK ON", "KIND", "BYTES", "HELD BY"})
	}
	for _, l := range survey.Locks {
		rows = append(rows, []string{l.File, l.Mode + " " + l.Kind, fmt.Sprintf("%d-%d", l.Start, l.End), fmt.Sprintf("pid %d on PE %d (%s)", l.Pid, l.PE, s.PEs[l.PE].Host)})
	}
	if len(survey.Silent) > 0 {
		rows = append(rows, nil, []string{"No answer from PE " + ranges(survey.Silent)})
	}
	table(os.Stdout, rows)
	return nil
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
