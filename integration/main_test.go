// Package integration tests the built binary from outside, through real mounts.
package integration

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"shmemfs/integration/cluster"
)

// inVM is the connect option of the verbs path, in a guest of rdma-vm. It is "" on the host.
var inVM = flag.String("vm", "", "run over Soft-RoCE with this connect option: auto or cm")

var soak = flag.Bool("soak", false, "run at full length what is otherwise cut short")

func TestMain(m *testing.M) {
	flag.Parse()
	cluster.Enter(prepare)
	os.Exit(m.Run())
}

// prepare does what cannot wait until the tests are inside the sandbox, which has no network.
func prepare(work string) error {
	// An ordinary user may not be able to read the source tree.
	copying := exec.Command("bash", "-ec", `cp -r integration/suite examples "$0"; chmod -R a+rX "$0"`, work)
	copying.Dir = cluster.Root()
	if output, err := copying.CombinedOutput(); err != nil {
		return fmt.Errorf("copying the scripts: %w: %s", err, output)
	}
	if selects(flag.Lookup("test.run").Value.String(), "TestVM") {
		return prepareKernels()
	}
	return nil
}

// selects reports whether a -run pattern starts a top-level test. As in package testing, a bar
// separates alternatives and a slash begins a subtest's pattern, unless they are in parentheses.
func selects(pattern, test string) bool {
	var topLevel strings.Builder
	depth, inSubtest := 0, false
	for _, c := range pattern {
		switch {
		case c == '(':
			depth++
		case c == ')':
			depth--
		case depth == 0 && (c == '/' || c == '|'):
			inSubtest = c == '/'
		}
		if !inSubtest {
			topLevel.WriteRune(c)
		}
	}
	matched, _ := regexp.MatchString(topLevel.String(), test) // package testing reports a bad pattern
	return matched
}

var (
	shmPath   = cluster.Path{Name: "shm", Transport: "shm"}
	userPath  = cluster.Path{Name: "shm-user", Transport: "shm", AsUser: true, Binary: cluster.Static}
	tcpPath   = cluster.Path{Name: "tcp", Transport: "tcp", Hosts: cluster.Hosts}
	clearPath = cluster.Path{Name: "tcp-clear", Transport: "tcp", Hosts: cluster.Hosts, Options: "encrypt=off"}
	// Some PEs of this path share a host, and its daemons look for data races.
	racePath = cluster.Path{Name: "mixed-race", Transport: "tcp", Hosts: 2, Binary: cluster.Race}
)

func paths() []cluster.Path {
	if *inVM != "" {
		return []cluster.Path{verbsPath()}
	}
	return []cluster.Path{shmPath, userPath, tcpPath, clearPath, racePath}
}

func verbsPath() cluster.Path {
	return cluster.Path{Name: "verbs", Transport: "verbs", Options: "transport=verbs,connect=" + *inVM}
}

// networkPath is for tests of what only a network can do to a job.
func networkPath() cluster.Path {
	if *inVM != "" {
		return verbsPath()
	}
	return tcpPath
}

func overEveryPath(t *testing.T, test func(*testing.T, cluster.Path)) {
	for _, path := range paths() {
		t.Run(path.Name, func(t *testing.T) { test(t, path) })
	}
}

// overEveryPathAtOnce is for tests that mostly wait.
func overEveryPathAtOnce(t *testing.T, test func(*testing.T, cluster.Path)) {
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		t.Parallel()
		test(t, path)
	})
}

// slowdown is how much longer things take on the path, which tests allow for.
func slowdown(path cluster.Path) int {
	switch {
	case *inVM != "":
		return 5
	case path.Binary == cluster.Race:
		return 2
	}
	return 1
}

// share divides the scripts' counts of rounds. The variants of a transport have them all only in a soak.
func share(path cluster.Path) int {
	switch {
	case *inVM != "":
		return 200
	case path == racePath || !*soak && (path == userPath || path == clearPath):
		return 10
	}
	return 1
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newJob prepares a job that is stopped, and must stop well, when the test ends.
func newJob(t *testing.T, path cluster.Path, npes int, options string) *cluster.Job {
	t.Helper()
	j, err := cluster.NewJob(path, npes, "size=8m,"+options)
	must(t, err)
	t.Cleanup(func() {
		if err := j.Stop(); err != nil {
			t.Error(err)
		}
		for _, pe := range j.PEs {
			if log := pe.Log.String(); t.Failed() && log != "" {
				t.Logf("PE %d logged:\n%s", pe.Number, log)
			}
		}
	})
	return j
}

func startJob(t *testing.T, path cluster.Path, npes int, options string) *cluster.Job {
	t.Helper()
	j := newJob(t, path, npes, options)
	must(t, j.Start())
	return j
}

// prepared gives a script the helpers of suite/lib.sh, and what they need to know.
func prepared(script cluster.Script, path cluster.Path) cluster.Script {
	work := cluster.Work()
	script.Text = `. "$SUITE/lib.sh"; ` + script.Text
	script.Limit = time.Duration(slowdown(path)) * time.Minute
	script.Env = append(script.Env, "SUITE="+work+"/suite", "EXAMPLES="+work+"/examples", "WORK="+work, "ROOT="+cluster.Root(),
		"PYTHONPATH="+work+"/suite", "PYTHONDONTWRITEBYTECODE=1", "OPENBLAS_NUM_THREADS=1",
		fmt.Sprint("SLOWDOWN=", slowdown(path)), fmt.Sprint("SHARE=", share(path)), fmt.Sprint("SHORT=", testing.Short()), fmt.Sprint("SOAK=", map[bool]int{true: 1}[*soak]))
	return script
}

// sh runs a script beside a job, and returns its output.
func sh(t *testing.T, j *cluster.Job, format string, args ...any) string {
	t.Helper()
	if len(args) > 0 {
		format = fmt.Sprintf(format, args...)
	}
	output, err := prepared(j.Script(format), j.Path).Run()
	must(t, err)
	return strings.TrimSpace(output)
}

// shell runs a script that mounts for itself, in a directory and with a key of its own.
func shell(t *testing.T, path cluster.Path, text string) string {
	t.Helper()
	j := newJob(t, path, 0, "")
	return sh(t, j, "%s", `export XDG_CONFIG_HOME=$HOME/.config; mkdir a b c; trap unmount_all EXIT; `+text)
}
