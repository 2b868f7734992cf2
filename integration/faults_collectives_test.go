package integration

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Where the collectives keep their data, well above the words of the other clients.
const (
	stepAt   = 3 << 20
	inputAt  = 4 << 20
	outputAt = 6 << 20
)

// collectiveKind is a line, and what it must leave at its output.
type collectiveKind struct {
	line    string
	words   int // that each member gives
	inPlace bool
	result  func(pe int, given [][]uint64) []uint64
}

func collectiveKinds() []collectiveKind {
	const block = 5000
	reduce := func(words, to int) collectiveKind {
		return collectiveKind{fmt.Sprintf("reduce sum u64 self/heap %d self/heap %d %d", inputAt, to, words), words, to == inputAt,
			func(_ int, given [][]uint64) []uint64 {
				sum := make([]uint64, words)
				for _, part := range given {
					for i, word := range part {
						sum[i] += word
					}
				}
				return sum
			}}
	}
	exchange := func(verb string, words int, blockFor func(pe int) int) collectiveKind {
		return collectiveKind{fmt.Sprintf("%s self/heap %d self/heap %d %d", verb, inputAt, outputAt, 8*block), words, false,
			func(pe int, given [][]uint64) (blocks []uint64) {
				for _, part := range given {
					blocks = append(blocks, part[blockFor(pe)*block:][:block]...)
				}
				return blocks
			}}
	}
	return []collectiveKind{
		reduce(4, outputAt), reduce(4, inputAt), reduce(100_000, outputAt), reduce(100_000, inputAt),
		exchange("collect", block, func(int) int { return 0 }),
		exchange("alltoall", faultPEs*block, func(pe int) int { return pe }),
		{fmt.Sprintf("broadcast 2 self/heap %d %d", inputAt, 8*block), block, true, func(_ int, given [][]uint64) []uint64 { return given[2] }},
		{"barrier", 0, false, func(int, [][]uint64) []uint64 { return nil }},
	}
}

// team is one program on each PE, which all run the same series of collectives. Each step has
// inputs of its own, so a result that mixes two steps is wrong.
type team struct {
	*harness
	kinds   []collectiveKind
	members [faultPEs]member

	mu                 sync.Mutex
	succeededAt        map[uint64]bool // for each step that has ended: true if it succeeded, false if it was cancelled
	checked, cancelled int
}

type member struct {
	client
	step     atomic.Uint64 // the last that it has begun
	lostStep atomic.Bool   // it no longer knows which step the others are at
}

func startTeam(h *harness, running *sync.WaitGroup) *team {
	t := &team{harness: h, kinds: collectiveKinds(), succeededAt: map[uint64]bool{}}
	for pe := range t.members {
		m := &t.members[pe]
		m.client = client{harness: h, id: -1 - pe, pe: pe, random: rand.New(rand.NewPCG(*seed, uint64(100+pe))), files: map[string]int{}}
		running.Go(func() { t.run(m) })
	}
	return t
}

func (t *team) run(m *member) {
	defer m.closeAll()
	for !t.stopped.Load() {
		do := t.nextStep
		if m.lostStep.Load() {
			do = t.findStep
		}
		switch err := do(m); {
		case err == nil:
		case wasCancelled(err): // it counts on every member, so they are still in step
			m.closeAll()
		default:
			// Members write different lines only while one is finding its step. open has judged ENOENT.
			if !errors.Is(err, unix.ENOENT) && (!errors.Is(err, unix.EINVAL) || !t.anyHasLostStep()) {
				m.expected(err)
			}
			m.lostStep.Store(true)
			m.closeAll()
			time.Sleep(t.timeout / 50)
		}
	}
}

func wasCancelled(err error) bool {
	return errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.ECANCELED)
}

func (t *team) anyHasLostStep() bool {
	for pe := range t.members {
		if t.members[pe].lostStep.Load() {
			return true
		}
	}
	return false
}

// findStep has all members go on from the furthest step that any has begun. After a collective
// that succeeded on only some of them, nothing else is accepted until a barrier has succeeded.
func (t *team) findStep(m *member) error {
	if _, err := m.collective("barrier again", 2*t.timeout, stepAt, nil, stepAt, 0); err != nil {
		return err
	}
	line := fmt.Sprintf("reduce max u64 self/heap %d self/heap %d 1", stepAt, stepAt+8)
	furthest, err := m.collective(line, 2*t.timeout, stepAt, []uint64{m.step.Load()}, stepAt+8, 1)
	if err == nil {
		m.step.Store(binary.LittleEndian.Uint64(furthest))
		m.lostStep.Store(false)
	}
	return err
}

func (t *team) nextStep(m *member) error {
	step := m.step.Add(1)
	kind := t.kinds[t.kindOf(step)]
	given := make([][]uint64, faultPEs)
	for pe := range given {
		values := rand.NewPCG(step, uint64(pe))
		given[pe] = make([]uint64, kind.words)
		for i := range given[pe] {
			given[pe][i] = values.Uint64()
		}
	}
	limit := 2 * t.timeout
	if m.random.IntN(12) == 0 {
		limit = time.Duration(1 + m.random.Int64N(int64(t.timeout/100)))
	}
	time.Sleep(time.Duration(m.random.Int64N(int64(t.timeout / 100)))) // so that members arrive in any order

	want, resultAt := kind.result(m.pe, given), int64(outputAt)
	if kind.inPlace {
		resultAt = inputAt
	}
	got, err := m.collective(kind.line, limit, inputAt, given[m.pe], resultAt, len(want))
	if err == nil && !bytes.Equal(got, asBytes(want)) {
		t.t.Errorf("step %d, %s, succeeded on PE %d with a wrong result", step, kind.line, m.pe)
	}
	for pe := range t.members {
		if err == nil && t.members[pe].step.Load() < step {
			t.t.Errorf("step %d, %s, succeeded on PE %d before PE %d began it", step, kind.line, m.pe, pe)
		}
	}
	if err == nil || wasCancelled(err) {
		t.record(step, err == nil)
	}
	return err
}

func (t *team) record(step uint64, succeeded bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if other, ended := t.succeededAt[step]; ended && other != succeeded {
		t.t.Errorf("step %d succeeded on one member and was cancelled on another", step)
	}
	t.succeededAt[step] = succeeded
	if succeeded {
		t.checked++
	} else {
		t.cancelled++
	}
}

// collective stores the input, runs the line, and returns the words of its result.
func (m *member) collective(line string, limit time.Duration, at int64, input []uint64, resultAt int64, words int) ([]byte, error) {
	ctl, err := m.open("ctl")
	if err != nil {
		return nil, err
	}
	heap, err := m.open("self/heap")
	if err != nil {
		return nil, err
	}
	if _, err := unix.Pwrite(heap, asBytes(input), at); err != nil {
		return nil, err
	}
	if _, err := unix.Write(ctl, fmt.Appendf(nil, "%s timeout=%dns\n", line, limit)); err != nil {
		return nil, err
	}
	result := make([]byte, 8*words)
	if _, err := unix.Pread(heap, result, resultAt); err != nil {
		return nil, err
	}
	// A passthrough read works even after the daemon has died. This write shows that it had not.
	_, err = unix.Write(ctl, []byte("\n"))
	return result, err
}

func asBytes(words []uint64) []byte {
	data := make([]byte, 0, 8*len(words))
	for _, word := range words {
		data = binary.LittleEndian.AppendUint64(data, word)
	}
	return data
}

// awaitSteps shows that the members have found each other again after a fault.
func (t *team) awaitSteps(steps int) {
	checked := func() int {
		t.mu.Lock()
		defer t.mu.Unlock()
		return t.checked
	}
	for want, start := checked()+steps*faultPEs, time.Now(); checked() < want; time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > 50*t.timeout {
			t.t.Fatal("collectives no longer succeed, although every PE is up")
		}
	}
}

// report is called once the members have stopped.
func (t *team) report() {
	t.t.Logf("%d results of collectives were checked, and %d were cancelled", t.checked, t.cancelled)
	succeeded := map[uint64]bool{}
	for step, ok := range t.succeededAt {
		if ok {
			succeeded[t.kindOf(step)] = true
		}
	}
	if len(succeeded) < len(t.kinds) || t.cancelled == 0 {
		t.t.Errorf("%d of %d kinds of collective succeeded, and %d were cancelled: want every kind, and some cancelled", len(succeeded), len(t.kinds), t.cancelled)
	}
}

// kindOf gives neighbouring steps the same line, so that only their values tell them apart.
func (t *team) kindOf(step uint64) uint64 { return step / 4 % uint64(len(t.kinds)) }
