package replica

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"shmemfs/job/state/machine"
	"shmemfs/keyxchg"
)

// world is a job whose daemons, network and clocks are all simulated. A seed decides everything in it.
type world struct {
	seed    uint64
	random  *rand.Rand
	now     time.Duration
	events  events
	count   int
	hosts   int
	timeout time.Duration
	kept    uint64

	daemons []*daemon // the latest of each PE, or nil
	byID    map[int64]*daemon
	side    []int // hosts on different sides cannot talk
	loss    float64
	delay   time.Duration // of the slowest messages; 0 keeps all in order, as a healthy connection does

	// observe sees every Ready.
	observe func(*daemon, Ready)
}

// daemon is one life of one PE.
type daemon struct {
	*Node
	pe          int
	exited      bool // its address refuses connections
	vanished    bool // with its host, so that its address is silent
	pausedUntil time.Duration
	offset      time.Duration // of its clock
	rate        float64
	wakeAt      time.Duration
	leaseUntil  time.Duration
	waiting     map[Ticket]func(Outcome)
}

func (d *daemon) alive() bool { return d != nil && !d.exited && !d.vanished }

type event struct {
	at    time.Duration
	order int
	do    func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].order < e[j].order
}
func (e *events) Push(x any) { *e = append(*e, x.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func newWorld(seed uint64, hosts, npes int) *world {
	return &world{
		seed: seed, random: rand.New(rand.NewPCG(seed, uint64(hosts))), now: time.Second, hosts: hosts, timeout: 30 * time.Second, kept: 256,
		daemons: make([]*daemon, npes), byID: map[int64]*daemon{}, side: make([]int, hosts),
		observe: func(*daemon, Ready) {},
	}
}

func (w *world) after(d time.Duration, do func()) {
	w.count++
	heap.Push(&w.events, event{w.now + d, w.count, do})
}

// runUntil reports whether done came true within a time.
func (w *world) runUntil(limit time.Duration, done func() bool) bool {
	end := w.now + limit
	for !done() {
		if len(w.events) == 0 || w.events[0].at > end {
			w.now = end
			return false
		}
		if len(w.events) > 2000*len(w.daemons) {
			panic(fmt.Sprint("seed ", w.seed, ": the messages multiply without end"))
		}
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.do()
	}
	return true
}

func (w *world) run(d time.Duration) { w.runUntil(d, func() bool { return false }) }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }
func (w *world) clock(d *daemon) time.Duration {
	return d.offset + time.Duration(d.rate*float64(w.now))
}
func (w *world) connected(a, b int) bool { return w.side[a%w.hosts] == w.side[b%w.hosts] }

func (w *world) newMember(pe int) machine.Member {
	host := fmt.Sprint("host", pe%w.hosts)
	return machine.Member{Member: keyxchg.Member{PE: pe, Node: host, Token: w.random.Uint64()}, Place: host, Budget: 1 << 40}
}

func (w *world) found() { w.begin(0, machine.New(1, len(w.daemons), w.newMember(0))) }

func (w *world) begin(pe int, state *machine.State) {
	d := &daemon{pe: pe, offset: w.upTo(time.Hour), rate: 0.98 + 0.04*w.random.Float64(), waiting: map[Ticket]func(Outcome){}}
	config := Config{PE: pe, Timeout: w.timeout, KeptEntries: w.kept, Random: rand.New(rand.NewPCG(w.random.Uint64(), 0))}
	d.Node = New(config, state, w.clock(d))
	w.daemons[pe], w.byID[d.id] = d, d
	w.input(d, func() {})
}

// input gives a daemon something to do, as soon as it runs.
func (w *world) input(d *daemon, do func()) {
	if !d.alive() {
		return
	}
	if w.now < d.pausedUntil {
		w.after(d.pausedUntil-w.now, func() { w.input(d, do) })
		return
	}
	d.Tick(w.clock(d))
	do()
	ready := d.Ready()
	d.leaseUntil = ready.LeaseUntil
	for _, e := range ready.Messages {
		w.transmit(d, e)
	}
	w.observe(d, ready)
	for _, o := range ready.Outcomes {
		if then := d.waiting[o.Ticket]; then != nil {
			delete(d.waiting, o.Ticket)
			then(o)
		}
	}
	wait := time.Duration(float64(ready.Due-w.clock(d))/d.rate) + time.Microsecond
	if at := w.now + wait; d.wakeAt <= w.now || at < d.wakeAt {
		d.wakeAt = at
		w.after(wait, func() {
			if d.wakeAt == at {
				w.input(d, func() {})
			}
		})
	}
}

func (w *world) latency() time.Duration {
	if w.delay == 0 {
		return 100 * time.Microsecond
	}
	if w.random.IntN(10) == 0 {
		return w.upTo(w.delay)
	}
	return w.upTo(time.Millisecond)
}

func (w *world) transmit(from *daemon, e Envelope) {
	if w.random.Float64() < w.loss {
		return
	}
	deliver := func() {
		switch to := w.byID[e.To]; {
		case to == nil: // It was admitted, but gave up before it heard so.
			w.input(from, func() { from.Exited(e.To) })
		case !w.connected(from.pe, to.pe):
		case to.exited:
			w.input(from, func() { from.Exited(e.To) })
		default:
			w.input(to, func() { to.Step(e.Message) })
		}
	}
	if w.byID[e.To] == nil { // A new daemon takes messages only once it has been admitted.
		w.after(2*time.Millisecond, func() { w.after(w.admissionTime(e.To), deliver) })
		return
	}
	w.after(w.latency(), deliver)
	if w.random.Float64() < w.loss/4 {
		w.after(w.latency(), deliver)
	}
}

// admissionTime is how long a message waits for a daemon that is still joining.
func (w *world) admissionTime(id int64) time.Duration {
	if w.byID[id] != nil {
		return 0
	}
	return 2 * claimTime
}

// kill ends a daemon. Its connections break at once.
func (w *world) kill(d *daemon) {
	d.exited = true
	for _, other := range w.daemons {
		if other.alive() && w.connected(d.pe, other.pe) {
			w.after(w.latency(), func() { w.input(other, func() { other.Disconnected(d.id) }) })
		}
	}
}

const claimTime = 8 * time.Second

// claim starts a daemon for a PE, which asks the member via to admit it. It calls done with the outcome.
func (w *world) claim(pe int, via *daemon, replace bool, done func(error)) {
	member, ended := w.newMember(pe), false
	var ticket Ticket
	w.input(via, func() {
		ticket = via.Admit(machine.Join{Member: member, Replaces: via.state.Members[pe].Incarnation}, replace)
		via.waiting[ticket] = func(o Outcome) {
			if ended {
				return
			}
			if o.Err == nil {
				state, err := machine.Restore(via.state.Snapshot(), len(w.daemons))
				if err != nil {
					panic(err)
				}
				w.begin(pe, state)
			}
			ended = true
			done(o.Err)
		}
	})
	w.after(claimTime, func() {
		if !ended {
			ended = true
			w.input(via, func() { via.Abandon(ticket) })
			done(ErrNoMajority)
		}
	})
}

// living lists the daemons that are members, as far as they know.
func (w *world) living() (daemons []*daemon) {
	for _, d := range w.daemons {
		if d.alive() && !d.Replaced() {
			daemons = append(daemons, d)
		}
	}
	return daemons
}

func (w *world) anyLiving() *daemon {
	living := w.living()
	return living[w.random.IntN(len(living))]
}

// healthy reports whether every PE is up, all agree, and the job has the voters that it should.
func (w *world) healthy() bool {
	first := w.daemons[0]
	for _, d := range w.daemons {
		if !d.alive() || d.state.Index != first.state.Index || !first.isUp(d.id) || d.Stalled() {
			return false
		}
	}
	leader := w.leader()
	return leader != nil && first.state.Started && slices.Equal(slices.Sorted(slices.Values(leader.leader.wanted)), first.state.Voters)
}

func (w *world) leader() *daemon {
	for _, d := range w.daemons {
		if d.alive() && d.leader != nil && d.leader.working {
			return d
		}
	}
	return nil
}

// startAll founds the job, has every other PE join at once, and reports whether that took less than limit.
func (w *world) startAll(limit time.Duration) bool {
	w.found()
	for pe := 1; pe < len(w.daemons); pe++ {
		w.claim(pe, w.daemons[0], false, func(error) {})
	}
	return w.runUntil(limit, w.healthy)
}
