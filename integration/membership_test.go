package integration

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"shmemfs/fs"
	"shmemfs/integration/cluster"
	"shmemfs/keyxchg"
)

// awaitVoters waits until a PE sees a leader, and that many voters that are all up.
func awaitVoters(t *testing.T, observer *cluster.PE, count int) (found fs.Status) {
	t.Helper()
	must(t, observer.Await(func(s fs.Status) bool {
		found = s
		allUp := !slices.ContainsFunc(s.Names.Voters, func(pe int) bool { return s.PEs[pe].State != keyxchg.Up })
		return len(s.Names.Voters) == count && allUp && s.Names.Leader >= 0 && s.Names.Problem == ""
	}))
	return found
}

// listHosts makes the job's SOURCE name the first hosts, instead of PE 0's alone.
func listHosts(j *cluster.Job, count int) {
	var hosts []string
	for host := range count {
		hosts = append(hosts, cluster.HostAddress(host))
	}
	j.Source = strings.Replace(j.Source, cluster.HostAddress(0), strings.Join(hosts, "+"), 1)
}

// cutOff takes a PE's host off the network until the test ends, or restore is called. The hosts
// are shared, so a test that does this must not be parallel.
func cutOff(t *testing.T, j *cluster.Job, pe *cluster.PE) (restore func()) {
	host := cluster.HostName(pe.Host())
	sh(t, j, "ip link set %s nomaster", host)
	restore = func() { sh(t, j, "ip link set %s master bridge0", host) }
	t.Cleanup(restore)
	return restore
}

func TestEveryPECanBeReplacedOnANewHost(t *testing.T) {
	t.Parallel()
	const npes = 5
	j := newJob(t, tcpPath, npes, "")
	listHosts(j, 2*npes)
	must(t, j.Start())
	for _, pe := range j.PEs {
		other := j.PEs[(pe.Number+1)%npes]
		before := awaitVoters(t, other, npes).PEs[pe.Number].Incarnation
		sh(t, j, `truncate -s %d $M%d/all/by%[2]d`, pe.Number+1, pe.Number)
		pe.Kill()
		sh(t, j, `within 3000 ctl $M%d alloc without%d 8`, other.Number, pe.Number) // The first to go is the leader.
		pe.Moved = npes
		must(t, pe.Start())
		must(t, j.AwaitAll())
		if after := awaitVoters(t, other, npes).PEs[pe.Number].Incarnation; after <= before {
			t.Errorf("the incarnation of PE %d went from %d to %d", pe.Number, before, after)
		}
	}
	sh(t, j, `for m in $MOUNTS; do
			same "by0 by1 by2 by3 by4 heap without0 without1 without2 without3 without4" $(ls $m/all)
			same "1 2 3 4 5" $(stat -c %s $m/all/by?); is $m .names.may_have_lost null
		done; on_every_pe shmemfs ctl barrier`)
}

func TestFiveHostsCanLoseTwoAtOnce(t *testing.T) {
	t.Parallel()
	j := startJob(t, tcpPath, 6, "")
	status := awaitVoters(t, j.PEs[5], 5)
	left := slices.DeleteFunc([]int{1, 2, 3, 4, 5}, func(pe int) bool { return pe == status.Names.Voters[1] })
	sh(t, j, `ctl $M0 alloc x 8; kill -9 %d %d; within 3000 mv $M%d/all/x $M%[3]d/all/y; same "heap y" $(ls $M%d/all)`,
		j.PEs[0].Pid(), j.PEs[status.Names.Voters[1]].Pid(), left[0], left[3])
	j.PEs[0].Kill()
	j.PEs[status.Names.Voters[1]].Kill()
	awaitVoters(t, j.PEs[left[0]], 3)
	sh(t, j, `m=$M%d; eventually is $m '.pes[0].state' down
		fails "Host is down" put $m/all/y bytes; same 8 $(stat -c %%s $m/all/y)
		fails "Host is down" put $m/all/new bytes`, left[0])
}

func TestARestartedPE0NeverFoundsASecondJob(t *testing.T) {
	t.Parallel()
	j := startJob(t, tcpPath, 5, "")
	awaitVoters(t, j.PEs[4], 5)
	sh(t, j, `echo step 100 > $M2/all/checkpoint`)
	// With the others stopped, PE 0 and PE 1 find nobody, and gather a job of their own.
	for _, pe := range j.PEs[2:] {
		pe.Signal(syscall.SIGSTOP)
	}
	for _, pe := range j.PEs[:2] {
		pe.Kill()
		must(t, pe.Start())
	}
	awaitState(t, j.PEs[1], 0, keyxchg.Up)
	sh(t, j, `shmemfs status -d $M0 | grep "only 2 of the 5 PEs have joined"
		stat $M0/all/checkpoint > /dev/null & track; touch $M1/all/new & track
		sleep 0.6; same 2 $(jobs -rp | wc -l); kill -CONT %d %d %d; wait_all
		same "step 100" $(cat $M0/pe/2/checkpoint); same "checkpoint heap new" $(ls $M4/all)`, j.PEs[2].Pid(), j.PEs[3].Pid(), j.PEs[4].Pid())
	must(t, j.AwaitAll())
}

func TestTwoHostsHealWithAPlainRemount(t *testing.T) {
	t.Parallel()
	path := tcpPath
	path.Hosts = 2
	j := startJob(t, path, 4, "")
	for lost := range 2 {
		awaitVoters(t, j.PEs[0], 2)
		sh(t, j, `rm -f $M0/all/x; echo kept > $M%d/all/x; ctl $M%[1]d alloc last%[1]d 8`, lost)
		j.PEs[lost].Kill()
		j.PEs[lost+2].Kill()
		sh(t, j, `for m in $M%d $M%d; do
				within 1000 fails "majority.* PE [0-3] on .* is down" ctl $m alloc new 8; within 1000 fails "Host is down" rm $m/all/x
				same kept $(cat $m/all/x); test -e $m/all/last%d; absent $m/all/new; ls -l $m/all > /dev/null
			done`, 1-lost, 3-lost, lost)
		must(t, j.PEs[lost].Start())
		must(t, j.PEs[lost+2].Start())
		must(t, j.AwaitAll())
		sh(t, j, `same kept $(cat $M%d/pe/%d/x); touch $M%[1]d/all/new; rm $M%[2]d/all/new
			is $M0 .names.may_have_lost null; on_every_pe shmemfs ctl barrier`, lost, 1-lost)
	}
}

func TestASecondClaimantNeedsReplace(t *testing.T) {
	j := startJob(t, tcpPath, 2, "timeout=2")
	awaitVoters(t, j.PEs[0], 2)
	sh(t, j, `echo kept > $M1/all/x`)
	restore := cutOff(t, j, j.PEs[1])
	sh(t, j, `mkdir $HOME/second
		claim() { nsenter --net=/run/netns/host2 shmemfs mount %s $HOME/second -o pe=1,npes=2,size=8m,key=$HOME/key,${1-}; }
		fails "pe=1 is taken by a mount on .* may only be stopped or cut off: .*-o replace" claim
		for m in $MOUNTS; do same kept $(cat $m/all/x); done
		eventually is $M0 '.pes[1].state' down; within 500 fails "Host is down" touch $M0/all/new
		claim replace; touch $M0/all/new; same "heap new x" $(ls $HOME/second/all); same kept $(cat $HOME/second/pe/0/x)
		shmemfs status -d $M0 | grep "recent changes may be lost: .*PE 1 did not answer"`, j.Source)
	defer sh(t, j, `unmount() { fusermount3 -u $HOME/second; }; eventually unmount`)
	restore()
	must(t, j.PEs[1].Await(func(s fs.Status) bool { return strings.Contains(s.Names.Problem, "another mount took") }))
	sh(t, j, `fails "Host is down" ls $M1/all`)
}

func TestAPEThatIsCutOffShowsNoStaleName(t *testing.T) {
	j := startJob(t, tcpPath, 3, "timeout=2")
	awaitVoters(t, j.PEs[1], 3)
	sh(t, j, `echo mine > $M0/all/x; test -e $M0/all/x`)
	restore := cutOff(t, j, j.PEs[0])
	sh(t, j, `within 3000 mv $M1/all/x $M1/all/y; within 500 touch $M2/all/z
		fails "Host is down" stat $M0/all/x; fails "Host is down" ls $M0/all; fails "Host is down" stat $M0/self/y
		same mine $(cat $M0/self/x)`)
	restore()
	must(t, j.AwaitAll())
	sh(t, j, `same "heap y z" $(ls $M0/all); same mine $(cat $M0/all/y)`)
}

func TestLostPartsFailUntilTheyAreWhole(t *testing.T) {
	for _, path := range []cluster.Path{shmPath, userPath, tcpPath} {
		t.Run(path.Name, func(t *testing.T) {
			t.Parallel()
			j := startJob(t, path, 3, "")
			sh(t, j, `head -c 3000000 /dev/urandom > $HOME/data; : > $M0/all/empty
				for name in zeroed put copied pulled broadcast punched; do cp $HOME/data $M0/all/$name; done`)
			j.PEs[1].Kill()
			must(t, j.PEs[1].Start())
			must(t, j.AwaitAll())
			sh(t, j, `data=$HOME/data; cat $M1/all/empty; touch $M1/all/put; same "3000000 3000000" $(stat -c %s $M0/all/put $M1/all/put)
				lost() {
					for file in $M0/pe/1/$1 $M1/self/$1 $M1/all/$1; do fails "Input/output" cat $file; done
					for line in "add pe/1/$1 0 1" "wait pe/1/$1 0 eq 0" "copy pe/1/$1 0 pe/2/heap 0 8"; do
						fails "lost when its PE restarted" ctl $M0 $line; fails "lost when its PE restarted" ctl $M1 $line
					done
				}
				lost zeroed; fails "Input/output" cat $M1/ptr/self/zeroed; is $M1 '[.segments[] | select(.lost)] | length' 6
				ctl $M0 alloc zeroed 3000000; put $M0/pe/1/zeroed x; lost zeroed
				ctl $M1 alloc zeroed 3000000; cmp -n 3000000 /dev/zero $M2/pe/1/zeroed; cmp $data $M2/self/zeroed

				head -c 2999999 $data > $M2/pe/1/put; lost put
				dd if=$data of=$M1/self/put bs=1 skip=2999999 seek=2999999 conv=notrunc status=none
				cp $M0/self/copied $M0/pe/1/copied
				ctl $M1 copy pe/2/pulled 0 self/pulled 0 3000000
				dd if=$data of=$M2/all/broadcast bs=1M conv=notrunc status=none
				for name in put copied pulled broadcast; do cmp $data $M1/self/$name; cmp $data $M0/pe/1/$name; done
				fallocate -p -l 3000000 $M0/pe/1/punched; cmp -n 3000000 /dev/zero $M1/ptr/self/punched
				is $M1 '[.segments[] | select(.lost)] | length' 0`)
		})
	}
}

func TestAWaitingCreateBlocksNobodyAndCanBeKilled(t *testing.T) {
	t.Parallel()
	j := newJob(t, shmPath, 3, "")
	must(t, j.PEs[0].Start())
	awaitState(t, j.PEs[0], 1, keyxchg.Absent)
	created := make(chan error, 1)
	go func() {
		_, err := prepared(j.Script(`cd $M0/all; : > $HOME/began; truncate -s 8 early; test -e $M0/all/early; same $M0/all $(/bin/pwd -P)`), shmPath).Run()
		created <- err
	}()
	sh(t, j, `eventually test -e $HOME/began; sleep 0.5
		within 1000 ls $M0/all; within 1000 stat $M0/all/heap
		killed() { touch $M0/all/never & sleep 0.2; kill -9 $!; wait $! || :; }; within 1000 killed`)
	must(t, j.PEs[1].Start())
	must(t, <-created)
	sh(t, j, `within 1000 ctl $M1 alloc late 8; put $M0/self/early x`) // PE 2 is still absent.
	must(t, j.PEs[2].Start())
	must(t, j.AwaitAll())
	sh(t, j, `same "early heap late" $(ls $M2/all); cmp -n 8 /dev/zero $M2/self/early`)
}

func TestAStoppedPEDelaysChangesOnce(t *testing.T) {
	t.Parallel()
	j := startJob(t, tcpPath, 3, "")
	awaitVoters(t, j.PEs[0], 3)
	sh(t, j, `ctl $M0 alloc x 8; test -e $M2/all/x; kill -STOP %d
		within 2500 rm $M1/all/x; within 500 ctl $M1 alloc y 8
		kill -CONT %[1]d; absent $M2/all/x; test -e $M2/all/y`, j.PEs[2].Pid())
}
