package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/spf13/cobra"

	"shmemfs/fs"
	"shmemfs/fs/fuseloop"
)

// mountChoice is the -d flag of a command that works on a mount.
type mountChoice struct{ flag *string }

func mountFlag(cmd *cobra.Command) mountChoice {
	return mountChoice{cmd.Flags().StringP("dir", "d", "", "the mount's `directory` (default $SHMEMFS_DIR, or else your only mount)")}
}

// severalMounts is the error for not naming a mount when the user has more than one.
type severalMounts []*mountinfo.Info

func (mounts severalMounts) Error() string {
	return fmt.Sprintf("you have %d mounts: name one with -d DIR or SHMEMFS_DIR, such as %q; `shmemfs status` lists them", len(mounts), mounts[0].Mountpoint)
}

// find returns the directory of a live mount.
func (c mountChoice) find() (string, error) {
	dir := cmp.Or(*c.flag, os.Getenv("SHMEMFS_DIR"))
	if dir == "" {
		mounts, err := usersMounts()
		switch {
		case err != nil:
			return "", err
		case len(mounts) == 0:
			return "", errors.New("you have no shmemfs mount on this host: start a job, or name a mount with -d DIR or SHMEMFS_DIR")
		case len(mounts) > 1:
			return "", severalMounts(mounts)
		}
		dir = mounts[0].Mountpoint
	}
	return dir, fs.CheckMount(dir)
}

// usersMounts lists the mounts that this user made, or if there are none, those that others share with allow_other.
// A mount whose daemon has died counts, or else a line that was meant for it would go to another job.
func usersMounts() ([]*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter(fuseloop.Type))
	if err != nil {
		return nil, fmt.Errorf("cannot list the mounts (%w): name one with -d DIR", err)
	}
	for _, option := range []string{fmt.Sprint("user_id=", os.Geteuid()), "allow_other"} {
		var found []*mountinfo.Info
		devices := map[[2]int]bool{} // a bind mount shows the same PE again
		for _, m := range mounts {
			device := [2]int{m.Major, m.Minor}
			if m.Root == "/" && !devices[device] && slices.Contains(strings.Split(m.VFSOptions, ","), option) {
				devices[device] = true
				found = append(found, m)
			}
		}
		if len(found) > 0 {
			return found, nil
		}
	}
	return nil, nil
}

// listedMount is a row of the list of mounts.
type listedMount struct {
	source, dir string
	pe          int    // -1 if it did not say
	problem     string // why it did not
}

// identify asks each mount for its PE, and sorts them. It waits only briefly for a daemon that is stopped.
func (mounts severalMounts) identify() []listedMount {
	const patience = 2 * time.Second
	type answer struct {
		index, pe int
		err       error
	}
	listed, answers := make([]listedMount, len(mounts)), make(chan answer, len(mounts))
	for i, m := range mounts {
		listed[i] = listedMount{m.Source, m.Mountpoint, -1, "its daemon does not answer"}
		go func() {
			pe, err := readPE(m.Mountpoint)
			answers <- answer{i, pe, err}
		}()
	}
	expired := time.After(patience)
	for waiting := len(mounts); waiting > 0; waiting-- {
		select {
		case a := <-answers:
			if a.err != nil {
				listed[a.index].problem = a.err.Error()
			} else {
				listed[a.index].pe, listed[a.index].problem = a.pe, ""
			}
		case <-expired:
			waiting = 0
		}
	}
	slices.SortStableFunc(listed, func(a, b listedMount) int {
		return cmp.Or(strings.Compare(a.source, b.source), cmp.Compare(a.pe, b.pe))
	})
	return listed
}

func readPE(dir string) (int, error) {
	if err := fs.CheckMount(dir); err != nil {
		return 0, err
	}
	text, err := os.ReadFile(filepath.Join(dir, "my_pe"))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// list prints the mounts. If all are PEs of one job, it returns one through which that job can be seen.
func (mounts severalMounts) list() (dir string) {
	listed := mounts.identify()
	rows := [][]string{{"SOURCE", "PE", "MOUNT"}}
	for _, m := range listed {
		if m.problem != "" {
			rows = append(rows, []string{m.source, "-", m.dir, m.problem})
			continue
		}
		rows = append(rows, []string{m.source, strconv.Itoa(m.pe), m.dir})
		dir = cmp.Or(dir, m.dir)
	}
	rows = append(rows, nil)
	if dir == "" || listed[0].source != listed[len(listed)-1].source {
		dir = ""
		rows = append(rows, []string{"To see a job, give one of its mounts: shmemfs status -d MOUNT"})
	}
	table(os.Stdout, rows)
	return dir
}
