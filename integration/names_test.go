package integration

import (
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"golang.org/x/sys/unix"

	"shmemfs/integration/cluster"
)

// nameOp is one call on a pair of names. The clients move to a new pair now and then, which keeps each history short.
type nameOp struct {
	verb string // create, rename, remove or stat
	pair int64
	name int   // which of the two; rename moves it to the other
	size int64 // that create gives it
}

// nameResult is how a call ended. A change whose PE or majority was lost may or may not have been made.
type nameResult struct {
	errno   syscall.Errno
	size    int64
	unknown bool
}

const (
	opsPerPair = 100
	noSuchName = -1
)

// namesModel is a directory of two names, each with a size.
var namesModel = porcupine.Model{
	Init: func() any { return [2]int64{noSuchName, noSuchName} },
	Step: func(state, input, output any) (bool, any) {
		sizes, op, got := state.([2]int64), input.(nameOp), output.(nameResult)
		var want nameResult
		switch exists := sizes[op.name] != noSuchName; {
		case op.verb == "create" && exists:
			want.errno = unix.EEXIST
		case op.verb == "create":
			sizes[op.name] = op.size
		case !exists:
			want.errno = unix.ENOENT
		case op.verb == "rename":
			sizes[op.name], sizes[1-op.name] = noSuchName, sizes[op.name]
		case op.verb == "remove":
			sizes[op.name] = noSuchName
		default:
			want.size = sizes[op.name]
		}
		return got.unknown || got == want, sizes
	},
}

type namesHistory struct {
	start             time.Time
	issued, succeeded atomic.Int64
	failed            atomic.Int64
	stopped           atomic.Bool

	mu    sync.Mutex
	pairs map[int64][]porcupine.Operation
}

// TestNamesAreLinearizable creates, renames, removes and looks up names from every PE, while
// one after another is killed, paused or cut off.
func TestNamesAreLinearizable(t *testing.T) {
	const npes, timeout = 4, time.Second
	j := startJob(t, tcpPath, npes, fmt.Sprint("timeout=", timeout))
	h := &namesHistory{start: time.Now(), pairs: map[int64][]porcupine.Operation{}}
	var clients sync.WaitGroup
	for id := range 2 * npes {
		clients.Go(func() { h.work(t, j.PEs[id%npes], rand.New(rand.NewPCG(*seed, uint64(id)))) })
	}
	stop := sync.OnceFunc(func() {
		h.stopped.Store(true)
		clients.Wait()
	})
	defer stop()

	random, faults := rand.New(rand.NewPCG(*seed, 99)), 4
	if *soak {
		faults = *faultCount
	}
	for i := range faults {
		// The first fault kills PE 0, which leads at the start. Later ones take the leader two times in three.
		victim := j.PEs[awaitVoters(t, j.PEs[random.IntN(npes)], 3).Names.Leader]
		if i > 2 && random.IntN(3) == 0 {
			victim = j.PEs[random.IntN(npes)]
		}
		for enough, began := h.succeeded.Load()+200, time.Now(); h.succeeded.Load() < enough; time.Sleep(10 * time.Millisecond) {
			if time.Since(began) > time.Minute {
				t.Fatalf("the names have stopped changing after %d faults", i)
			}
		}
		length := timeout/2 + time.Duration(random.Int64N(int64(2*timeout)))
		switch i % 3 {
		case 0:
			victim.Kill()
			time.Sleep(length / 4)
			must(t, victim.Start())
		case 1:
			victim.Signal(syscall.SIGSTOP)
			time.Sleep(length)
			victim.Signal(syscall.SIGCONT)
		case 2:
			restore := cutOff(t, j, victim)
			time.Sleep(length)
			restore()
		}
		must(t, j.AwaitAll())
	}
	stop()

	t.Logf("seed %d: %d faults; %d calls were answered and %d failed", *seed, faults, h.succeeded.Load(), h.failed.Load())
	if h.failed.Load() == 0 {
		t.Error("the faults and the calls never met")
	}
	for pair, history := range h.pairs {
		if verdict := porcupine.CheckOperationsTimeout(namesModel, history, time.Minute); verdict != porcupine.Ok {
			t.Fatalf("the history of pair %d is %s:\n%+v", pair, verdict, history)
		}
	}
	sh(t, j, `for m in $MOUNTS; do is $m .names.may_have_lost null; done`)
}

// work goes through a descriptor of all/, since the path is an ordinary empty directory while the PE is remounted.
func (h *namesHistory) work(t *testing.T, pe *cluster.PE, random *rand.Rand) {
	for ; !h.stopped.Load(); time.Sleep(20 * time.Millisecond) {
		dir, err := unix.Open(pe.Dir+"/all", unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		// After a failure it first looks a name up, so that few changes have an unknown fate.
		for verb := "stat"; !h.stopped.Load(); verb = []string{"create", "create", "rename", "remove", "stat", "stat", "stat"}[random.IntN(7)] {
			n := h.issued.Add(1)
			op := nameOp{verb: verb, pair: n / opsPerPair, name: random.IntN(2)}
			if op.pair%2 == 0 {
				op.size = n // The other pairs are made by open, and stay empty.
			}
			if !h.record(t, dir, op) {
				break
			}
			if random.IntN(20) == 0 {
				time.Sleep(5 * time.Millisecond) // Leases are granted only in lulls.
			}
		}
		_ = unix.Close(dir)
	}
}

func (h *namesHistory) record(t *testing.T, dir int, op nameOp) (answered bool) {
	called := time.Since(h.start)
	size, err := op.run(dir)
	entry := porcupine.Operation{Input: op, Call: int64(called), Return: int64(time.Since(h.start))}
	switch code, _ := err.(syscall.Errno); code {
	case 0, unix.ENOENT, unix.EEXIST:
		h.succeeded.Add(1)
		entry.Output, answered = nameResult{errno: code, size: size}, true
	case unix.EHOSTDOWN, unix.ENOTCONN, unix.ECONNABORTED:
		h.failed.Add(1)
		if op.verb == "stat" {
			return false
		}
		entry.Output, entry.Return = nameResult{unknown: true}, math.MaxInt64
	default:
		t.Errorf("%+v: %v", op, err)
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pairs[op.pair] = append(h.pairs[op.pair], entry)
	return answered
}

func (op nameOp) run(dir int) (size int64, err error) {
	name, other := fmt.Sprint(op.pair, "-", op.name), fmt.Sprint(op.pair, "-", 1-op.name)
	switch {
	case op.verb == "rename":
		return 0, unix.Renameat(dir, name, dir, other)
	case op.verb == "remove":
		return 0, unix.Unlinkat(dir, name, 0)
	case op.verb == "stat":
		var info unix.Stat_t
		err := unix.Fstatat(dir, name, &info, 0)
		return info.Size, err
	case op.size == 0:
		fd, err := unix.Openat(dir, name, unix.O_CREAT|unix.O_EXCL|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
		if err == nil {
			_ = unix.Close(fd)
		}
		return 0, err
	}
	fd, err := unix.Openat(dir, "../ctl", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, unix.ENOTCONN // The mount has gone.
	}
	defer func() { _ = unix.Close(fd) }()
	_, err = unix.Write(fd, fmt.Appendf(nil, "alloc %s %d\n", name, op.size))
	return 0, err
}
