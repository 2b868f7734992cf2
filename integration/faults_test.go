package integration

import (
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/integration/cluster"
)

var (
	faultCount = flag.Int("faults", 18, "inject at least this many faults")
	leastOps   = flag.Int64("ops", 0, "go on until this many operations have succeeded")
	seed       = flag.Uint64("seed", 1, "of the faults and the operations")
)

const (
	faultPEs      = 4
	clientsPerPE  = 3
	opsPerWord    = 200 // then the clients move on, which keeps each word's history short
	faultsTimeout = 600 * time.Millisecond
)

// TestFaults checks gets, puts, atomics and locks for linearizability, and collectives for
// their results, while PEs die, pause and lose their network.
func TestFaults(t *testing.T) {
	path := networkPath()
	h := &harness{t: t, timeout: faultsTimeout * time.Duration(slowdown(path)), history: history{start: time.Now()}}
	h.job = startJob(t, path, faultPEs, fmt.Sprint("timeout=", h.timeout))
	var clients sync.WaitGroup
	for id := range faultPEs * clientsPerPE {
		c := &client{harness: h, id: id, pe: id % faultPEs, random: rand.New(rand.NewPCG(*seed, uint64(id))), files: map[string]int{}}
		clients.Go(c.run)
	}
	team := startTeam(h, &clients)
	stop := sync.OnceFunc(func() {
		h.stopped.Store(true)
		clients.Wait()
	})
	defer stop()

	random, kinds, injected := rand.New(rand.NewPCG(*seed, 99)), h.faults(), 0
	for ; injected < *faultCount || h.succeeded.Load() < *leastOps; injected++ {
		time.Sleep(h.timeout / 4)
		// Half of the faults outlast the timeout.
		kinds[injected%len(kinds)](h.job.PEs[random.IntN(faultPEs)], time.Duration(random.Int64N(int64(2*h.timeout))))
		must(t, h.job.AwaitAll())
		team.awaitSteps(8)
	}
	stop()
	h.readEveryWord()

	t.Logf("seed %d: %d faults; %d operations succeeded and %d writes failed; the slowest took %v", *seed, injected, h.succeeded.Load(), h.unknown.Load(), h.history.slowest)
	if h.history.slowest > 8*h.timeout {
		t.Errorf("an operation took %v", h.history.slowest)
	}
	if h.unknown.Load() == 0 || h.succeeded.Load() < 100 || len(h.history.holds) == 0 {
		t.Error("the faults and the operations never met")
	}
	team.report()
	must(t, h.history.check())
}

type harness struct {
	t       *testing.T
	job     *cluster.Job
	timeout time.Duration
	history history
	stopped atomic.Bool

	issued, succeeded, unknown atomic.Int64
}

func (h *harness) faults() []func(*cluster.PE, time.Duration) {
	during := func(begin, end string) func(*cluster.PE, time.Duration) {
		return func(pe *cluster.PE, d time.Duration) {
			sh(h.t, h.job, "host=%s other=%s; %s; sleep %.3f; %s",
				cluster.HostName(pe.Number), cluster.HostAddress((pe.Number+1)%faultPEs), begin, d.Seconds(), end)
		}
	}
	filter := func(rule string) func(*cluster.PE, time.Duration) {
		return during(`ip netns exec $host nft -f - <<< "table inet fault { chain in { type filter hook input priority 0; iif eth0 `+rule+`; }; }"`,
			`ip netns exec $host nft delete table inet fault`)
	}
	restart := func(pe *cluster.PE, d time.Duration) {
		call := h.history.now()
		pe.Kill()
		time.Sleep(d / 4)
		must(h.t, pe.Start())
		must(h.t, h.job.AwaitAll())
		h.history.restarted(pe.Number, call)
	}
	pause := func(pe *cluster.PE, d time.Duration) {
		pe.Signal(syscall.SIGSTOP)
		time.Sleep(d)
		pe.Signal(syscall.SIGCONT)
	}
	if *inVM != "" {
		return []func(*cluster.PE, time.Duration){restart, pause, during("ip link set rdma1 down", "ip link set rdma1 up")}
	}
	return []func(*cluster.PE, time.Duration){
		restart, pause,
		during("ip link set $host nomaster", "ip link set $host master bridge0"), // cut off from all
		filter("ip saddr $other drop"),                                           // from one
		filter("numgen random mod 100 < 15 drop"),
		filter("meta l4proto tcp numgen random mod 1000 < 2 reject with tcp reset"),
	}
}

func (h *harness) readEveryWord() {
	c := &client{harness: h, files: map[string]int{}}
	defer c.closeAll()
	for word := range h.issued.Load()/opsPerWord + 1 {
		for c.pe = range faultPEs {
			if !c.access(request{verb: "fetch", pe: c.pe, word: word}) {
				h.t.Fatalf("PE %d cannot read its own memory", c.pe)
			}
		}
	}
}

// client is one process's worth of operations through one mount.
type client struct {
	*harness
	id, pe int
	random *rand.Rand
	files  map[string]int
	wary   [faultPEs]bool // after a failure it only reads, so that few operations have an unknown fate
}

func (c *client) run() {
	defer c.closeAll()
	for !c.stopped.Load() {
		n := c.issued.Add(1)
		r := request{pe: c.random.IntN(faultPEs), word: n / opsPerWord, value: n << 20, expected: int64(c.random.IntN(2))}
		verbs := []string{"fetch", "swap", "fetch_add", "compare_swap", "get", "put", "lock"}
		crowded := r.word%3 == 0 // so that gets and puts share round trips
		if crowded {
			r.pe = int(r.word % faultPEs)
		}
		switch {
		case c.wary[r.pe]:
			verbs = verbs[:1]
		case r.pe == c.pe: // a passthrough descriptor would keep a dead PE's memory, as documented
			verbs = verbs[:4]
		case crowded:
			verbs = verbs[4:6]
		}
		r.verb = verbs[c.random.IntN(len(verbs))]
		if r.verb == "fetch_add" {
			r.value = 1
		}
		do := c.access
		if r.verb == "lock" {
			do = c.lock
		}
		c.wary[r.pe] = !do(r)
		if c.wary[r.pe] {
			c.closeAll()
			time.Sleep(c.timeout / 200)
		} else {
			c.succeeded.Add(1)
		}
	}
}

func (c *client) open(name string) (int, error) {
	path := c.job.PEs[c.pe].Dir + "/" + name
	if fd, ok := c.files[path]; ok {
		return fd, nil
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		c.files[path] = fd
	}
	if err != unix.ENOENT { // for a moment, a PE that restarts has no mount
		c.expected(err)
	}
	return fd, err
}

func (c *client) closeAll() {
	for _, fd := range c.files {
		_ = unix.Close(fd)
	}
	clear(c.files)
}

func (c *client) access(r request) bool {
	name, line := "ctl", fmt.Sprintf("%s pe/%d/heap %d", r.verb, r.pe, 8*r.word)
	switch r.verb {
	case "get", "put":
		name = fmt.Sprintf("pe/%d/heap", r.pe)
	case "compare_swap":
		line += fmt.Sprint(" ", r.expected, " ", r.value)
	case "swap", "fetch_add":
		line += fmt.Sprint(" ", r.value)
	}
	fd, err := c.open(name)
	if err != nil {
		return false
	}
	buffer := binary.LittleEndian.AppendUint64(make([]byte, 0, 64), uint64(r.value))
	call, old := c.history.now(), int64(0)
	switch r.verb {
	case "get":
		_, err = unix.Pread(fd, buffer, 8*r.word)
		old = int64(binary.LittleEndian.Uint64(buffer))
	case "put":
		_, err = unix.Pwrite(fd, buffer, 8*r.word)
	default:
		var n int
		if _, err = unix.Write(fd, []byte(line+"\n")); err == nil {
			n, err = unix.Read(fd, buffer[:64])
		}
		if err == nil {
			old, err = strconv.ParseInt(strings.TrimSpace(string(buffer[:n])), 10, 64)
		}
	}
	c.expected(err)
	if err != nil && r.verb != "get" && r.verb != "fetch" {
		c.unknown.Add(1)
	}
	c.history.add(c.pe, r, call, outcome{old, err != nil})
	return err == nil
}

// expected fails the test on any error that is not documented for a PE, or a mount, that has gone.
func (c *client) expected(err error) {
	switch err {
	case nil, unix.EHOSTDOWN, unix.ESTALE, unix.ENOTCONN, unix.ECONNABORTED:
	default:
		c.t.Errorf("client %d: %v", c.id, err)
	}
}

// lock records a hold only if an access through the descriptor shows that it lasted.
func (c *client) lock(r request) bool {
	fd, err := c.open(fmt.Sprintf("pe/%d/heap", r.pe))
	if err != nil {
		return false
	}
	asked := c.history.now()
	switch err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err {
	case nil:
	case unix.EAGAIN:
		return true
	default:
		c.expected(err)
		return false
	}
	granted := c.history.now()
	if c.random.IntN(500) == 0 {
		time.Sleep(c.timeout / 4)
	}
	confirming := c.history.now()
	if _, err = unix.Pread(fd, make([]byte, 1), 0); err != nil {
		c.expected(err)
		return false
	}
	c.history.held(r.pe, asked, granted, confirming)
	err = unix.Flock(fd, unix.LOCK_UN)
	c.expected(err)
	return err == nil
}
