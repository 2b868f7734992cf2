package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"shmemfs/integration/cluster"
)

// TestSuite runs each script of suite/ against three PEs, which start out clean.
func TestSuite(t *testing.T) {
	scripts, err := filepath.Glob(cluster.Work() + "/suite/test_*")
	must(t, err)
	if len(scripts) == 0 {
		t.Fatal("there are no scripts")
	}
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 3, "")
		for _, script := range scripts {
			t.Run(strings.TrimPrefix(filepath.Base(script), "test_"), func(t *testing.T) {
				sh(t, j, "clean_job; %s %s", map[string]string{".sh": ".", ".py": "python3"}[filepath.Ext(script)], script)
			})
		}
	})
}

func TestSuiteCollectives(t *testing.T) {
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		var jobs []string
		for _, npes := range map[bool][]int{false: {1, 2, 3, 5, 8}, true: {2, 5}}[testing.Short()] {
			jobs = append(jobs, "'"+sh(t, startJob(t, path, npes, "size=4m"), "echo $MOUNTS")+"'")
		}
		sh(t, newJob(t, path, 0, ""), "python3 $SUITE/collectives.py %s", strings.Join(jobs, " "))
	})
}

func TestSuiteOffsetsBeyond4GiB(t *testing.T) {
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		name, options := "heap", "size=4100m"
		if *inVM != "" { // where there is memory to pin only one, at its first use
			if release, _ := os.ReadFile("/proc/sys/kernel/osrelease"); !strings.HasPrefix(string(release), "6.1.") {
				t.Skip("only Linux 6.1's Soft-RoCE registers this much")
			}
			name, options = "large", ""
		}
		sh(t, startJob(t, path, 2, options), `name=%s; at=$((4096 * 1024 * 1024 - 1001))
			echo alloc $name 4100m > $M0/ctl
			head -c 300000 /dev/urandom > data
			dd if=data of=$M0/pe/1/$name bs=1M seek=$at oflag=seek_bytes conv=notrunc status=none
			for m in $M0 $M1; do cmp -n 300000 -i 0:$at data $m/pe/1/$name; done
			cmp -n 300000 /dev/zero $M0/pe/1/$name
			echo set pe/1/$name 4099m 77 > $M0/ctl
			same 77 $(od -An -td8 -j $((4099 * 1024 * 1024)) -N8 $M1/self/$name)`, name)
	})
}

func TestSuiteLeadersAndBroadcastTree(t *testing.T) {
	path := tcpPath
	path.Hosts = 5
	if *inVM != "" {
		path = verbsPath()
	}
	j := startJob(t, path, map[bool]int{true: 10, false: 5}[*inVM == ""], "")
	sh(t, j, `head -c 5000000 /dev/urandom > data
		cp data $M1/all/model
		for m in $MOUNTS; do cmp data $m/self/model; done
		for m in $M0 $M1 $M2 $M3 $M4; do echo barrier pes=leaders timeout=30 > $m/ctl & track; done; wait_all`)
	var received int64
	for _, pe := range j.PEs {
		status, err := pe.Status()
		must(t, err)
		for _, peer := range status.PEs {
			if peer.Transport != "shm" {
				received += peer.Gets.Bytes + peer.Puts.Bytes
			}
		}
	}
	if want := int64(4 * 5000000); received != want {
		t.Errorf("%d bytes crossed the network, want %d: once for each other host", received, want)
	}
	if *inVM == "" {
		sh(t, j, fmt.Sprint(`same 2 $(readlink $M7/ptr/leader); same "2 7 leader self" $(ls $M7/ptr)`,
			`; fails "not a member" shmemfs ctl -d $M7 barrier pes=leaders`))
	}
}

func TestTheScriptsHelpersCanFail(t *testing.T) {
	shell(t, shmPath, ". $SUITE/check_helpers.sh")
}
