//go:build cgo && vm

package rdma

import (
	"log/slog"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/transport"
	"shmemfs/transport/transporttest"
)

// These need the two Soft-RoCE devices of integration/rdma-vm.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t *testing.T, device string, cm bool) transport.Transport {
	ports, err := Discover()
	if err != nil {
		t.Fatal(err)
	}
	wishes := Wishes{Device: device, GIDIndex: Any, PKey: Any, SL: Any, CM: cm}
	rails, err := Choose(ports, wishes)
	if err != nil {
		t.Fatal(err)
	}
	v, err := New(Options{Rails: rails, Wishes: wishes, Timeout: 20 * time.Second, Log: slog.Default()})
	if err != nil {
		t.Fatal(err)
	}
	return v
}

func TestConformance(t *testing.T) {
	for _, c := range []struct {
		name, initiator, target string
		cm                      bool
	}{
		{"direct", "rxe0", "rxe1", false},
		{"cm", "rxe0", "rxe1", true},
		{"rails", "rxe0+rxe1", "rxe1+rxe0", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			transporttest.Run(t, func(t *testing.T) *transporttest.Pair {
				return transporttest.Connect(t, open(t, c.initiator, c.cm), open(t, c.target, c.cm))
			})
		})
	}
}
