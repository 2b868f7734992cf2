package collective_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/parallel"
	"shmemfs/job/collective"
	"shmemfs/job/jobtest"
	"shmemfs/job/rma"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = jobtest.Must

const large = 1 << 16 // words, too many for each member to reduce them all

// onEach runs do on every PE at once, and returns their errnos.
func onEach(pes []*jobtest.PE, do func(i int, pe *jobtest.PE) error) []syscall.Errno {
	codes := make([]syscall.Errno, len(pes))
	var running sync.WaitGroup
	for i, pe := range pes {
		running.Go(func() { codes[i] = errno.Of(do(i, pe)) })
	}
	running.Wait()
	return codes
}

func allGive(t *testing.T, want syscall.Errno, codes []syscall.Errno) {
	t.Helper()
	if slices.ContainsFunc(codes, func(code syscall.Errno) bool { return code != want }) {
		t.Fatalf("got %q, want %q from all", codes, want)
	}
}

func words(value, count int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, uint64(value)), count)
}

// fill and holds go through the engine, which lets the race detector see the order of things.
func fill(t *testing.T, pe *jobtest.PE, value, count int) {
	if err := pe.Heap(pe.Peers.PE()).Write(t.Context(), words(value, count), 0); err != nil {
		t.Error(err)
	}
}

func holds(pe *jobtest.PE, value, count int) bool {
	return bytes.HasPrefix(pe.Bytes, words(value, count))
}

func sumInPlace(ctx context.Context, pe *jobtest.PE, c collective.Call, count int) error {
	how, _ := heap.NewReduction("sum", "i64")
	at := rma.Place{File: pe.Heap(pe.Peers.PE())}
	return pe.Teams.Reduce(ctx, c, how, at, at, int64(count))
}

func cancelled(t *testing.T, cause error) context.Context {
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	return ctx
}

// TestMembersAgreeOnEveryOutcome cancels at random moments. Whether members skip a step that
// failed or try it again, all must get the same outcome, and each result must be its own step's.
func TestMembersAgreeOnEveryOutcome(t *testing.T) {
	const steps = 90
	for _, npes := range []int{2, 3, 6} {
		pes := jobtest.Start(t, npes, 8*large)
		failures := make([][]bool, npes)
		allGive(t, 0, onEach(pes, func(i int, pe *jobtest.PE) error {
			random := rand.New(rand.NewPCG(uint64(npes), uint64(i)))
			for step := 1; step <= steps; step++ {
				count, call := []int{0, 3, large}[step%3], collective.Call{Timed: random.IntN(4) == 0}
				fill(t, pe, step, count)
				time.Sleep(time.Duration(random.IntN(300)) * time.Microsecond)
				ctx, cancel := context.WithCancel(t.Context())
				if random.IntN(2*npes) == 0 {
					time.AfterFunc(time.Duration(random.IntN(1000))*time.Microsecond, cancel)
				}
				s := interrupt.New(t.Context())
				context.AfterFunc(ctx, func() { s.EndUpTo(interrupt.StageTerminated, nil) })
				var err error
				if count == 0 {
					err = pe.Teams.Barrier(s.Context(), call)
				} else {
					err = sumInPlace(s.Context(), pe, call, count)
				}
				cancel()
				if err == nil && !holds(pe, npes*step, count) || err != nil && errno.Of(err) != syscall.ECANCELED {
					t.Errorf("%d PEs: step %d on PE %d gave %v and % x", npes, step, i, err, pe.Bytes[:8])
				}
				failures[i] = append(failures[i], err != nil)
			}
			return nil
		}))
		for i := range pes {
			if !slices.Equal(failures[i], failures[0]) || !slices.Contains(failures[i], true) || !slices.Contains(failures[i], false) {
				t.Fatalf("%d PEs: steps that failed on PE 0:\n%v\nand on PE %d:\n%v", npes, failures[0], i, failures[i])
			}
		}
	}
}

func TestLateMembersFailEachCancelledCollectiveAndKeepNoNotes(t *testing.T) {
	const rounds = 300
	pes := jobtest.Start(t, 3, 8)
	for range rounds {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Microsecond)
		err := pes[0].Teams.Barrier(ctx, collective.Call{Timed: true})
		cancel()
		allGive(t, syscall.ETIMEDOUT, []syscall.Errno{errno.Of(err)})
	}
	allGive(t, syscall.ECANCELED, []syscall.Errno{errno.Of(pes[0].Teams.Barrier(cancelled(t, nil), collective.Call{}))})
	for _, pe := range pes[1:] {
		for round := range rounds + 1 {
			want := map[bool]syscall.Errno{true: syscall.ETIMEDOUT, false: syscall.ECANCELED}[round < rounds]
			if err := pe.Teams.Barrier(t.Context(), collective.Call{}); errno.Of(err) != want || !strings.Contains(err.Error(), "on PE 0") {
				t.Fatalf("round %d gave %v", round, err)
			}
		}
	}
	allGive(t, 0, onEach(pes, func(_ int, pe *jobtest.PE) error { return pe.Teams.Barrier(t.Context(), collective.Call{}) }))
	for i, pe := range pes {
		if _, notes := pe.Teams.Kept(); notes > collective.MostEarly {
			t.Errorf("PE %d keeps %d notes", i, notes)
		}
	}
}

func TestACollectiveCancelledInTheQueueKeepsItsPlace(t *testing.T) {
	pes := jobtest.Start(t, 2, 8)
	barrier := func(ctx context.Context, pe int, line string) error {
		return pes[pe].Teams.Barrier(ctx, collective.Call{Line: line})
	}
	first := make(chan error, 1)
	go func() { first <- barrier(t.Context(), 0, "first") }()
	for len(pes[0].Teams.Waiting()) == 0 {
		time.Sleep(time.Millisecond)
	}
	got := []syscall.Errno{errno.Of(barrier(cancelled(t, nil), 0, "second")), errno.Of(barrier(t.Context(), 1, "first")), errno.Of(<-first), errno.Of(barrier(t.Context(), 1, "second"))}
	if want := []syscall.Errno{syscall.ECANCELED, 0, 0, syscall.ECANCELED}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	must(t, parallel.Each(2, func(pe int) error { return barrier(t.Context(), pe, "third") }))
}

func TestAnotherSignalDoesNotCancel(t *testing.T) {
	pes := jobtest.Start(t, 2, 8)
	alarmed := interrupt.New(t.Context())
	defer alarmed.Close()
	alarmed.EndUpTo(interrupt.StageSignalled, nil)
	allGive(t, 0, onEach(pes, func(i int, pe *jobtest.PE) error {
		time.Sleep(time.Duration(i) * 20 * time.Millisecond)
		return pe.Teams.Barrier(alarmed.Context(), collective.Call{})
	}))
}

func TestASpoiledInputIsRefusedUntilItIsWrittenAgain(t *testing.T) {
	pes := jobtest.Start(t, 2, 8*large)
	sum := func(ctx context.Context) []syscall.Errno {
		return onEach(pes, func(_ int, pe *jobtest.PE) error { return sumInPlace(ctx, pe, collective.Call{}, large) })
	}
	for _, pe := range pes {
		fill(t, pe, 1, large)
	}
	caught, resume := pes[1].Stall(t, 1) // when it gets PE 0's slice of the result
	s := interrupt.New(t.Context())
	defer s.Close()
	go func() {
		<-caught
		s.EndUpTo(interrupt.StageTerminated, nil)
	}()
	allGive(t, syscall.ECANCELED, sum(s.Context()))
	after := bytes.Clone(pes[1].Bytes)
	resume()
	allGive(t, syscall.EINVAL, sum(t.Context()))
	if !bytes.Equal(pes[1].Bytes, after) {
		t.Error("the buffer changed after the collective had returned")
	}
	fill(t, pes[0], 2, large) // which is what its buffer came to hold
	allGive(t, syscall.EINVAL, sum(t.Context()))
	fill(t, pes[1], 2, large)
	allGive(t, 0, sum(t.Context()))
	if !holds(pes[0], 4, large) || !holds(pes[1], 4, large) {
		t.Error("the sum is wrong")
	}
}

func TestASmallReduceThatFailsLeavesItsInput(t *testing.T) {
	pes := jobtest.Start(t, 2, 8)
	caught, _ := pes[1].Stall(t, 0)
	s := interrupt.New(t.Context())
	defer s.Close()
	go func() {
		<-caught
		s.EndUpTo(interrupt.StageTerminated, nil)
	}()
	allGive(t, syscall.ECANCELED, onEach(pes, func(_ int, pe *jobtest.PE) error {
		fill(t, pe, 5, 1)
		return sumInPlace(s.Context(), pe, collective.Call{}, 1)
	}))
	allGive(t, 0, onEach(pes, func(_ int, pe *jobtest.PE) error { return sumInPlace(t.Context(), pe, collective.Call{}, 1) }))
	if !holds(pes[0], 10, 1) || !holds(pes[1], 10, 1) {
		t.Error("the sum is wrong")
	}
}

func TestTeamsThatAreNotInUseKeepOnlyTheirCount(t *testing.T) {
	const npes = 11
	pes := jobtest.Start(t, npes, 8)
	barrier := func(set int) {
		members := []int{0}
		for pe := 1; pe < npes; pe++ {
			if set>>(pe-1)&1 == 1 {
				members = append(members, pe)
			}
		}
		must(t, parallel.Each(len(members), func(i int) error {
			return pes[members[i]].Teams.Barrier(t.Context(), collective.Call{Members: members, Line: fmt.Sprint(set)})
		}))
	}
	barrier(1 << 9)
	for set := range collective.MostActive + 20 {
		barrier(set)
	}
	if teams, _ := pes[0].Teams.Kept(); teams > collective.MostActive {
		t.Errorf("PE 0 keeps %d teams", teams)
	}
	barrier(1 << 9) // which PE 0 has let go dormant, and its other member has not
}

func TestABarrierFailsOverADeathWhilePE0IsAway(t *testing.T) {
	pes := jobtest.Start(t, 3, 8)
	pes[0].Peers.Leave()
	time.AfterFunc(100*time.Millisecond, pes[2].Peers.Leave)
	if err := pes[1].Teams.Barrier(t.Context(), collective.Call{Members: []int{1, 2}}); errno.Of(err) != syscall.EHOSTDOWN || !strings.Contains(err.Error(), "PE 2") {
		t.Errorf("got %v", err)
	}
}

func TestMembersThatCameOutAtDifferentStepsAreRefusedUntilABarrier(t *testing.T) {
	pes := jobtest.Start(t, 2, 8)
	// PE 1 votes, and is lost to the collective before it hears PE 0's vote.
	caught, resume := pes[0].Stall(t, 0)
	go func() {
		<-caught
		for !pes[1].Teams.LoseAfterVoting() {
			time.Sleep(time.Millisecond)
		}
		resume()
	}()
	sum := func(_ int, pe *jobtest.PE) error { return sumInPlace(t.Context(), pe, collective.Call{}, 1) }
	if got := onEach(pes, sum); got[0] != 0 || got[1] == 0 {
		t.Fatalf("got %q", got)
	}
	for range 2 {
		allGive(t, syscall.EINVAL, onEach(pes, sum))
	}
	allGive(t, 0, onEach(pes, func(_ int, pe *jobtest.PE) error { return pe.Teams.Barrier(t.Context(), collective.Call{}) }))
	allGive(t, 0, onEach(pes, sum))
}
