// Package launcher finds out where a process stands in a job that Slurm, MPI,
// torchrun or Kubernetes has started, and talks to those that offer a board.
package launcher

import (
	"cmp"
	"context"
	"fmt"
	"hash/fnv"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	"shmemfs/keyxchg"
)

// Env is a process's environment.
type Env map[string]string

// Task is this process's place in a launcher's job.
type Task struct {
	Launcher string
	Rank     int
	Size     int // 0 if the launcher does not say
	Local    int // the rank on this host

	// OpenBoard connects to the launcher's board. It is nil for a launcher that has none.
	OpenBoard func() (Board, error)
	// Without a board, Job names the job. If it is "" too, the user must give --source.
	Job string
	// Without a board, Root is rank 0's host, or "" if all ranks are on this one.
	Root string
}

// Board is a launcher's key-value store, through which ranks find each other. It
// must be closed before the command starts.
type Board interface {
	keyxchg.Board
	Size() int
	Close() error
}

type kind struct {
	marker string // a variable that the launcher sets for each task
	read   func(Env) (Task, bool)
}

// When one launcher sets several markers, the first here wins.
var kinds = []kind{
	{"PMI_FD", pmiTask},
	{"PMIX_RANK", pmixTask},
	{"WORLD_SIZE", torchTask},
	{"SLURM_STEP_ID", slurmTask},
	{"JOB_COMPLETION_INDEX", kubernetesTask},
}

// Detect finds the innermost launcher of this process.
func Detect() (Task, bool) { return detect(parseEnv(os.Environ()), ancestors) }

// detect chooses among nested launchers, such as mpirun inside srun. Each marker is inherited
// from where it was set, so the innermost launcher's is the one that the fewest ancestors have.
func detect(env Env, ancestors func() []Env) (best Task, found bool) {
	var candidates []kind
	for _, k := range kinds {
		if _, ok := k.read(env); ok && env[k.marker] != "" {
			candidates = append(candidates, k)
		}
	}
	var line []Env
	if len(candidates) > 1 {
		line = ancestors()
	}
	shallowest := len(line) + 1
	for _, k := range candidates {
		depth := 0
		for depth < len(line) && line[depth][k.marker] == env[k.marker] {
			depth++
		}
		if depth < shallowest {
			best, found = k.read(env)
			shallowest = depth
		}
	}
	return best, found
}

func parseEnv(pairs []string) Env {
	env := Env{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	return env
}

var parentPattern = regexp.MustCompile(`(?m)^PPid:\s+(\d+)`)

// ancestors returns the environments that the parent, its parent and so on started with, as far as they can be read.
func ancestors() (line []Env) {
	for pid := strconv.Itoa(os.Getppid()); pid != "0"; {
		environment, err := os.ReadFile("/proc/" + pid + "/environ")
		status, _ := os.ReadFile("/proc/" + pid + "/status")
		parent := parentPattern.FindSubmatch(status)
		if err != nil || parent == nil {
			break
		}
		line, pid = append(line, parseEnv(strings.Split(string(environment), "\x00"))), string(parent[1])
	}
	return line
}

// number reads the first of the variables that holds one, or gives -1.
func (e Env) number(names ...string) int {
	for _, name := range names {
		if n, err := strconv.Atoi(strings.TrimSpace(e[name])); err == nil && n >= 0 {
			return n
		}
	}
	return -1
}

func (e Env) task(launcher string, rank, size, local int) (Task, bool) {
	return Task{Launcher: launcher, Rank: rank, Size: max(size, 0), Local: max(local, 0)}, rank >= 0
}

func pmiTask(e Env) (Task, bool) {
	t, ok := e.task("PMI", e.number("PMI_RANK"), e.number("PMI_SIZE"), e.number("MPI_LOCALRANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"))
	t.OpenBoard = func() (Board, error) {
		return openPMI(os.NewFile(uintptr(e.number("PMI_FD")), "PMI_FD"), t.Rank, t.Size)
	}
	return t, ok && e.number("PMI_FD") >= 0
}

func pmixTask(e Env) (Task, bool) {
	t, ok := e.task("PMIx", e.number("PMIX_RANK"), e.number("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"), e.number("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
	t.OpenBoard = openPMIx
	return t, ok
}

func torchTask(e Env) (Task, bool) {
	t, ok := e.task("torchrun", e.number("RANK"), e.number("WORLD_SIZE"), e.number("LOCAL_RANK"))
	// The master's address and port are this job's alone while it runs.
	t.Job = fmt.Sprintf("torch-%x", digest(e["MASTER_ADDR"], e["MASTER_PORT"], e["TORCHELASTIC_RUN_ID"], e["TORCHELASTIC_RESTART_COUNT"]))
	if e.number("LOCAL_WORLD_SIZE") != t.Size {
		t.Root = e["MASTER_ADDR"]
	}
	return t, ok && e["MASTER_ADDR"] != ""
}

func slurmTask(e Env) (Task, bool) {
	const firstSpecialStep = 0xfffffff0 // a batch script, or salloc's shell
	t, ok := e.task("Slurm", e.number("SLURM_PROCID"), e.number("SLURM_STEP_NUM_TASKS"), e.number("SLURM_LOCALID"))
	step := e.number("SLURM_STEP_ID")
	t.Job = fmt.Sprintf("slurm-%s.%d", e["SLURM_JOB_ID"], step)
	if e.number("SLURM_STEP_NUM_NODES") != 1 {
		t.Root = firstHost(e["SLURM_STEP_NODELIST"])
	}
	return t, ok && step >= 0 && step < firstSpecialStep
}

func kubernetesTask(e Env) (Task, bool) {
	return e.task("Kubernetes", e.number("JOB_COMPLETION_INDEX"), 0, 0)
}

var hostRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// firstHost reads a list such as rack[1-2]n[01-04,07],login.
func firstHost(list string) string {
	first, _, _ := strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return first
}

func digest(parts ...string) uint64 {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(strings.Join(parts, "\x00")))
	return hash.Sum64()
}

// Rendezvous is where the ranks of a launcher with no board meet. The port comes from
// the job's name, and lies below those that the kernel hands out.
func (t Task) Rendezvous(timeout time.Duration) keyxchg.Rendezvous {
	if t.Root == "" {
		return keyxchg.Rendezvous{}
	}
	const first, count = 20000, 9000 // which also keeps clear of torch's own 29400 and 29500
	at := keyxchg.Rendezvous{Host: t.Root, Port: first + int(digest(t.Job)%count), Spare: keyxchg.SparePorts}
	if t.Launcher == "Slurm" && t.Rank != 0 {
		at.Host = cmp.Or(slurmAddress(t.Root, timeout), t.Root)
	}
	return at
}

var nodeAddress = regexp.MustCompile(`NodeAddr=(\S+)`)

// slurmAddress asks Slurm's controller for the address of a node whose name does not resolve.
// It returns "" if the name resolves, or if the controller does not know.
func slurmAddress(node string, timeout time.Duration) string {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if _, err := net.DefaultResolver.LookupHost(ctx, node); err == nil {
		return ""
	}
	description, _ := exec.CommandContext(ctx, "scontrol", "show", "node", node).Output()
	if match := nodeAddress.FindSubmatch(description); match != nil {
		return string(match[1])
	}
	return ""
}
