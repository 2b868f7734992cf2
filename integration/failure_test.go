package integration

import (
	"fmt"
	"syscall"
	"testing"

	"shmemfs/fs"
	"shmemfs/integration/cluster"
	"shmemfs/keyxchg"
)

func timeoutFor(path cluster.Path) string { return fmt.Sprintf("timeout=%d", 1+slowdown(path)) }

func awaitState(t *testing.T, observer *cluster.PE, pe int, state keyxchg.State) (found fs.Status) {
	t.Helper()
	must(t, observer.Await(func(s fs.Status) bool {
		found = s
		return s.PEs[pe].State == state
	}))
	return found
}

// changeWithOneLost checks a change to all/ in a job of three PEs that has lost a voter.
func changeWithOneLost(path cluster.Path) string {
	if path.Hosts == 2 {
		return `within 1000 fails "Host is down" touch $M2/all/new`
	}
	return `touch $M2/all/new; rm $M2/all/new`
}

func TestFailureOfAKilledPE(t *testing.T) {
	overEveryPathAtOnce(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 3, "")
		before := awaitState(t, j.PEs[2], 1, keyxchg.Up).PEs[1].Incarnation
		sh(t, j, `echo alloc x 4096 > $M0/ctl; put $M0/pe/1/heap old; put $M2/pe/0/x kept
			exec 5<> $M0/pe/1/heap 6<> $M1/pe/0/heap; flock 6
			fails "PE 1" ctl $M0 barrier & track
			fails "PE 1" ctl $M2 wait pe/1/heap 8 eq 1 & track
			flock $M2/pe/0/heap true & track
			sleep 0.$((SLOWDOWN > 2 ? 9 : 2)); kill -9 %d; within 2000 wait_all
			within 1000 fails "Host is down" cat $M0/pe/1/heap
			fails "Host is down" put $M2/pe/1/heap x
			fails "PE 1 on .* is down" ctl $M2 barrier
			%s
			ls -lR $M0/ > /dev/null; is $M2 '.pes[1].state' down
			same kept $(head -c 4 $M2/pe/0/x)
			echo barrier pes=0,2 > $M0/ctl & track; echo barrier pes=0,2 > $M2/ctl; wait_all`, j.PEs[1].Pid(), changeWithOneLost(path))
		j.PEs[1].Kill()

		must(t, j.PEs[1].Start()) // over its dead mount
		must(t, j.AwaitAll())
		if after := awaitState(t, j.PEs[2], 1, keyxchg.Up).PEs[1].Incarnation; after <= before {
			t.Errorf("the incarnation went from %d to %d", before, after)
		}
		sh(t, j, `cmp -n 3 /dev/zero $M0/pe/1/heap
			same 4096 $(stat -c %s $M1/all/x); fails "Input/output" cat $M0/pe/1/x; fails "Input/output" cat $M1/all/x
			fails "restarted" ctl $M2 fetch pe/1/x 0
			fails "exists with 4096 bytes" ctl $M1 alloc x 8192
			truncate -s 4096 $M1/all/x
			same kept $(head -c 4 $M1/pe/0/x); cmp -n 4096 /dev/zero $M2/pe/1/x
			on_every_pe shmemfs ctl barrier`)
	})
}

func TestFailureOfAStoppedPE(t *testing.T) {
	overEveryPathAtOnce(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 3, timeoutFor(path))
		sh(t, j, `put $M0/pe/1/heap mine; on_every_pe shmemfs ctl barrier
			python3 $SUITE/stopped_peer.py %d %d`, j.PEs[1].Pid(), j.PEs[0].Pid())
		must(t, j.AwaitAll())
		sh(t, j, `same mine $(head -c 4 $M2/pe/1/heap); on_every_pe shmemfs ctl barrier; touch $M1/all/new`)

		j.PEs[1].Signal(syscall.SIGSTOP)
		sh(t, j, `within 1000 fusermount3 -u $M0`)
		must(t, j.PEs[0].Wait())
	})
}

func TestFailureOfPE0(t *testing.T) {
	overEveryPathAtOnce(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 3, timeoutFor(path))
		sh(t, j, `echo alloc x 4096 > $M1/ctl; on_every_pe shmemfs ctl barrier`)
		whileAway := `put $M1/pe/2/x kept; same kept $(head -c 4 $M2/self/x)
			ctl $M2 add pe/1/heap 0 1
			{ flock 8; not flock -n $M2/self/x true; } 8< $M1/pe/2/x
			fails "PE 0" ctl $M2 barrier; ` + changeWithOneLost(path)
		j.PEs[0].Signal(syscall.SIGSTOP)
		awaitState(t, j.PEs[1], 0, keyxchg.Down)
		awaitState(t, j.PEs[2], 0, keyxchg.Down)
		sh(t, j, "%s", whileAway)
		j.PEs[0].Signal(syscall.SIGCONT)
		must(t, j.AwaitAll())
		sh(t, j, `eventually on_every_pe shmemfs ctl barrier`)

		j.PEs[0].Kill()
		awaitState(t, j.PEs[1], 0, keyxchg.Down)
		awaitState(t, j.PEs[2], 0, keyxchg.Down)
		sh(t, j, "%s", whileAway)
		must(t, j.PEs[0].Start())
		must(t, j.AwaitAll())
		sh(t, j, `on_every_pe shmemfs ctl barrier; same 2 $(ctl $M0 fetch pe/1/heap 0)
			same kept $(head -c 4 $M0/pe/2/x); fails "Input/output" cat $M0/all/x; ctl $M0 alloc x 4096; cmp -n 4096 /dev/zero $M0/all/x
			rm $M0/all/x; absent $M2/all/x`)
	})
}

func TestFailureLeavesOldDescriptorsStale(t *testing.T) {
	overEveryPathAtOnce(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 2, "")
		opened := make(chan error, 1)
		go func() {
			_, err := prepared(j.Script(`exec 5> $M0/pe/1/heap; : > $HOME/opened; eventually test -e $HOME/restarted
				fails "Stale file handle" bash -c 'echo x >&5'`), path).Run()
			opened <- err
		}()
		sh(t, j, `eventually test -e $HOME/opened; fusermount3 -u $M1`)
		must(t, j.PEs[1].Wait())
		awaitState(t, j.PEs[0], 1, keyxchg.Down)
		must(t, j.PEs[1].Start())
		must(t, j.AwaitAll())
		sh(t, j, `: > $HOME/restarted`)
		must(t, <-opened)
	})
}

func TestAnAbsentPEIsWaitedFor(t *testing.T) {
	j := newJob(t, shmPath, 2, "timeout=1")
	must(t, j.PEs[0].Start())
	awaitState(t, j.PEs[0], 1, keyxchg.Absent)
	sh(t, j, `within 1000 ls -lR $M0/ > /dev/null
		fails "Host is down" cat $M0/pe/1/heap & track
		fails "PE 1 has not joined" ctl $M0 barrier & track
		fails "Host is down" touch $M0/all/x
		wait_all; (put $M0/pe/1/heap early) > /dev/null 2>&1 &`)
	must(t, j.PEs[1].Start())
	sh(t, j, `echo early > want; eventually cmp -sn 5 want $M1/self/heap`)
}

// TestADeathDuringAChangeLeavesAgreement kills each kind of PE in the tree while changes stream through it.
func TestADeathDuringAChangeLeavesAgreement(t *testing.T) {
	for round := range 12 {
		j := startJob(t, shmPath, 7, "")
		victim := []int{0, 0, 1, 6}[round%4]
		sh(t, j, `for n in {1..3000}; do echo "alloc s$n 8"; ((n %% 3)) || echo "free s$((n - 1))"; done > lines
			cat lines > $M2/ctl 2> /dev/null &
			eventually test -e $M2/all/s%d; kill -9 %d; wait || :
			agree() {
				ls $M2/all > names && grep -q '^s[0-9]' names || return
				for m in $MOUNTS; do [[ $m == $M%d ]] || ls $m/all | cmp names || return; done
			}
			eventually agree; sleep 0.1; agree`, 3*round+1, j.PEs[victim].Pid(), victim)
		j.PEs[victim].Kill()
		must(t, j.Stop())
	}
}

func TestFailureLosesLocks(t *testing.T) {
	path := networkPath()
	sh(t, startJob(t, path, 2, timeoutFor(path)), "python3 $SUITE/lost_locks.py")
}

func TestAHalfReducedBufferIsRefused(t *testing.T) {
	sh(t, startJob(t, tcpPath, 3, "size=64m,timeout=1"), "python3 $SUITE/spoiled_reduce.py")
}

// TestATimedOutLineLeavesThePEWorking is for TCP, where a get cannot finish while the peer's daemon is paused.
func TestATimedOutLineLeavesThePEWorking(t *testing.T) {
	sh(t, startJob(t, tcpPath, 2, ""), "python3 $SUITE/timed_out_lines.py")
}
