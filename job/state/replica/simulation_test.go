package replica

import (
	"bytes"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"shmemfs/job/state/machine"
)

var (
	schedules = flag.Int("schedules", 100, "how many schedules of faults to simulate")
	firstSeed = flag.Uint64("seed", 1, "of the first schedule")
)

// TestSimulation runs jobs through random schedules of faults, while their PEs change and look up names.
func TestSimulation(t *testing.T) {
	var total tally
	for seed := *firstSeed; seed < *firstSeed+uint64(*schedules); seed++ {
		s := newSchedule(seed)
		s.play()
		if s.failure != nil {
			t.Fatalf("-seed %d -schedules 1, with %d PEs on %d hosts: %v", seed, len(s.daemons), s.hosts, s.failure)
		}
		if s.beyondPromise {
			total.unchecked++
		}
		total.changes += s.changes
		total.lookups += s.lookups
		total.leased += s.leased
		total.restarts += s.restarts
		total.reformed += len(s.groups) - 1
	}
	t.Logf("%d schedules: %+v", *schedules, total)
	if total.unchecked > 1+*schedules/500 {
		t.Error("too many schedules went beyond what can be promised")
	}
	if *schedules >= 100 && min(total.changes, total.lookups, total.leased, total.restarts, total.reformed) == 0 {
		t.Error("the schedules left something untried")
	}
}

func TestASeedDecidesTheWholeSchedule(t *testing.T) {
	for seed := range uint64(4) {
		a, b := newSchedule(seed), newSchedule(seed)
		a.play()
		b.play()
		if a.count != b.count || !bytes.Equal(a.daemons[0].state.Snapshot(), b.daemons[0].state.Snapshot()) {
			t.Errorf("seed %d gave two different runs", seed)
		}
	}
}

type tally struct{ changes, lookups, leased, restarts, reformed, unchecked int }

// schedule is one run. A mild one keeps to the faults that a job is promised to survive
// with every change, and lets it heal after each. The others pile faults up.
type schedule struct {
	*world
	tally
	mild    bool
	working bool
	failure error
	// beyondPromise says that a PE re-formed the job after everyone it knew had been replaced by
	// PEs that it has never heard of. Only the rendezvous, which is not simulated, can prevent that.
	beyondPromise bool
	claiming      map[int]bool

	entries map[uint64]*raftpb.Entry // by index, as first applied by anyone
	states  map[uint64]uint64        // a digest of the state at each index
	checked map[*daemon]uint64
	groups  map[uint64]bool // true for one that was re-formed with a warning of lost changes
	order   []uint64        // of the groups, as they were formed

	names int
	// facts are what some user has been told: that a name exists, or that it has been removed.
	facts    []fact
	removing map[machine.Name]bool
}

type fact struct {
	name   machine.Name
	exists bool
	group  uint64
}

func newSchedule(seed uint64) *schedule {
	hosts := []int{1, 2, 3, 5}[seed%4]
	npes := hosts + int(seed/4%3)*max(hosts/2, 1) + 1/hosts
	if seed%25 == 24 {
		hosts, npes = 50, 50
	}
	s := &schedule{
		world: newWorld(seed, hosts, npes), claiming: map[int]bool{}, removing: map[machine.Name]bool{},
		entries: map[uint64]*raftpb.Entry{}, states: map[uint64]uint64{}, checked: map[*daemon]uint64{}, groups: map[uint64]bool{},
	}
	s.mild, s.observe = s.random.IntN(2) == 0, s.checkAgreement
	s.timeout = []time.Duration{time.Second, 2 * time.Second, 5 * time.Second}[s.random.IntN(3)]
	s.kept = []uint64{1, 4, 64}[s.random.IntN(3)]
	return s
}

func (s *schedule) fail(format string, args ...any) {
	if s.failure == nil && !s.beyondPromise {
		s.failure = fmt.Errorf("at %v: %s\n%s", s.now, fmt.Sprintf(format, args...), s.describe())
	}
}

func (s *schedule) describe() (text string) {
	for _, d := range s.daemons[:min(len(s.daemons), 12)] {
		if d != nil {
			text += fmt.Sprintf("PE %d: id %d, alive %v, up %v, replaced %v, group %d, applied %d, log %v, voters %v, lead %d, contact %d, doubt %v, stalled %v\n",
				d.pe, d.id, d.alive(), d.isUp(d.id), d.Replaced(), d.state.Group, d.state.Index, d.log.last(), d.state.Voters, d.lead, d.contact, d.Doubt(), d.Stalled())
		}
	}
	return text
}

func (s *schedule) play() {
	// Nothing at the start may wait for a timer.
	if !s.startAll(beat / 4) {
		s.fail("the job did not start at once")
		return
	}
	s.working = true
	s.work()
	for range 3 {
		s.loss = []float64{0, 0.02, 0.2}[s.random.IntN(3)]
		s.delay = []time.Duration{time.Millisecond, 50 * time.Millisecond, 1500 * time.Millisecond}[s.random.IntN(3)]
		s.run(s.upTo(time.Second))
		if s.mild {
			s.loseHosts()
			s.heal()
			continue
		}
		for range 1 + s.random.IntN(4) {
			s.anyFault()
			s.run(s.upTo(2 * s.timeout))
		}
	}
	s.heal()
	s.working = false
	for _, d := range s.living() {
		found := false
		for try := 0; try < 3 && !found; try++ { // A PE may give up on another just as the faults end.
			s.input(d, func() { s.lookUp(d, func() { found = true }) })
			s.runUntil(time.Second, func() bool { return found })
		}
		if !found {
			s.fail("PE %d cannot look names up after the job has healed", d.pe)
		}
	}
	if s.mild && slices.Contains(slices.Collect(maps.Values(s.groups)), true) {
		s.fail("changes may have been lost within the promised faults")
	}
}

// loseHosts kills, stops or cuts off as many hosts as the job can bear, and checks that the rest go on.
func (s *schedule) loseHosts() {
	if !s.runUntil(time.Second, s.healthy) {
		return // The bad network has already cost the job a member.
	}
	lost := map[int]bool{}
	for range 1 + min(s.hosts/5, 1) {
		d := s.anyLiving()
		if leader := s.leader(); leader != nil && s.random.IntN(2) == 0 {
			d = leader
		}
		lost[d.pe%s.hosts] = true
		how := s.random.IntN(3)
		for _, victim := range s.living() {
			if victim != d && (s.hosts == 1 || victim.pe%s.hosts != d.pe%s.hosts) {
				continue
			}
			switch {
			case how == 0:
				s.kill(victim)
			case how == 1 || s.hosts == 1:
				victim.pausedUntil = s.now + 3*ElectionTime
			default:
				s.side[d.pe%s.hosts] = 1 + d.pe
			}
		}
	}
	s.loss, s.delay = 0, time.Millisecond
	if survivor := s.anyLiving(); s.hosts >= 3 && !lost[survivor.pe%s.hosts] {
		changed := false
		var try func()
		try = func() {
			s.input(survivor, func() {
				s.change(survivor, func(err error) {
					changed = err == nil
					if !changed {
						s.after(beat, try)
					}
				})
			})
		}
		try()
		if !s.runUntil(2*ElectionTime, func() bool { return changed }) {
			s.fail("PE %d cannot change names while hosts %v are lost", survivor.pe, lost)
		}
	}
	s.run(s.upTo(2 * s.timeout))
}

func (s *schedule) anyFault() {
	d := s.anyLiving()
	if leader := s.leader(); leader != nil && s.random.IntN(2) == 0 {
		d = leader
	}
	spare := len(slices.DeleteFunc(s.living(), func(other *daemon) bool { return other == d })) > 0
	switch kind := s.random.IntN(9); {
	case kind <= 1 && spare:
		s.kill(d)
	case kind == 2 && spare:
		d.vanished = true
	case kind == 3:
		d.pausedUntil = s.now + s.upTo(3*s.timeout)
	case kind == 4:
		d.offset += s.upTo(3 * s.timeout)
	case kind == 5:
		s.side[d.pe%s.hosts] = 1
	case kind == 6:
		for host := range s.side {
			s.side[host] = s.random.IntN(2)
		}
	default:
		clear(s.side)
	}
	if s.random.IntN(2) == 0 {
		s.after(s.upTo(s.timeout), func() { s.restartDead(false) })
	}
}

func (s *schedule) restartDead(replace bool) {
	for pe, d := range s.daemons {
		via := s.anyLiving()
		if d.alive() || s.claiming[pe] || !s.connected(pe, via.pe) {
			continue
		}
		s.claiming[pe] = true
		s.claim(pe, via, replace, func(err error) {
			s.claiming[pe] = false
			if err == nil {
				s.restarts++
			}
		})
	}
}

// heal ends every fault and restarts the dead. It says replace only if a host has vanished, which is then true.
func (s *schedule) heal() {
	clear(s.side)
	s.loss, s.delay = 0, time.Millisecond
	replace := false
	for _, d := range s.byID {
		d.pausedUntil, replace = min(d.pausedUntil, s.now), replace || d.vanished
	}
	for range 60 {
		for _, d := range s.daemons {
			if d.alive() && d.Replaced() {
				s.kill(d)
			}
		}
		s.restartDead(replace)
		if s.runUntil(time.Second, s.healthy) {
			return
		}
	}
	s.fail("the job does not heal")
}
