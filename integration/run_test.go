package integration

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"shmemfs/integration/cluster"
)

const runPrelude = `run() { shmemfs run -o size=1m "$@"; }
		clean() { eventually nothing_left; eventually not pgrep -xf 'sleep 4242'; same "" $(find $TMPDIR -maxdepth 1 -name 'shmemfs-*'); }
		started() { [[ $(ls | grep -c '^up') == $1 ]]; }
		`

func TestRun(t *testing.T) {
	for name, script := range map[string]string{
		"Environment": `same "0 3 0 0 1 3 1 1 2 3 2 2" $(run -n 3 bash -c 'echo $SHMEMFS_PE $SHMEMFS_NPES $SHMEMFS_LOCAL_PE $(< $SHMEMFS_DIR/my_pe)' | sort)
			same 1 $(run printenv SHMEMFS_NPES); not test -e $XDG_CONFIG_HOME`,
		"MemoryOutlivesItsCommand": `same left $(run -n 2 -o transport=tcp bash -c 'cd $SHMEMFS_DIR
			if ((SHMEMFS_PE)); then printf left > self/heap; echo barrier > ctl; else echo barrier > ctl; sleep 0.3; head -c 4 pe/1/heap; fi')`,
		"AFailureStopsTheRest": `within 1500 fails "" run -n 6 bash -c '((SHMEMFS_PE != 5)) || exit 7; timeout 100 sleep 4242 & echo barrier > $SHMEMFS_DIR/ctl'; same 7 $status
			fails "not found" run -n 2 no-such-command; same 127 $status
			fails "" run -n 2 bash -c 'kill -SEGV $$'; same 139 $status
			fails "more than" run -n 3 -o size=100t true; same 125 $status
			fails "" run -n 2 bash -c 'trap "" TERM; ((SHMEMFS_PE)) || { sleep 0.2; exit 3; }; sleep 4242'; same 3 $status`,
		"StrayChildrenAreEnded": `run -n 2 bash -c 'sleep 4242 &'`,
		"LinesStayWhole": `run -n 4 bash -c 'for i in {1..200}; do printf $SHMEMFS_PE; printf " $i "; echo $SHMEMFS_PE; done' > out
			same 800 $(grep -cE '^(.) [0-9]+ \1$' out)
			run -n 2 --tag bash -c 'echo out; printf err >&2' > out 2> err
			same "[0] out [1] out [0] err [1] err" "$(sort out | xargs)" "$(sort err | xargs)"
			same "0:hello 1:" $(echo hello | run -n 2 bash -c 'echo $SHMEMFS_PE:$(cat)' | sort)`,
		"SignalsAreForwarded": `shmemfs run -n 3 bash -c 'trap "echo usr1" USR1; trap "sleep 0.$SHMEMFS_PE; echo term; exit 9" TERM; : > up$SHMEMFS_PE
				while :; do sleep 0.02 & wait $!; done' > out 2> /dev/null &
			eventually started 3; kill -USR1 $!; heard() { [[ $(grep -c usr1 out) == 3 ]]; }; eventually heard
			kill $!; wait $! || status=$?; same 9 $status
			same "term term term usr1 usr1 usr1" $(sort out)`,
		"BeingKilledLeavesNothing": `shmemfs run -n 3 bash -c 'sleep 4242 & : > up$SHMEMFS_PE; cd $SHMEMFS_DIR; echo wait self/heap 0 eq 1 > ctl' &
			eventually started 3; kill -9 $!`,
		"AKilledPELeavesNothing": `fails "PE 1" run -n 3 bash -c '((SHMEMFS_PE != 1)) || { sleep 4242 & kill -9 $PPID; }; sleep 4242'; same 125 $status`,
		"AStoppedPEIsLost":       `fails "PE 1" run -n 2 -o timeout=1s bash -c '((SHMEMFS_PE != 1)) || kill -STOP $PPID; sleep 4242'; same 125 $status`,
		"LostOutputIsAFailure": `full() { "$@" > /dev/full; }; errors_full() { "$@" 2> /dev/full; }
			fails "output is lost.*no space" full run -n 2 echo result; same 125 $status
			fails "output is lost" full run -n 2 printf 'no newline'; same 125 $status
			fails "output is lost" full run --tag bash -c 'echo first; sleep 4242'; same 125 $status
			fails "^kept$" errors_full run -n 2 bash -c '((SHMEMFS_PE)) || { echo kept; printf lost >&2; }'; same 125 $status
			{ run -n 2 yes 2> err || echo $? > status; } | head -1 > out; same "y 141" $(cat out status err)
			nothing_left`,
		"SIGTERMEndsItPromptly": `terminate() { kill $1; status=0; wait $1 || status=$?; }
			mkfifo stalled; exec 5<> stalled
			shmemfs run -o size=1m -n 2 bash -c ': > up$SHMEMFS_PE; trap "seq 100000; exit" TERM; yes' > stalled 2> err &
			eventually started 2; within 6000 terminate $!; grep -q "output was dropped" err; ((status != 0)); rm up*
			shmemfs run -o size=1m -n 2 bash -c ': > up$SHMEMFS_PE; exec yes >&2' 2> stalled &
			eventually started 2; within 4000 terminate $!; same 143 $status; rm up*
			shmemfs run -o size=1m -n 2 bash -c 'setsid bash -c "printf kept; echo \$\$ > up$SHMEMFS_PE; exec sleep 20" & until [[ -s up$SHMEMFS_PE ]]; do sleep 0.01; done' > out &
			eventually started 2; eventually nothing_left; within 1500 terminate $!; kill $(cat up*); same "143 keptkept" $status $(< out); rm up*
			# A reader that is merely slow gets everything.
			shmemfs run -o size=1m -n 2 bash -c 'trap "seq 50000; exit 0" TERM; : > up$SHMEMFS_PE; sleep 4242 & wait' > >(sleep 0.5; wc -l > count) &
			eventually started 2; terminate $!; same 0 $status; eventually test -s count; same 100000 $(< count)`,
		"DescriptorsArePassedOn": `for fds in "3" "4" "3 4 5 6" "9 10 11 12 13 14 15 16 17 18 19 20 21 22 200"; do (
				for fd in $fds; do eval "exec $fd> fd$fd"; done
				run -n 2 bash -c 'for fd; do echo $SHMEMFS_PE >&$fd; done' writer $fds
				for fd in $fds; do same "0 1" $(sort fd$fd); done
				same "$(ls /proc/self/fd)" "$(run ls /proc/self/fd)"
			) done`,
	} {
		for _, path := range []cluster.Path{shmPath, userPath} {
			t.Run(name+"/"+path.Name, func(t *testing.T) { shell(t, path, runPrelude+script+"\nclean") })
		}
	}
}

const openMPI = `export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
	OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl=self,vader OMPI_MCA_memory=^patcher UCX_TLS=self,sm
`

// underLauncher defines check and survives_a_loss, which take a command that starts four tasks.
const underLauncher = `check() {
		"$@" shmemfs run -o size=1m -- $EXAMPLES/work-queue.sh 50 > out < /dev/null
		same "$(seq -s ' ' 0 49)" $(awk '{ print $5 }' out | sort -n)
		same "0/4 1/4 2/4 3/4" $("$@" shmemfs run -o size=1m bash -c 'echo $SHMEMFS_PE/$SHMEMFS_NPES' < /dev/null | sort)
		within 15000 fails "" "$@" shmemfs run -o size=1m bash -c '((SHMEMFS_PE != 2)) || exit 7; sleep 100' < /dev/null; same 7 $status
		eventually nothing_left
	}
	survives_a_loss() {
		"$@" shmemfs run -o size=1m --keep-going bash -ec 'echo barrier > $SHMEMFS_DIR/ctl; sleep 0.2; ((SHMEMFS_PE)) || kill -9 $PPID
			sleep 1.5; echo barrier pes=1,2,3 > $SHMEMFS_DIR/ctl; echo $SHMEMFS_PE' > out 2> err < /dev/null || :
		same "1 2 3" $(grep -x '[0-9]' out | sort); grep -q "PE 0 on .* is lost; the others go on" err
		eventually nothing_left
	}
	`

func TestLaunchers(t *testing.T) {
	must(t, cluster.MakeHosts())
	for name, script := range map[string]string{
		"Hydra": `check mpiexec.hydra -n 4; not test -e $XDG_CONFIG_HOME
			restarts mpiexec.hydra -n 4 shmemfs run; keeps_going mpiexec.hydra -n 4 shmemfs run`,
		"OpenMPI": openMPI + `check mpirun.openmpi -n 4; not test -e $XDG_CONFIG_HOME
			restarts mpirun.openmpi -n 4 shmemfs run; keeps_going mpirun.openmpi -n 4 shmemfs run
			survives_a_loss mpirun.openmpi --mca orte_abort_on_non_zero_status 0 -n 4
			oshcc -o hello -x c - <<< '#include <mpi.h>
				int main() { int n; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &n); MPI_Finalize(); return n != 2; }'
			mpirun.openmpi -n 2 shmemfs run -o size=1m ./hello < /dev/null`,
		// Every host also has the same useless address, as with docker0, and an IPv6 one.
		"HydraAcrossHosts": `for n in 0 1 2; do
				ip -n host$n link add docker0 index 1$n type bridge; ip -n host$n address add 172.17.0.1/16 dev docker0; ip -n host$n link set docker0 up
				ip -n host$n address add fd00::1$n/64 dev eth0 nodad
			done
			trap 'for n in 0 1 2; do ip -n host$n link delete docker0; ip -n host$n address flush to fd00::/64; ip -n host$n address replace 198.18.0.$((n + 1))/24 dev eth0; done' EXIT
			on_a_host='exec nsenter --net=/run/netns/host$((PMI_RANK % 3)) "$@"'
			check mpiexec.hydra -n 4 bash -c "$on_a_host" task
			for n in 0 1 2; do ip -n host$n address delete 198.18.0.$((n + 1))/24 dev eth0; done
			check mpiexec.hydra -n 4 bash -c "$on_a_host" task`,
		"Slurm": `. $SUITE/slurm.sh
			for mpi in pmi2 pmix none; do check srun -O -N 2 -n 4 --mpi=$mpi; done
			restarts srun -O -N 2 -n 4 --mpi=none shmemfs run; keeps_going srun -O -N 2 -n 4 --mpi=pmi2 shmemfs run
			survives_a_loss srun -O -N 2 -n 4 --mpi=none
			sbatch -W -O -N 2 -n 4 -o batch --wrap 'shmemfs run -o size=1m printenv SHMEMFS_NPES'; same 1 $(< batch)
			same "2 2" $(srun -O -n 1 --mpi=pmix mpiexec.hydra -launcher fork -hosts localhost -n 2 shmemfs run -o size=1m printenv SHMEMFS_NPES)`,
		// torchrun only sets these variables. Its master's name is 127.0.1.1 on that host, and its port is busy.
		"TorchVariables": `shmemfs keygen > /dev/null
			torch() {
				local rank pid result=0
				for rank in 0 1 2 3; do
					printf '%s master\n' $( ((rank < 2)) && echo 127.0.1.1 || echo 198.18.0.1) > hosts$rank
					RANK=$rank WORLD_SIZE=4 LOCAL_RANK=$((rank % 2)) LOCAL_WORLD_SIZE=2 MASTER_ADDR=master MASTER_PORT=29500 \
						nsenter --net=/run/netns/host$((rank / 2)) unshare -m bash -c 'mount --bind hosts$RANK /etc/hosts; exec "$@"' task "$@" &
				done
				for pid in $(jobs -p); do wait $pid || result=$?; done
				return $result
			}
			check torch; restarts torch shmemfs run; keeps_going torch shmemfs run
			# Another job has taken the first port.
			port=$(torch shmemfs run -o size=1m bash -c '((SHMEMFS_PE)) || ss -Hltnp | grep "pid=$PPID,"' | grep -oE '\*:[0-9]+')
			shmemfs keygen other > /dev/null; nsenter --net=/run/netns/host0 shmemfs mount localhost:${port#*:}/other a -o size=1m,key=other,listen=::
			same 4 $(torch shmemfs run -o size=1m $EXAMPLES/ring.sh | wc -l)`,
		"KubernetesVariables": `fails "--source" env JOB_COMPLETION_INDEX=0 shmemfs run true; shmemfs keygen > /dev/null
			for n in 1 0; do
				JOB_COMPLETION_INDEX=$n nsenter --net=/run/netns/host$n shmemfs run --source 198.18.0.1/job -o npes=2,size=1m $EXAMPLES/ring.sh >> out & track
			done; wait_all; same 2 $(grep -c hello out)`,
	} {
		t.Run(name, func(t *testing.T) { shell(t, shmPath, underLauncher+survivesAKill+script) })
	}
}

func TestSixteenHostsInAnyOrder(t *testing.T) {
	j := newJob(t, tcpPath, 16, "")
	for _, pe := range rand.New(rand.NewPCG(1, 1)).Perm(16) {
		must(t, j.PEs[pe].Start())
		time.Sleep(20 * time.Millisecond)
	}
	must(t, j.AwaitAll())
	sh(t, j, `on_every_pe bash -ec 'cd $SHMEMFS_DIR; printf "%%02d>%%02d " $(for to in {0..15}; do echo $SHMEMFS_PE $to; done) > self/heap
		echo alltoall self/heap 0 self/heap 4096 6 > ctl
		cmp -i 4096:0 -n 96 self/heap <(printf "%%02d>%%02d " $(for from in {0..15}; do echo $from $SHMEMFS_PE; done))
		[[ $(grep -c "\"transport\": \"tcp\"" status) == %d ]]'`, 15)
}

func TestConnectionsGrowWithTheLogarithm(t *testing.T) {
	j := startJob(t, cluster.Path{Options: "transport=tcp"}, 64, "size=4k")
	sh(t, j, "%s", fmt.Sprintf(`on_every_pe bash -c 'echo barrier > $SHMEMFS_DIR/ctl'
		few() {
			most=$(ss -Htnp state established | sed -n 's/.*pid=\([0-9]*\).*/\1/p' | sort | uniq -c | sort -n | awk 'END { print $1 }')
			((most >= 6 && most <= %d))
		}
		# The leader stands in for parents that join late, and closes those links once they are idle.
		eventually few`, 4*6+5+2)) // a stream for calls and one for data, each way, in each round; the tree; and the other voters
}
