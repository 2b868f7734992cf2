package job

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/heap"
	"shmemfs/keyxchg"
	"shmemfs/transport"
	"shmemfs/transport/tcp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start joins that many PEs over TCP, in this process.
func start(t testing.TB, npes int) []*Job {
	const size, timeout = 1 << 16, 2 * time.Second
	key, jobs := keyxchg.NewKey(), make([]*Job, npes)
	for pe := range jobs {
		inbox, err := heap.NewInbox(npes)
		must(t, err)
		memory, err := heap.New(HeapName, size, inbox)
		must(t, err)
		jobs[pe], err = New(Config{
			Terms: keyxchg.Terms{Job: fmt.Sprint(t.Name(), os.Getpid()), NPEs: npes, Size: size}, PE: pe, Key: key, Timeout: timeout,
			Log:        slog.New(slog.DiscardHandler),
			Memory:     Memory{inbox, memory, heap.Limit{Bytes: 1 << 24}, func(*heap.Segment) {}},
			Transports: []transport.Transport{tcp.New(tcp.Options{Timeout: timeout})},
		})
		must(t, err)
		t.Cleanup(jobs[pe].Close)
		must(t, jobs[pe].Join(t.Context()))
	}
	for _, j := range jobs {
		must(t, j.AwaitEveryone(t.Context()))
	}
	return jobs
}

func TestSurvivorsFinishAChangeThatPE0ToldOneOf(t *testing.T) {
	jobs := start(t, 10)
	c := change{Kind: allocating, Stamp: jobs[0].node.Tick(), ID: newID(), Name: []byte("x"), Size: 8}
	_, err := jobs[0].prepare(t.Context(), c)
	must(t, err)
	_, err = call(t.Context(), jobs[0], 3, finishChange, verdict{c.Stamp, true, c.ID})
	must(t, err)
	jobs[0].Leave()
	for _, j := range jobs[1:] {
		if s, err := j.resolve(t.Context(), ref{ID: c.ID}); err != nil || j.Lookup("x") != s {
			t.Errorf("PE %d lacks the segment: %v", j.PE(), err)
		}
	}
}

func TestTheDataPathAllocatesNothing(t *testing.T) {
	j := start(t, 2)[0]
	buffer, ops := make([]byte, 1<<15), []heap.Op{{Kind: heap.Add, Width: 8}}
	for pe := range 2 {
		file := j.File(pe, j.Lookup(HeapName))
		if n := testing.AllocsPerRun(200, func() {
			view, err := file.Read(t.Context(), buffer, 0)
			view.Release()
			must(t, err)
			must(t, file.Write(t.Context(), buffer, 0))
			must(t, file.Apply(t.Context(), ops))
		}); n > allocationSlack {
			t.Errorf("PE %d: %v allocations", pe, n)
		}
	}
}

// FuzzCalls makes any call that an authenticated peer could. The PE must keep its heap.
func FuzzCalls(f *testing.F) {
	for _, seed := range [][2]string{
		{"pull", `{"Dst":{"ID":1},"Src":{"ID":1},"SrcPE":0,"Spans":[{"Local":9223372036854775807,"Len":9}]}`},
		{"pull", `{"Dst":{"ID":1},"Src":{"ID":1},"SrcPE":-1}`},
		{"relay", `{"Segment":{"ID":1},"Len":1099511627776,"Targets":[0]}`},
		{"relay", `{"Segment":{"ID":1},"Slot":-5,"Offset":-1,"Len":8,"Targets":[0,7]}`},
		{"wait", `{"Segment":{"ID":1},"Offset":1,"Width":99,"Less":true}`},
		{"propose", `{"Kind":"alloc","ID":77,"Name":"eA==","Size":-1}`},
		{"propose", `{"Kind":"alloc","ID":1,"Name":"eA==","Size":8}`},
		{"propose", `{"Kind":"resize","ID":1,"Size":9223372036854775807}`},
		{"key", `{"Segment":{"ID":5},"Transport":"tcp"}`},
		{"lock", `{"Segment":{"ID":1},"Lock":{"Mode":"?","Start":9}}`},
	} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, method, body string) {
		j := start(t, 1)[0]
		before := j.Lookup(HeapName)
		names := slices.Sorted(maps.Keys(j.own))
		i, _ := slices.BinarySearch(names, strings.ToLower(method))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, _ = j.own[names[i%len(names)]](ctx, json.RawMessage(body))
		if after, err := j.resolve(ctx, ref{ID: heapID}); err != nil || after != before || j.Lookup(HeapName) != before {
			t.Errorf("the heap has gone: %v", err)
		}
	})
}

func TestABarrierFailsOverADeathWhilePE0IsAway(t *testing.T) {
	jobs := start(t, 3)
	jobs[0].Leave()
	time.AfterFunc(100*time.Millisecond, jobs[2].Leave)
	if err := jobs[1].Barrier(t.Context(), Collective{Members: []int{1, 2}}); err == nil || !strings.Contains(err.Error(), "PE 2") {
		t.Errorf("got %v", err)
	}
}

func TestALineThatWasPassedOverIsNotRejoinedLater(t *testing.T) {
	jobs := start(t, 2)
	briefly := func(line string) error {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		return jobs[0].Barrier(ctx, Collective{Line: line})
	}
	for _, line := range []string{"a", "b"} {
		if briefly(line) == nil {
			t.Fatal("a barrier passed with one member")
		}
	}
	must(t, jobs[1].Barrier(t.Context(), Collective{Line: "a"}))
	must(t, jobs[1].Barrier(t.Context(), Collective{Line: "b"}))
	if briefly("a") == nil {
		t.Error("a new barrier was taken for the old one")
	}
}

func TestFinishingSucceedsThoughPEsLeaveAtOnce(t *testing.T) {
	jobs := start(t, 12)
	must(t, atOnce(len(jobs), func(pe int) error {
		defer jobs[pe].Leave()
		return jobs[pe].Finish(t.Context())
	}))
}
