package locks

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
)

const modelBytes, modelOwners = 8, 8

// model is the package's rules, followed in the slowest and plainest way.
// An owner is known by its ID, and the odd ones use flock.
type model struct {
	held  [modelOwners][modelBytes]Mode
	queue []*entry
}

func modelOwner(id int) Owner { return Owner{PE: id % 3, ID: uint64(id), Flock: id%2 == 1} }

func conflict(a, b Lock) bool {
	return a.Owner != b.Owner && a.Flock == b.Flock && a.overlaps(b) && (a.Mode == Exclusive || b.Mode == Exclusive)
}

func (m *model) blockers(l Lock) (pes []int) {
	for id, modes := range m.held {
		for at, mode := range modes {
			if mode != Unlocked && conflict(l, Lock{Owner: modelOwner(id), Mode: mode, Start: uint64(at), End: uint64(at)}) {
				pes = append(pes, modelOwner(id).PE)
			}
		}
	}
	slices.Sort(pes)
	return slices.Compact(pes)
}

func (m *model) grantable(l Lock, ahead []*entry) bool {
	holdsAny := m.held[l.ID] != [modelBytes]Mode{}
	return m.blockers(l) == nil && (holdsAny || !slices.ContainsFunc(ahead, func(w *entry) bool { return conflict(l, w.Lock) }))
}

func (m *model) set(l Lock, mode Mode) {
	for at := l.Start; at <= l.End; at++ {
		m.held[l.ID][at] = mode
	}
}

func (m *model) promote() (granted []*entry) {
	for i := 0; i < len(m.queue); i++ {
		if w := m.queue[i]; m.grantable(w.Lock, m.queue[:i]) {
			m.set(w.Lock, w.Mode)
			m.queue, granted = slices.Delete(m.queue, i, i+1), append(granted, w)
			i = -1
		}
	}
	return granted
}

func TestQueuesAgreeWithAModel(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	var table Table
	var m model
	cancels := map[*entry]context.CancelFunc{}
	promoted := 0
	for step := range 50_000 {
		start := random.Uint64N(modelBytes)
		l := Lock{Owner: modelOwner(random.IntN(modelOwners)), Mode: []Mode{Unlocked, Shared, Exclusive}[random.IntN(3)], Start: start, End: start + random.Uint64N(modelBytes-start)}
		if l.Flock || l.Mode == Unlocked && random.IntN(2) == 0 {
			l.Start, l.End = 0, modelBytes-1
		}
		if got, want := table.Blockers(l), m.blockers(l); !slices.Equal(got, want) || (table.Test(l).Mode == Unlocked) != (want == nil) {
			t.Fatalf("step %d: %+v is blocked by PEs %v and by %+v, want PEs %v", step, l, got, table.Test(l), want)
		}
		switch action := random.IntN(40); {
		case action == 0:
			table.Forget(l.PE)
			for id := l.PE; id < modelOwners; id += 3 {
				m.held[id] = [modelBytes]Mode{}
			}
		case action < 5 && len(m.queue) > 0:
			i := random.IntN(len(m.queue))
			w := m.queue[i]
			cancels[w]()
			table.withdraw(w)
			if len(w.outcome) == 0 || !errors.Is(<-w.outcome, context.Canceled) {
				t.Fatalf("step %d: %+v was not withdrawn", step, w.Lock)
			}
			m.queue = slices.Delete(m.queue, i, i+1)
		default:
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			wait, free := action%4 != 0, l.Mode == Unlocked || m.grantable(l, m.queue)
			w, err := table.request(ctx, l, wait)
			if (w != nil) != (!free && wait) || errors.Is(err, syscall.EAGAIN) != (!free && !wait) {
				t.Fatalf("step %d: %+v gave %v and %v; free is %v", step, l, w, err, free)
			}
			if free {
				m.set(l, l.Mode)
			} else if wait {
				m.queue, cancels[w] = append(m.queue, w), cancel
				if l.Flock {
					m.set(l, Unlocked)
				}
			}
		}
		for _, w := range m.promote() {
			promoted++
			if len(w.outcome) == 0 || <-w.outcome != nil {
				t.Fatalf("step %d: %+v was not granted", step, w.Lock)
			}
		}
		var held [modelOwners][modelBytes]Mode
		for _, h := range table.Held() {
			for at := h.Start; at <= h.End; at++ {
				held[h.ID][at] += h.Mode
			}
		}
		if held != m.held || !slices.EqualFunc(table.Waiting(), m.queue, func(l Lock, w *entry) bool { return l == w.Lock }) {
			t.Fatalf("step %d: holds %v with %d waiting, want %v with %d", step, held, table.waiting.size, m.held, len(m.queue))
		}
	}
	if promoted < 1000 {
		t.Errorf("only %d waiters were ever granted, which tests too little", promoted)
	}
}

func (t *Table) steps() (n int) {
	for _, x := range append(t.held.indexes(), t.waiting.indexes()...) {
		n += x.steps
	}
	return n
}

func TestAFullQueueDrainsInLinearTime(t *testing.T) {
	const n = MostPerFile
	whole := func(exclusive bool) Lock {
		if exclusive {
			return Lock{Owner: Owner{Flock: true}, Mode: Exclusive, End: math.MaxInt64}
		}
		return Lock{Owner: Owner{Flock: true}, Mode: Shared, End: math.MaxInt64}
	}
	for name, request := range map[string]func(i uint64) Lock{
		"readers behind a writer":      func(i uint64) Lock { return whole(i == n/2) },
		"writers":                      func(uint64) Lock { return whole(true) },
		"writers behind readers":       func(i uint64) Lock { return whole(i >= n/2) },
		"alternating":                  func(i uint64) Lock { return whole(i%2 == 0) },
		"alternating groups":           func(i uint64) Lock { return whole(i/128%2 == 0) },
		"a waiter for each byte":       func(i uint64) Lock { return Lock{Mode: Exclusive, Start: i * 7919 % (n / 2), End: i * 7919 % (n / 2)} },
		"writers of scattered lengths": func(i uint64) Lock { return Lock{Mode: Exclusive, Start: i * 7919 % n, End: n} },
	} {
		t.Run(name, func(t *testing.T) {
			var table Table
			var waiters [n]*entry
			lock := func(i uint64) Lock {
				l := request(i)
				l.ID = i
				return l
			}
			for i := range uint64(n) {
				var err error
				waiters[i], err = table.request(t.Context(), lock(i), true)
				if err != nil {
					t.Fatal(err)
				}
			}
			if err := table.Set(t.Context(), lock(n), true); !errors.Is(err, syscall.ENOLCK) {
				t.Errorf("a lock beyond the limit gave %v", err)
			}
			for i, w := range waiters {
				if w != nil && (len(w.outcome) == 0 || <-w.outcome != nil) {
					t.Fatalf("request %d was not granted when all before it had let go", i)
				}
				l := lock(uint64(i))
				l.Mode = Unlocked
				if err := table.Set(t.Context(), l, false); err != nil {
					t.Fatal(err)
				}
			}
			// Each lock is added, found and removed a few times in trees about 20 deep. One scan of the queue for each would take 8,192.
			if each := table.steps() / n; each > 300 || len(table.owners) > 0 {
				t.Errorf("each lock took %d steps, and %d owners are left", each, len(table.owners))
			}
			t.Logf("%d steps for each lock", table.steps()/n)
		})
	}
}

func TestAnEndedContextIsGrantedNothingButCanUnlock(t *testing.T) {
	var table Table
	ctx, cancel := context.WithCancel(t.Context())
	first, second := Lock{Owner: Owner{ID: 1}, Mode: Exclusive}, Lock{Owner: Owner{ID: 2}, Mode: Exclusive}
	if err := table.Set(ctx, first, false); err != nil {
		t.Fatal(err)
	}
	w, _ := table.request(ctx, second, true)
	cancel()
	first.Mode = Unlocked
	if err := table.Set(ctx, first, false); err != nil {
		t.Errorf("unlocking gave %v", err)
	}
	for _, err := range []error{<-w.outcome, table.Set(ctx, second, true)} {
		if !errors.Is(err, context.Canceled) {
			t.Errorf("locking gave %v", err)
		}
	}
	if held := table.Held(); len(held) > 0 {
		t.Errorf("%v is held", held)
	}
}
