package integration

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
)

type request struct {
	verb            string
	pe              int
	word            int64
	value, expected int64
}

type outcome struct {
	old     int64
	unknown bool // it failed, and may or may not have happened
}

type event struct {
	from int
	request
	outcome
	call, done int64
}

// history is what clients saw, and when.
type history struct {
	start time.Time

	mu       sync.Mutex
	events   []event
	restarts []event
	holds    [][2]event
	slowest  time.Duration
}

func (h *history) now() int64 { return int64(time.Since(h.start)) }

func (h *history) add(from int, r request, call int64, o outcome) {
	e := event{from, r, o, call, h.now()}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.slowest = max(h.slowest, time.Duration(e.done-call))
	if !o.unknown || r.verb != "get" && r.verb != "fetch" {
		h.events = append(h.events, e)
	}
}

// restarted records that a PE's words became zero.
func (h *history) restarted(pe int, call int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.restarts = append(h.restarts, event{request: request{verb: "put", pe: pe}, call: call, done: h.now()})
}

func (h *history) held(pe int, asked, granted, confirming int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// A lock is a word that goes from 0 to 1 and back.
	h.holds = append(h.holds, [2]event{
		{request: request{verb: "swap", pe: pe, value: 1}, call: asked, done: granted},
		{request: request{verb: "swap", pe: pe}, outcome: outcome{old: 1}, call: confirming, done: h.now()},
	})
}

var register = (&porcupine.NondeterministicModel{
	Init: func() []any { return []any{int64(0)} },
	Step: func(state, input, output any) []any {
		word, r, o := state.(int64), input.(request), output.(outcome)
		next := word
		switch {
		case r.verb == "put" || r.verb == "swap" || r.verb == "compare_swap" && word == r.expected:
			next = r.value
		case r.verb == "fetch_add":
			next += r.value
		}
		switch {
		case o.unknown:
			return []any{word, next}
		case r.verb == "put" || o.old == word:
			return []any{next}
		}
		return nil
	},
}).ToModel()

// fence gives each failed write until the next operation between the same two PEs
// has succeeded. The docs promise that it does not happen after that.
func (h *history) fence() {
	slices.SortFunc(h.events, func(a, b event) int { return cmp.Compare(a.call, b.call) })
	for i := range h.events {
		failed := &h.events[i]
		if !failed.unknown {
			continue
		}
		next := slices.IndexFunc(h.events[i:], func(e event) bool {
			return !e.unknown && e.call > failed.done && e.from == failed.from && e.pe == failed.pe
		})
		failed.done = math.MaxInt64
		if next >= 0 {
			failed.done = h.events[i+next].done
		}
	}
}

func (h *history) check() error {
	h.fence()
	words := map[string][]event{}
	for _, e := range h.events {
		name := fmt.Sprintf("word %d of PE %d", e.word, e.pe)
		if words[name] == nil {
			words[name] = slices.DeleteFunc(slices.Clone(h.restarts), func(r event) bool { return r.pe != e.pe })
		}
		words[name] = append(words[name], e)
	}
	// The checker's memory grows with the square of a history, so a lock's goes in overlapping windows.
	const window = 500
	slices.SortFunc(h.holds, func(a, b [2]event) int { return cmp.Compare(a[0].done, b[0].done) })
	for i, hold := range h.holds {
		for _, part := range []int{i / window, i/window + 1} {
			name := fmt.Sprintf("part %d of the lock on PE %d", part, hold[0].pe)
			words[name] = append(words[name], hold[:]...)
		}
	}
	for name, events := range words {
		operations := make([]porcupine.Operation, len(events))
		for i, e := range events {
			operations[i] = porcupine.Operation{Input: e.request, Output: e.outcome, Call: e.call, Return: e.done}
		}
		if result := porcupine.CheckOperationsTimeout(register, operations, time.Minute); result != porcupine.Ok {
			return fmt.Errorf("the history of %s is %s: %+v", name, result, events)
		}
	}
	return nil
}

func TestTheCheckerFindsPlantedFaults(t *testing.T) {
	type step struct {
		verb  string
		value int64
		outcome
	}
	for name, c := range map[string]struct {
		steps []step
		legal bool
	}{
		"a fresh read":       {[]step{{"put", 5, outcome{}}, {"put", 6, outcome{}}, {"get", 0, outcome{old: 6}}}, true},
		"a stale read":       {[]step{{"put", 5, outcome{}}, {"put", 6, outcome{}}, {"get", 0, outcome{old: 5}}}, false},
		"a failed add":       {[]step{{"fetch_add", 1, outcome{unknown: true}}, {"fetch", 0, outcome{old: 1}}}, true},
		"a doubled add":      {[]step{{"fetch_add", 1, outcome{unknown: true}}, {"fetch", 0, outcome{old: 2}}}, false},
		"a put landing late": {[]step{{"put", 5, outcome{unknown: true}}, {"get", 0, outcome{}}, {"get", 0, outcome{}}, {"get", 0, outcome{old: 5}}}, false},
	} {
		var h history
		for i, s := range c.steps {
			h.events = append(h.events, event{request: request{verb: s.verb, value: s.value}, outcome: s.outcome, call: int64(2 * i), done: int64(2*i + 1)})
		}
		if err := h.check(); (err == nil) != c.legal {
			t.Errorf("%s: the checker said %v", name, err)
		}
	}
	h := history{start: time.Now().Add(-time.Second)}
	h.held(0, 1, 2, 6)
	h.held(0, 3, 4, 5)
	if h.check() == nil {
		t.Error("two holders of one lock passed")
	}
}
