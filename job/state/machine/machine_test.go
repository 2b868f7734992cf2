package machine

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"shmemfs/keyxchg"
)

// job makes a started job with one PE for each letter of hosts, and 1000 bytes on each host.
func job(hosts string) *State {
	member := func(pe int) Member {
		return Member{Member: keyxchg.Member{PE: pe, Node: hosts[pe : pe+1]}, Place: hosts[pe : pe+1], Budget: 1000}
	}
	s := New(1, len(hosts), member(0))
	for pe := 1; pe < len(hosts); pe++ {
		s.do(Command{Join: &Join{Member: member(pe)}})
	}
	s.do(Command{Start: true})
	return s
}

func (s *State) do(c Command) { s.Apply(s.Index+1, s.Term, c.Encode()) }

func (s *State) try(c Change) syscall.Errno {
	s.do(Command{Batch: &Batch{From: s.Members[0].Incarnation, Number: s.Sessions[0].Number + 1, Changes: []Change{c}}})
	return s.Sessions[0].Results[0].Errno
}

func TestChanges(t *testing.T) {
	s := job("aab") // PEs 0 and 1 have 500 bytes each.
	for i, step := range []struct {
		Change
		want syscall.Errno
	}{
		{Change{Kind: Alloc, Name: "x", Size: 501}, syscall.ENOSPC},
		{Change{Kind: Alloc, Name: "x", Size: 400}, 0},
		{Change{Kind: Alloc, Name: "x", Size: 400}, 0},
		{Change{Kind: Alloc, Name: "x", Size: 8}, syscall.EEXIST},
		{Change{Kind: Alloc, Name: "x", Size: 400, ID: 77}, syscall.ESTALE},
		{Change{Kind: Create, Name: "x"}, syscall.EEXIST},
		{Change{Kind: Create, Name: "\xff"}, 0},
		{Change{Kind: Alloc, Name: "\xff", Size: 101}, syscall.ENOSPC},
		{Change{Kind: Rename, Name: "\xff", To: "x"}, syscall.EEXIST},
		{Change{Kind: Rename, Name: "\xff", To: "x", Reuse: true}, 0},
		{Change{Kind: Rename, Name: "x", To: "x", Reuse: true}, 0},
		{Change{Kind: Remove, Name: "\xff"}, syscall.ENOENT},
		{Change{Kind: Alloc, Name: "x", Size: 500}, 0},
		{Change{Kind: Remove, Name: HeapName}, syscall.EPERM},
		{Change{Kind: Alloc, Name: "a b"}, syscall.EINVAL},
		{Change{Kind: Alloc, Name: "y", Size: -1}, syscall.EINVAL},
		{Change{Kind: Alloc, Name: Name(strings.Repeat("n", 256))}, syscall.ENAMETOOLONG},
	} {
		if got := s.try(step.Change); got != step.want {
			t.Errorf("step %d, %+v: got errno %d, want %d", i, step.Change, got, step.want)
		}
	}
	if x, _ := s.Lookup("x"); len(s.Segments) != 1 || x.Size != 500 || s.Reserved() != 500 {
		t.Errorf("the state is %s", s.Snapshot())
	}
}

func TestARepeatedCommandChangesNothing(t *testing.T) {
	s := job("abc")
	for _, command := range []func() Command{
		func() Command {
			return Command{Batch: &Batch{From: s.Members[1].Incarnation, Number: 1, Changes: []Change{{Kind: Replace, Name: "x"}}}}
		},
		func() Command { return Command{Renew: s.Members[1].Target()} },
		func() Command { return Command{Down: s.Members[1].Target()} },
		func() Command { return Command{Return: s.Members[1].Target()} },
		func() Command { return Command{Join: &Join{s.Members[2], s.Members[2].Incarnation}} },
	} {
		c := command()
		accepted := s.Accepts(c)
		s.do(c)
		if !accepted || s.Accepts(c) {
			t.Errorf("%s: accepted at first %v, and again %v", c.Encode(), accepted, s.Accepts(c))
		}
	}
}

func TestVotersAreOnDifferentHosts(t *testing.T) {
	for hosts, want := range map[string]string{
		"a": "[0]", "aa": "[0 1]", "aaaaaa": "[0 1 2]", "aaab": "[0 3]", "aabbc": "[0 2 4]", "abcd": "[0 1 2]", "aabcdef": "[0 2 3 4 5]",
	} {
		s := job(hosts)
		var pes []int
		for _, id := range s.WantedVoters(s.Voters[0]) {
			m, _ := s.Find(id)
			pes = append(pes, m.PE)
		}
		slices.Sort(pes)
		if fmt.Sprint(pes) != want {
			t.Errorf("on hosts %s, PEs %v vote, want %s", hosts, pes, want)
		}
	}
}

// FuzzApply applies any entry to a state and to its snapshot, which must stay the same and valid.
func FuzzApply(f *testing.F) {
	f.Add(`{"Batch":{"From":8,"Number":9,"Changes":[{"Kind":"grow","ID":768,"Size":9223372036854775807}]}}`)
	f.Add(`{"Batch":{"From":8,"Number":9,"Changes":[{"Kind":"alloc","Name":"/w==","Size":400},{"Kind":"remove","Name":"eA=="}]}}`)
	f.Add(`{"Join":{"Member":{"PE":0},"Replaces":8}}`)
	f.Add(`{"Join":{"Member":{"PE":1,"Budget":-5},"Replaces":9}}`)
	f.Add(`{"Down":{"PE":3}}`)
	f.Fuzz(func(t *testing.T, entry string) {
		s := job("aab")
		_ = s.try(Change{Kind: Create, Name: "x"})
		restored, err := Restore(s.Snapshot(), 3)
		if err != nil {
			t.Fatal(err)
		}
		for _, state := range []*State{s, restored} {
			state.Apply(state.Index+1, state.Term, []byte(entry))
			_ = state.try(Change{Kind: Alloc, Name: "y", Size: 200})
		}
		if _, err := Restore(s.Snapshot(), 3); err != nil || !bytes.Equal(s.Snapshot(), restored.Snapshot()) {
			t.Errorf("%v:\n%s\n%s", err, s.Snapshot(), restored.Snapshot())
		}
	})
}
