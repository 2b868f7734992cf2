package keyxchg

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/keyxchg/rpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// storedKey is a key file of format 1. It must always give storedPublic.
const (
	storedKey    = "shmemfs-key-v1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\n"
	storedPublic = "9568fa7e5294dd92a93dfa6263ada3d60e8e505d722228de1a8743da7b01d07e"
)

func TestKeyFilesAsPeopleSaveThem(t *testing.T) {
	trimmed := strings.TrimSpace(storedKey)
	utf16 := "\xff\xfe" + strings.Join(strings.Split(storedKey, ""), "\x00") + "\x00"
	for text, valid := range map[string]bool{
		storedKey: true, trimmed: true, trimmed + "\r\n": true, "\uFEFF" + storedKey: true, utf16: true, "\n " + strings.ToUpper(storedKey) + "\n": true,
		"": false, trimmed[:len(trimmed)-2]: false, storedKey + storedKey: false, "hunter2": false,
	} {
		path := filepath.Join(t.TempDir(), "key")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		key, err := ReadKey(path)
		id, _ := key.Identity()
		if got := fmt.Sprintf("%x", []byte(id.public)); valid && got != storedPublic || (err == nil) != valid {
			t.Errorf("%q: got %s, %v", text, got, err)
		}
	}
}

func TestAKeyNeverPrints(t *testing.T) {
	key, _ := ParseKey(storedKey)
	if got := fmt.Sprintf("%v %x %#v %+v", key, key, key, Config{Key: key}); strings.Contains(got, "0102") || strings.Contains(got, "1 2 3") {
		t.Error(got)
	}
}

func TestPEsThatStartTogetherMakeOneKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new/key")
	var keys [8]Key
	var group sync.WaitGroup
	for i := range keys {
		group.Go(func() {
			err := EnsureKey(path)
			if err == nil {
				keys[i], err = ReadKey(path)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	for _, key := range keys {
		if key != keys[0] {
			t.Fatal("they differ")
		}
	}
}

func newNode(t testing.TB, key Key, pe, npes int) *Node {
	n, err := New(Config{
		Terms: Terms{Job: fmt.Sprint(t.Name(), os.Getpid()), NPEs: npes}, PE: pe, Key: key, Timeout: 5 * time.Second, Log: slog.New(slog.DiscardHandler),
		Serve: func(_ context.Context, _ Caller, stream *Stream) { _ = stream.Close() },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	return n
}

func TestTheTreeHealsRoundTheDead(t *testing.T) {
	const npes = 30 // three levels
	key, nodes := NewKey(), map[int]*Node{}
	join := func(pe int) {
		nodes[pe] = newNode(t, key, pe, npes)
		if err := nodes[pe].Join(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	leave := func(pe int) {
		nodes[pe].Close()
		delete(nodes, pe)
	}
	agree := func() {
		t.Helper()
		deadline := time.After(15 * time.Second)
		for _, n := range nodes {
			for pe := 0; pe < npes; {
				changed := n.Changed()
				if m, live := n.Member(pe), nodes[pe]; live == nil && m.State == Down || live != nil && m.State == Up && m.Incarnation == live.Self().Incarnation {
					pe++
					continue
				}
				select {
				case <-changed:
				case <-deadline:
					t.Fatalf("PE %d has %+v", n.config.PE, n.Member(pe))
				}
			}
		}
	}
	for pe := range npes {
		join((npes - pe) % npes) // children before their parents
	}
	agree()
	leave(1)
	leave(5)
	agree()
	leave(0)
	agree()
	leave(7) // while nobody keeps the roster
	join(0)
	join(5)
	join(1)
	agree()
}

// FuzzHello sends what a holder of the key could to PE 0, which must go on admitting PEs.
func FuzzHello(f *testing.F) {
	f.Add(`{"Protocol":1,"Purpose":"join","From":{"PE":1,"Timeout":1}}`, `{"Member":{"PE":-1},"Renewals":[{"PE":9}]}`)
	f.Add(`{"Protocol":1,"Purpose":"report","From":{"PE":1,"Timeout":1}}`, `{"Member":{"PE":2,"Addr":"nowhere"}}`)
	f.Add(`{"Protocol":1,"Purpose":"join","From":{"PE":1,"Timeout":1}}`, `{"Member":{"PE":1},"Renewals":[{"PE":2}]}`)
	f.Add(`{"Protocol":2}`, `[]`)
	key := NewKey()
	f.Fuzz(func(t *testing.T, greeting, message string) {
		var h hello
		var c claim
		if json.Unmarshal([]byte(greeting), &h) != nil || json.Unmarshal([]byte(message), &c) == nil && c.Member.Addr != "" && c.Member.Addr != "nowhere" {
			return // PE 0 would dial that address
		}
		root := newNode(t, key, 0, 3)
		if err := root.Join(t.Context()); err != nil {
			t.Fatal(err)
		}
		socket, err := net.Dial("tcp", root.Self().Addr)
		if err != nil {
			t.Fatal(err)
		}
		h.Terms = root.config.Terms
		stream := root.identity.Client(socket)
		_ = stream.SetDeadline(time.Now().Add(time.Second))
		if _, err := exchange[hello, welcome](t.Context(), stream, h); err == nil && rpc.Send(stream, json.RawMessage(message)) == nil {
			_, _ = rpc.Receive[json.RawMessage](stream)
		}
		_ = stream.Close()
		if err := newNode(t, key, 2, 3).Join(t.Context()); err != nil {
			t.Error(err)
		}
	})
}
