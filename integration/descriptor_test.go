package integration

import (
	"fmt"
	"testing"
)

func TestSimultaneousLookupsTakeLinearTime(t *testing.T) {
	t.Log(sh(t, startJob(t, shmPath, 2, ""), `python3 $SUITE/herd.py`))
}

func TestPassthroughDescriptorsEndWithTheirPE(t *testing.T) {
	for _, ending := range []string{"SIGKILL", "SIGTERM"} {
		t.Run(ending, func(t *testing.T) {
			t.Parallel()
			j := startJob(t, shmPath, 3, timeoutFor(shmPath))
			checked := make(chan error, 1)
			script := prepared(j.Script(fmt.Sprintf(`python3 $SUITE/restarted_peer.py %d %s`, j.PEs[1].Pid(), ending)), j.Path)
			go func() {
				_, err := script.Run()
				checked <- err
			}()
			defer func() { must(t, <-checked) }()
			sh(t, j, `eventually test -e $HOME/ended`)
			if err := j.PEs[1].Wait(); ending == "SIGTERM" {
				must(t, err)
			}
			must(t, j.PEs[1].Start())
			must(t, j.AwaitAll())
			sh(t, j, `: > $HOME/restarted`)
		})
	}
}

// The daemons get a /proc of their own, so their mounts reach the client by propagation.
func TestAClientInAnotherPIDNamespace(t *testing.T) {
	t.Parallel()
	shell(t, shmPath, `unshare --mount bash -ec 'mount --make-rshared /; python3 $SUITE/sidecar.py'`)
}
