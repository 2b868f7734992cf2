package integration

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"shmemfs/integration/cluster"
)

// rowsAtOnce is well above the number of CPUs, since a row mostly waits for its faults to end.
const rowsAtOnce = 26

// interruptionRows lists the table in suite/interruptions/rows.py.
func interruptionRows(t *testing.T) []string {
	return strings.Fields(shell(t, shmPath, "python3 $SUITE/interruptions"))
}

func TestInterruptionsCoverEveryVerb(t *testing.T) {
	rows := interruptionRows(t)
	_, usage, _ := strings.Cut(shell(t, shmPath, "shmemfs ctl --help"), "The lines are:\n\n")
	usage, _, _ = strings.Cut(usage, "\n\n")
	verbs := regexp.MustCompile(`(?m)^  (\w+)`).FindAllStringSubmatch(usage, -1)
	if len(verbs) < 20 {
		t.Fatalf("found only %d verbs in the help:\n%s", len(verbs), usage)
	}
	for _, verb := range verbs {
		if !slices.ContainsFunc(rows, func(row string) bool { return strings.HasPrefix(row+"-", verb[1]+"-") }) {
			t.Errorf("suite/interruptions/rows.py has no row for %s", verb[1])
		}
	}
}

// TestInterruptions crosses every ctl line and file operation with timeouts, signals, a kill,
// a stopped peer and a lost link. TCP gets every cell, and the other paths a seeded sample.
func TestInterruptions(t *testing.T) {
	rows := interruptionRows(t)
	if *inVM != "" {
		t.Run("verbs", func(t *testing.T) { interruptRows(t, verbsPath(), sample(rows, 4, 16), 1, 3) })
		return
	}
	cells := map[bool]int{false: 3, true: 12}[*soak]
	t.Run(tcpPath.Name, func(t *testing.T) { interruptRows(t, tcpPath, rows, rowsAtOnce, 0) })
	t.Run(shmPath.Name, func(t *testing.T) { interruptRows(t, shmPath, sample(rows, 14, len(rows)), rowsAtOnce, cells) })
	t.Run(racePath.Name, func(t *testing.T) { interruptRows(t, racePath, sample(rows, 7, len(rows)), rowsAtOnce, cells) })
}

func sample(rows []string, usually, inSoak int) []string {
	rows = slices.Clone(rows)
	rand.New(rand.NewPCG(*seed, uint64(usually))).Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
	if *soak {
		return rows[:inSoak]
	}
	return rows[:usually]
}

// interruptRows gives each row a job of its own, on hosts that no other job is using, so
// that a fault holds up one call and not a queue of them. With 0 cells, it runs them all.
func interruptRows(t *testing.T, path cluster.Path, rows []string, atOnce, cells int) {
	waiting := make(chan string, len(rows))
	for _, row := range rows {
		waiting <- row
	}
	close(waiting)
	var runners sync.WaitGroup
	var ran, hits atomic.Int64
	for runner := range atOnce {
		runners.Go(func() {
			for row := range waiting {
				t.Run(row, func(t *testing.T) {
					ran.Add(1)
					report := interruptRow(t, path, 3*runner, row, cells)
					hits.Add(int64(strings.Count(report, "hit in flight")))
					t.Log("\n" + report)
				})
			}
		})
	}
	runners.Wait()
	t.Logf("seed %d: %d faults hit a call in flight, in %d rows", *seed, hits.Load(), ran.Load())
	if ran.Load() > 0 && hits.Load() == 0 {
		t.Error("no fault hit a call in flight")
	}
}

func interruptRow(t *testing.T, path cluster.Path, firstHost int, row string, cells int) string {
	var cut, mend string
	switch {
	case path.Hosts > 0:
		path.FirstHost = firstHost
		link := "ip link set " + cluster.HostName(firstHost+1)
		cut, mend = link+" nomaster", link+" master bridge0"
	case *inVM != "":
		cut, mend = "ip link set rdma1 down", "ip link set rdma1 up"
	}
	j := startJob(t, path, 3, fmt.Sprint("size=13m,timeout=", time.Duration(slowdown(path))*1500*time.Millisecond))
	if mend != "" { // a row that fails must not leave the next one without a link
		t.Cleanup(func() { sh(t, j, "%s", mend) })
	}
	command := fmt.Sprintf("CUT_LINK='%s' MEND_LINK='%s' python3 $SUITE/interruptions %s %d", cut, mend, row, *seed)
	if cells > 0 {
		command += fmt.Sprint(" ", cells)
	}
	script := prepared(j.Script(command), path)
	script.Limit *= 5
	report, err := script.Run()
	must(t, err)
	return report
}
