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

const toEcho Purpose = "echo"

// newNode makes a PE that answers toEcho with its number.
func newNode(t testing.TB, key Key, pe int) *Node {
	n, err := New(Config{
		Terms: Terms{Job: fmt.Sprint(t.Name(), os.Getpid()), NPEs: 3}, PE: pe, Key: key, Timeout: 5 * time.Second, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	n.Handle(toEcho, func(_ context.Context, _ Caller, stream *Stream) {
		_ = rpc.Send(stream, pe)
		_ = stream.Close()
	})
	t.Cleanup(n.Close)
	return n
}

func whoAnswers(t testing.TB, n *Node) int {
	stream, err := n.Meet(t.Context(), toEcho, 5*time.Second)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = stream.Close() }()
	pe, err := rpc.Receive[int](stream)
	if err != nil {
		t.Fatal(err)
	}
	return pe
}

func TestAnotherPETakesTheRendezvousOver(t *testing.T) {
	key := NewKey()
	founder, second := newNode(t, key, 0), newNode(t, key, 1)
	if err := founder.ListenAsFounder(t.Context()); err != nil {
		t.Fatal(err)
	}
	if pe, again := whoAnswers(t, second), second.TakeRendezvous(t.Context()); pe != 0 || !again {
		t.Fatalf("PE %d answered, and PE 1 would try again: %v", pe, again)
	}
	founder.Close()
	second.TakeRendezvous(t.Context())
	if pe := whoAnswers(t, newNode(t, key, 2)); pe != 1 {
		t.Errorf("PE %d answered", pe)
	}
}

func TestOnlyARefusalShowsThatADaemonHasExited(t *testing.T) {
	key := NewKey()
	founder, caller := newNode(t, key, 0), newNode(t, key, 1)
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err == nil {
		err = founder.ListenAsFounder(t.Context())
	}
	if err != nil {
		t.Fatal(err)
	}
	call := func(m Member, patience time.Duration) error {
		_, err := caller.Call(t.Context(), m, toEcho, Topic{}, patience)
		return err
	}
	if err := call(Member{Addr: founder.Self().Addr, Token: 2}, 5*time.Second); !HasExited(err) {
		t.Errorf("another daemon at the address gave %v", err)
	}
	stopped := Member{Addr: silent.Addr().String(), Token: 2}
	if err := call(stopped, 20*time.Millisecond); HasExited(err) || !IsSilence(err) {
		t.Errorf("a stopped daemon gave %v", err)
	}
	_ = silent.Close()
	if err := call(stopped, 5*time.Second); !HasExited(err) {
		t.Errorf("a closed port gave %v", err)
	}
}

// FuzzHello sends what a holder of the key could to a PE, which must go on answering.
func FuzzHello(f *testing.F) {
	f.Add(`{"Protocol":2,"Purpose":"echo","From":{"PE":1,"Timeout":1}}`)
	f.Add(`{"Protocol":2,"Purpose":"serve","From":{"PE":-1,"Timeout":1}}`)
	f.Add(`{"Protocol":2,"Purpose":"?","From":{"PE":1,"Timeout":1}}`)
	f.Add(`{"Protocol":1}`)
	key := NewKey()
	f.Fuzz(func(t *testing.T, greeting string) {
		var h hello
		if json.Unmarshal([]byte(greeting), &h) != nil {
			return
		}
		founder := newNode(t, key, 0)
		if err := founder.ListenAsFounder(t.Context()); err != nil {
			t.Fatal(err)
		}
		socket, err := net.Dial("tcp", founder.Self().Addr)
		if err != nil {
			t.Fatal(err)
		}
		h.Terms = founder.config.Terms
		stream := founder.identity.Client(socket)
		_ = stream.SetDeadline(time.Now().Add(time.Second))
		_, _ = Exchange[hello, welcome](t.Context(), stream, h)
		_ = stream.Close()
		if pe := whoAnswers(t, newNode(t, key, 2)); pe != 0 {
			t.Errorf("PE %d answered", pe)
		}
	})
}
