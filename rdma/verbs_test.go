//go:build cgo && vm

package rdma

import (
	"log/slog"
	"os/exec"
	"slices"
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

// setLink changes the guest's link between the two devices, and waits until their ports follow.
func setLink(t *testing.T, state string) {
	if output, err := exec.Command("ip", "link", "set", "rdma1", state).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for deadline := time.Now().Add(10 * time.Second); state == "up"; time.Sleep(10 * time.Millisecond) {
		ports, err := Discover()
		if err == nil && !slices.ContainsFunc(ports, func(p Port) bool { return p.State != Active }) {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("the ports did not come back: %v, %v", ports, err)
		}
	}
}

// pairing is two transports, each with its devices.
type pairing struct {
	name, initiator, target string
	cm                      bool
}

var (
	direct  = pairing{"direct", "rxe0", "rxe1", false}
	managed = pairing{"cm", "rxe0", "rxe1", true}
	striped = pairing{"rails", "rxe0+rxe1", "rxe1+rxe0", false}
)

func (p pairing) connect(t *testing.T) *transporttest.Pair {
	pair := transporttest.Connect(t, open(t, p.initiator, p.cm), open(t, p.target, p.cm))
	pair.CutFabric = func() func() {
		setLink(t, "down")
		return func() { setLink(t, "up") }
	}
	return pair
}

func TestConformance(t *testing.T) {
	for _, p := range []pairing{direct, managed, striped} {
		t.Run(p.name, func(t *testing.T) { transporttest.Run(t, p.connect) })
	}
	// These take the link down, after which the connection manager of Linux 6.12's Soft-RoCE
	// no longer works. So they come last, and connect without it.
	for _, p := range []pairing{direct, striped} {
		t.Run(p.name+"-stopping", func(t *testing.T) { transporttest.RunStoppable(t, p.connect) })
	}
}
