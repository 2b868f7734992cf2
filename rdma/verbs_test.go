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
			connect := func(t *testing.T) *transporttest.Pair {
				pair := transporttest.Connect(t, open(t, c.initiator, c.cm), open(t, c.target, c.cm))
				pair.CutFabric = func() func() {
					setLink(t, "down")
					return func() { setLink(t, "up") }
				}
				return pair
			}
			transporttest.Run(t, connect)
			// These take the link down. On Linux 6.12, Soft-RoCE's connection manager stops for good
			// if it sends meanwhile. Transfers work alike however their queue pairs were connected.
			if !c.cm {
				transporttest.RunStoppable(t, connect)
			}
		})
	}
}
