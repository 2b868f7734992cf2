// Package job is one PE's view of a running job: the catalogue of segments, a
// path to each peer, and everything that takes more than one get or put.
//
// A context ends a wait for another PE or script. It never cuts a transfer short:
// those are bounded by the job's timeout.
package job

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
	"shmemfs/transport"
)

// Config describes one PE.
type Config struct {
	keyxchg.Terms
	PE         int
	Key        keyxchg.Key
	Rendezvous keyxchg.Rendezvous
	Listen     string
	Timeout    time.Duration
	Spin       time.Duration
	Log        *slog.Logger

	// Memory is this PE's inbox and heap, and Transports are the ways to reach
	// peers, best first. The job takes them over.
	Memory     Memory
	Transports []transport.Transport
	// Unavailable says why each transport that was wanted cannot be used here.
	Unavailable map[string]string
}

// Memory is what a PE starts with.
type Memory struct {
	Inbox *heap.Inbox
	Heap  *heap.Segment
	Limit heap.Limit
	// Place is given each new segment, before its pages exist.
	Place func(*heap.Segment)
}

// Job is safe for concurrent use.
type Job struct {
	config  Config
	node    *keyxchg.Node
	life    context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup

	catalogue catalogue
	changes   changes
	peers     []peer
	sessions  sessions
	own       rpc.Handlers // for calls to this PE from itself
	watcher   watcher
	teams     teams
	pipelines pipelines
	aborts    chan int
	slots     chan int64 // the free parts of the stage
}

var errLeft = errno.New(syscall.EHOSTDOWN, "this PE is leaving the job")

// New makes a PE that can use its own memory. It reaches others after Join.
func New(config Config) (*Job, error) {
	j := &Job{config: config, peers: make([]peer, config.NPEs), aborts: make(chan int, 1)}
	j.life, j.end = context.WithCancelCause(context.Background())
	for pe := range j.peers {
		j.peers[pe].dialing = make(chan struct{}, 1)
	}
	j.changes.turn = make(chan struct{}, 1)
	j.watcher.inbox = config.Memory.Inbox
	j.own = j.handlers(config.PE)

	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, t := range config.Transports {
		names = append(names, t.Name())
	}
	node := rand.Text() // without shm, a PE is a host of its own
	if slices.Contains(names, sharedMemory) {
		if node, err = keyxchg.NodeIdentity(); err != nil {
			return nil, err
		}
	}
	j.node, err = keyxchg.New(keyxchg.Config{
		Terms: config.Terms, PE: config.PE, Key: config.Key, Rendezvous: config.Rendezvous, Listen: config.Listen,
		Timeout: config.Timeout, Host: host, Node: node, Transports: names, Serve: j.serve, Log: config.Log,
	})
	if err != nil {
		return nil, err
	}
	if err := j.startCatalogue(); err != nil {
		return nil, err
	}
	j.running.Go(j.followRoster)
	return j, nil
}

const sharedMemory = "shm"

// Join enters the job, trying until ctx ends or PE 0 refuses.
func (j *Job) Join(ctx context.Context) error { return j.node.Join(ctx) }

// PE is this PE's number.
func (j *Job) PE() int { return j.config.PE }

// NPEs is the number of PEs in the job.
func (j *Job) NPEs() int { return j.config.NPEs }

// Timeout is how long a silent or absent PE is waited for.
func (j *Job) Timeout() time.Duration { return j.config.Timeout }

// IsNear reports whether a PE is up and shares memory with this one.
func (j *Job) IsNear(pe int) bool {
	m := j.node.Member(pe)
	return pe == j.PE() || m.State == keyxchg.Up && m.Node == j.node.Self().Node
}

// Near lists the PEs that share memory with this one, itself included, in order.
func (j *Job) Near() []int {
	return slices.DeleteFunc(j.Everyone(), func(pe int) bool { return !j.IsNear(pe) })
}

// Everyone lists all PEs.
func (j *Job) Everyone() []int {
	pes := make([]int, j.NPEs())
	for pe := range pes {
		pes[pe] = pe
	}
	return pes
}

// Leaders lists the lowest PE of each host, once every PE is up.
func (j *Job) Leaders(ctx context.Context) ([]int, error) {
	hosts, err := j.byHost(ctx, j.Everyone())
	leaders := make([]int, len(hosts))
	for i, host := range hosts {
		leaders[i] = host[0]
	}
	return leaders, err
}

// byHost groups PEs, keeping their order.
func (j *Job) byHost(ctx context.Context, pes []int) (hosts [][]int, err error) {
	members, err := j.node.Await(ctx, pes...)
	places := map[string]int{}
	for _, m := range members {
		if _, seen := places[m.Node]; !seen {
			places[m.Node] = len(hosts)
			hosts = append(hosts, nil)
		}
		hosts[places[m.Node]] = append(hosts[places[m.Node]], m.PE)
	}
	return hosts, err
}

// followRoster drops whatever depends on a PE that has gone.
func (j *Job) followRoster() {
	for {
		changed := j.node.Changed()
		for pe := range j.peers {
			if l := j.peers[pe].link.Load(); l != nil {
				l.review(j.node.Member(pe))
			}
		}
		j.reviewTeams()
		var again <-chan time.Time
		if j.node.Member(0).State == keyxchg.Down {
			j.probeTeams()
			again = time.After(time.Second)
		}
		select {
		case <-changed:
		case <-again:
		case <-j.life.Done():
			return
		}
	}
}

// Leave fails every operation in progress, and tells the other PEs.
func (j *Job) Leave() {
	j.end(errLeft)
	j.node.Close()
}

// Close leaves the job and frees everything. No other call may be in progress.
func (j *Job) Close() {
	j.Leave()
	j.running.Wait()
	j.watcher.running.Wait()
	j.closeCatalogue()
	for _, t := range j.config.Transports {
		t.Close()
	}
}

// acquire takes a channel of one slot as a lock that ctx can give up on.
func acquire(ctx context.Context, lock chan<- struct{}) error {
	select {
	case lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// await blocks until done is closed or ctx ends.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// sleep blocks for d, or until ctx ends.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// mostAtOnce bounds the PEs that one operation talks to at the same time.
const mostAtOnce = 16

// atOnce runs do for 0 to n-1, several at a time, and returns an error of theirs. The
// last runs in the caller's goroutine, so one alone wakes no thread.
func atOnce(n int, do func(i int) error) error {
	if n <= 0 {
		return nil
	}
	var group errgroup.Group
	group.SetLimit(mostAtOnce)
	for i := range n - 1 {
		group.Go(func() error { return do(i) })
	}
	return cmp.Or(do(n-1), group.Wait())
}

// inTurn is atOnce for work that is too small to be worth a goroutine.
func inTurn(n int, do func(i int) error) error {
	for i := range n {
		if err := do(i); err != nil {
			return err
		}
	}
	return nil
}

// schedule picks how to move that many bytes to each of the PEs.
func (j *Job) schedule(pes []int, bytes int64) func(int, func(int) error) error {
	const worthAGoroutine = 64 << 10
	far := 0
	for i := 0; i < len(pes) && far < 2; i++ {
		if !j.IsNear(pes[i]) {
			far++
		}
	}
	if bytes < worthAGoroutine && far < 2 {
		return inTurn
	}
	return atOnce
}
