package replica

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"shmemfs/job/state/machine"
)

// work has random PEs change and look up names, in bursts and lulls so that leases are both granted and taken back.
func (s *schedule) work() {
	if !s.working {
		return
	}
	d := s.anyLiving()
	s.input(d, func() {
		if s.random.IntN(4) == 0 {
			s.change(d, func(error) {})
		} else {
			s.lookUp(d, func() {})
		}
	})
	s.after(s.upTo([]time.Duration{time.Millisecond, 300 * time.Millisecond}[s.random.IntN(2)]), s.work)
}

func (s *schedule) change(d *daemon, done func(error)) {
	s.names++
	change := machine.Change{Kind: machine.Create, Name: machine.Name(fmt.Sprint("n", s.names))}
	if len(s.facts) > 0 && s.random.IntN(3) > 0 {
		if f := s.facts[s.random.IntN(len(s.facts))]; !s.removing[f.name] && s.binds(f, d) {
			change, s.removing[f.name] = machine.Change{Kind: machine.Remove, Name: f.name}, true
		}
	}
	ticket := d.Propose(change)
	d.waiting[ticket] = func(o Outcome) {
		switch {
		case o.Err == nil:
			s.changes++
			s.learn(fact{change.Name, change.Kind == machine.Create, d.state.Group})
		case errors.Is(o.Err, syscall.EEXIST), errors.Is(o.Err, syscall.ENOENT) && d.state.MayHaveLost == "":
			s.fail("%+v was applied twice, or its name was lost: %v", change, o.Err)
		}
		done(o.Err)
	}
	if s.random.IntN(20) == 0 {
		s.after(s.upTo(2*time.Millisecond), func() {
			s.input(d, func() {
				if then := d.waiting[ticket]; then != nil {
					d.Abandon(ticket)
					delete(d.waiting, ticket)
					then(Outcome{Err: syscall.EINTR})
				}
			})
		})
	}
}

func (s *schedule) hasLease(d *daemon) bool { return d.alive() && s.clock(d) < d.leaseUntil }

// learn records what a user has been told. From then on no PE with a lease may contradict it.
func (s *schedule) learn(f fact) {
	s.facts = append(s.facts, f)
	for _, d := range s.daemons {
		if s.hasLease(d) {
			s.checkFacts(d, []fact{f})
		}
	}
}

func (s *schedule) lookUp(d *daemon, done func()) {
	known := s.facts
	look := func() {
		s.lookups++
		s.checkFacts(d, known)
		// What one lookup has seen, every later one must. The exception is a change that
		// failed, which only one of two voters that are cut apart may show.
		name := machine.Name(fmt.Sprint("n", s.names))
		if _, exists := d.state.Lookup(name); exists && (len(d.state.Voters) > 2 || s.hasLease(d)) {
			s.learn(fact{name, true, d.state.Group})
		}
		done()
	}
	if s.hasLease(d) {
		s.leased++
		look()
		return
	}
	d.waiting[d.Read()] = func(o Outcome) {
		if o.Err == nil {
			look()
		}
	}
}

// binds reports whether a daemon must know a fact, which it need not if the job has warned of lost changes since.
func (s *schedule) binds(f fact, d *daemon) bool {
	from, to := slices.Index(s.order, f.group), slices.Index(s.order, d.state.Group)
	return to <= from || !slices.ContainsFunc(s.order[from+1:to+1], func(group uint64) bool { return s.groups[group] })
}

func (s *schedule) checkFacts(d *daemon, facts []fact) {
	for _, f := range facts {
		if _, exists := d.state.Lookup(f.name); exists != f.exists && (exists || !s.removing[f.name]) && s.binds(f, d) {
			s.fail("PE %d shows a stale name, or a change was lost: %+v", d.pe, f)
		}
	}
}

// checkNewGroup fails if d has re-formed the job although a PE that it knows is alive in another group that is no older.
func (s *schedule) checkNewGroup(d *daemon) {
	for _, other := range s.living() {
		_, known := d.state.Find(other.id)
		switch {
		case !known && other.id > d.id && !s.mild && d.state.Members[other.pe].Incarnation < other.id:
			s.beyondPromise = true
		case known && other.state.Group != d.state.Group && other.state.Group>>32 >= d.state.Group>>32:
			s.fail("the job was re-formed twice from one group")
		}
	}
}

// checkAgreement compares what a daemon has applied with what the others applied at the same indexes.
func (s *schedule) checkAgreement(d *daemon, ready Ready) {
	state := d.state
	if ready.Malformed > 0 {
		s.fail("Raft panicked on PE %d", d.pe)
	}
	if s.checked[d] == state.Index {
		return
	}
	if _, seen := s.groups[state.Group]; !seen {
		s.checkNewGroup(d)
		s.groups[state.Group] = state.MayHaveLost != ""
		s.order = append(s.order, state.Group)
	}
	first, _ := d.log.FirstIndex()
	for _, e := range d.log.between(max(s.checked[d], first-1), state.Index) {
		if other := s.entries[e.GetIndex()]; other == nil {
			s.entries[e.GetIndex()] = e
		} else if other.GetTerm() != e.GetTerm() || !bytes.Equal(other.GetData(), e.GetData()) {
			s.fail("PE %d applied %v where another applied %v", d.pe, e, other)
		}
	}
	s.checked[d] = state.Index
	var digest uint64
	for _, m := range state.Members {
		digest = digest*31 + m.Token + uint64(m.Epoch)*7 + uint64(len(m.State))
	}
	for _, id := range state.Voters {
		digest = digest*31 + uint64(id)
	}
	for id := range state.Segments {
		digest += id * id
	}
	if other, seen := s.states[state.Index]; seen && other != digest {
		s.fail("PE %d has another state at index %d than others had", d.pe, state.Index)
	}
	s.states[state.Index] = digest
}
