package integration

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"shmemfs/integration/cluster"
)

var guestTests = flag.String("guest", "", "run these tests in each guest, in place of its own")

// prepareKernels downloads those that apt has, and names the oldest and the newest in
// the environment. On Debian 12 they are 6.1 and 6.12.
func prepareKernels() (err error) {
	var found []string
	for _, name := range []string{"linux-image-generic", "linux-image-amd64", "linux-image-6.12-amd64"} {
		if description, _ := exec.Command("apt-cache", "show", name).Output(); strings.HasPrefix(string(description), "Package:") {
			found = append(found, name)
			if output, failure := exec.Command("env", "RDMA_VM_KERNEL="+name, cluster.Root()+"/integration/rdma-vm", "--prepare").CombinedOutput(); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w: %s", name, failure, output))
			}
		}
	}
	if len(found) == 0 {
		return errors.New("apt knows no kernel package: run `apt-get update`")
	}
	return errors.Join(err, os.Setenv("OLD_KERNEL", found[0]), os.Setenv("NEW_KERNEL", found[len(found)-1]))
}

type guest struct{ name, settings, flags, tests string }

// guests lists what runs on the old kernel and on the new. The two lists take about as long.
func guests() (old, current []guest) {
	const large = "RDMA_VM_MEMORY=6G"
	if *soak {
		return []guest{{"suite", large, "-vm auto", "TestSuite"}, {"cm", large, "-vm cm -test.short", "TestSuite"}},
			[]guest{{"faults", "", "-vm auto -soak -faults 24", "TestFaults|^TestSuite$/./tickets"}, {"interruptions", "", "-vm auto -soak", "TestInterruptions$"}, {"suite", large, "-vm auto -test.short", "TestSuite"}}
	}
	return []guest{
			{"suite", large, "-vm auto -test.short", "TestSuite|TestFailure|TestVerbsIsOneSided"},
			// The rest have one CPU: with two, Soft-RoCE may use a queue pair that the other has freed, and panic.
			{"two-cpus", "RDMA_VM_CPUS=2", "-vm auto", "TestTwoCPUs"},
		}, []guest{
			{"cm", large, "-vm cm -test.short", "TestSuite|TestVerbsIsOneSided"},
			{"verbs", "", "-vm auto", "TestVerbs"},
			{"interruptions", "", "-vm auto", "TestInterruptions$"},
		}
}

// TestVM runs this test binary again in guests that have Soft-RoCE.
func TestVM(t *testing.T) {
	must(t, cluster.RDMATest.Build()) // here, since a guest would take many minutes
	old, current := guests()
	for name, list := range map[string][]guest{"old": old, "new": current} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for _, g := range list {
				t.Run(g.name, func(t *testing.T) { g.run(t, os.Getenv(strings.ToUpper(name)+"_KERNEL")) })
			}
		})
	}
}

func (g guest) run(t *testing.T, kernel string) {
	output, err := cluster.Script{Limit: 16 * time.Minute, Text: fmt.Sprintf(
		`self=$(mktemp $CLUSTER_WORK/test.XXXX); cp /proc/$PPID/exe $self; chmod 755 $self
		%s RDMA_VM_TIMEOUT=900 RDMA_VM_KERNEL=%s $CLUSTER_ROOT/integration/rdma-vm \
		env CLUSTER_WORK=$CLUSTER_WORK CLUSTER_ROOT=$CLUSTER_ROOT XDG_CONFIG_HOME=/tmp/config \
		bash -c 'uname -r; chmod 666 /dev/fuse /dev/infiniband/*; exec "$@"' guest $self -test.v -test.run '%s' -seed %d %s`,
		g.settings, kernel, cmp.Or(*guestTests, g.tests), *seed, g.flags)}.Run()
	must(t, err)
	if !strings.Contains(output, "--- PASS") {
		t.Error("the guest ran no test")
	}
	t.Log(output)
}
