package replica

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"testing"
	"time"

	"shmemfs/job/state/machine"
)

var changeCount = flag.Int("changes", 20_000, "how many changes the test of the log's memory makes")

func started(t testing.TB, hosts, npes int) *world {
	w := newWorld(1, hosts, npes)
	if !w.startAll(beat / 4) {
		t.Fatal("the job did not start at once")
	}
	return w
}

// await makes a call on a daemon, and returns how it ended and how long it took.
func (w *world) await(t testing.TB, d *daemon, begin func() Ticket) (Outcome, time.Duration) {
	t.Helper()
	var outcome *Outcome
	start := w.now
	w.input(d, func() { d.waiting[begin()] = func(o Outcome) { outcome = &o } })
	if !w.runUntil(time.Minute, func() bool { return outcome != nil }) {
		t.Fatal("the call never ended")
	}
	return *outcome, w.now - start
}

func (w *world) mustChange(t testing.TB, d *daemon, kind machine.Kind, name string) time.Duration {
	t.Helper()
	o, took := w.await(t, d, func() Ticket { return d.Propose(machine.Change{Kind: kind, Name: machine.Name(name)}) })
	if o.Err != nil {
		t.Fatal(o.Err)
	}
	return took
}

func liveBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// TestMemoryIsFlat gives each change an entry of its own, in a job with a follower and with a voter that has stopped.
func TestMemoryIsFlat(t *testing.T) {
	w := started(t, 3, 4)
	w.daemons[2].vanished = true
	var early int64
	for i := 0; i < *changeCount; i += 2 {
		if i == 4000 {
			early = liveBytes()
		}
		d, name := w.daemons[[]int{0, 1, 3}[i%3]], fmt.Sprint("name", i)
		w.mustChange(t, d, machine.Alloc, name)
		w.mustChange(t, d, machine.Remove, name)
	}
	late := liveBytes()
	t.Logf("%d bytes after 4000 changes, and %d after %d", early, late, *changeCount)
	if late-early > 1<<20 {
		t.Error("the memory has grown")
	}
	runtime.KeepAlive(w)
}

func TestChangesGoOnWithinThreeSecondsOfLosingTheLeader(t *testing.T) {
	for name, lose := range map[string]func(*world, *daemon){
		"killed": (*world).kill, "silent": func(_ *world, d *daemon) { d.vanished = true },
	} {
		for _, pe := range []int{1, 6} { // a voter and a follower
			w := started(t, 3, 7)
			w.run(time.Duration(pe) * time.Second / 7)
			lose(w, w.leader())
			if took := w.mustChange(t, w.daemons[pe], machine.Alloc, "x"); took > ElectionTime {
				t.Errorf("with the leader %s, a change on PE %d took %v", name, pe, took)
			}
		}
	}
}

func TestOnlyALeaseHolderDelaysChangesAndOnlyOnce(t *testing.T) {
	w := started(t, 5, 10)
	reader, idle := w.daemons[8], w.daemons[9]
	if o, _ := w.await(t, reader, reader.Read); o.Err != nil || reader.leaseUntil == 0 {
		t.Fatalf("the reader has no lease: %v", o.Err)
	}
	reader.vanished, idle.vanished = true, true
	first, second := w.mustChange(t, w.daemons[1], machine.Alloc, "x"), w.mustChange(t, w.daemons[1], machine.Alloc, "y")
	if first < leaseTime*3/4 || first > 2*leaseTime || second > 10*time.Millisecond {
		t.Errorf("the changes took %v and %v", first, second)
	}
}

func TestSilenceAloneNeverReformsAJob(t *testing.T) {
	w := started(t, 2, 2)
	w.mustChange(t, w.daemons[1], machine.Alloc, "x")
	w.side[0] = 1
	survivor, join := w.daemons[1], machine.Join{Member: w.newMember(0), Replaces: w.daemons[0].id}
	o, _ := w.await(t, survivor, func() Ticket { return survivor.Admit(join, false) })
	if _, silent := errors.AsType[*SilentError](o.Err); !silent || survivor.state.Group != 0 {
		t.Fatalf("got %v in group %d", o.Err, survivor.state.Group)
	}
	o, _ = w.await(t, survivor, func() Ticket { return survivor.Admit(join, true) })
	if _, kept := survivor.state.Lookup("x"); o.Err != nil || !kept || survivor.state.MayHaveLost == "" {
		t.Errorf("with replace: %v, and the state is %s", o.Err, survivor.state.Snapshot())
	}
}

func TestAnIdleFollowerSaysLittle(t *testing.T) {
	w, sent := started(t, 50, 50), 0
	w.run(time.Second)
	w.observe = func(d *daemon, ready Ready) {
		if d.pe == 49 {
			sent += len(ready.Messages)
		}
	}
	w.run(time.Minute)
	if sent == 0 || sent > 20 {
		t.Errorf("it sent %d messages in a minute", sent)
	}
}

// FuzzStep gives a leader, a voter and a follower any message that a member could send. None may panic or hang.
func FuzzStep(f *testing.F) {
	for _, seed := range []string{
		`{"Kind":"raft","Raft":{"type":8,"from":10,"term":9,"commit":999}}`,
		`{"Kind":"raft","Raft":{"type":7,"from":10,"term":9,"snapshot":{"data":"e30="}}}`,
		`{"Kind":"raft","Raft":{"type":3,"from":10,"term":9,"index":15,"logTerm":2,"commit":16,"entries":[{"Index":16,"Term":9,"Type":1,"Data":"EAEYYw=="}]}}`,
		`{"Kind":"raft"}`, `{"Kind":"feed","Applied":99,"Entries":[null]}`, `{"Kind":"pong","Group":7,"Snapshot":"e30="}`,
		`{"Kind":"propose","Command":{"Down":{"PE":-1}}}`, `{"Kind":"propose","Command":{"Join":{"Member":{"PE":77}}}}`,
		`{"Kind":"propose","Command":{"Batch":{"From":10,"Number":1,"Changes":[{"Kind":"?"}]}}}`,
		`{"Kind":"reform","Replace":true}`, `{"Kind":"ping","Leader":5,"Term":99}`, `{"Kind":"grant","Lease":-1}`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var m Message
		if json.Unmarshal([]byte(text), &m) != nil {
			return
		}
		w := started(t, 3, 4)
		m.From = w.daemons[1].id
		for _, pe := range []int{0, 2, 3} {
			w.input(w.daemons[pe], func() { w.daemons[pe].Step(m) })
		}
		w.run(ElectionTime)
	})
}
