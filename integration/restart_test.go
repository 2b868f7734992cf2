package integration

import (
	"testing"

	"shmemfs/integration/cluster"
)

// survivesAKill defines restarts and keeps_going, which take a command that runs `shmemfs run` on four PEs.
const survivesAKill = `restarts() {
		"$@" -o size=1m --restart 2 $SUITE/killed_in_collective.sh > out 2> err < /dev/null || { cat out err >&2; false; }
		same "4 restart=1 all=checkpoint heap checkpoint=step-100 flag=0 4 sum=10" $(sort out | uniq -c)
		same 1 $(grep -c "the command of PE 2 was killed by SIGKILL; starting all again (restart 1 of 2)" err)
	}
	keeps_going() {
		status=0; "$@" -o size=1m --keep-going $SUITE/killed_in_collective.sh > out 2> err < /dev/null || status=$?
		same "137 3 finished, and PE 2 left 77" $status $(grep finished out | uniq -c) || { cat out err >&2; false; }
		same 1 $(grep -c "the command of PE" err); grep -q "PE 2 was killed by SIGKILL; the others go on" err
	}
	`

func TestRunWhenCommandsEnd(t *testing.T) {
	for name, script := range map[string]string{
		"Restart":   `restarts shmemfs run -n 4; restarts shmemfs run -n 4 --transport=tcp`,
		"KeepGoing": `keeps_going shmemfs run -n 4`,
		"RestartsRunOut": `SHMEMFS_RESTART=9 fails "restart 2 of 2.*PE 1 exited with 12$" run -n 3 --restart 2 bash -c '
				((SHMEMFS_PE == 1)) || exec sleep 4242; echo ${SHMEMFS_RESTART-unset} >> seen; exit $((10 + ${SHMEMFS_RESTART:-0}))'
			same "12 unset 1 2" $status $(< seen)
			fails "^[^;]*not found[^;]*$" run -n 2 --restart 5 no-such-command; same 127 $status
			fails "0 or more" run --restart -1 true; fails "restart keep-going" run --restart 1 --keep-going true`,
		"OnlyFilesAndBackingsStay": `run -n 2 --restart 1 -o backing=$PWD/heap%p bash -ec 'cd $SHMEMFS_DIR
				if [[ -v SHMEMFS_RESTART ]]; then echo $(ls all) $(head -c 4 self/heap) $(cat all/{renamed,shrunk}) $(stat -c %s all/copied); exit; fi
				printf kept > self/heap; truncate -s 1k all/truncated; echo alloc allocated 0 > ctl
				if ((SHMEMFS_PE)); then
					head -c 9M /dev/zero > $HOME/big; cp $HOME/big all/copied; touch all/touched
					printf new > all/draft; mv all/draft all/renamed; /usr/bin/python3 -c "f = open(\"all/shrunk\", \"w\"); f.write(\"short!\"); f.truncate(5); f.close()"
					echo a > all/reused; rm all/reused; echo alloc reused 2 > ctl
				fi
				echo barrier > ctl; exit 1' > out 2> err || { cat err >&2; false; }
			same "copied heap renamed shrunk touched kept newshort 9437184" $(uniq out)`,
		"ARestartEndsDetachedProcesses": `run -n 2 --restart 1 bash -c 'if [[ -v SHMEMFS_RESTART ]]; then exec flock -n $SHMEMFS_DIR/self/heap true; fi
			(setsid flock $SHMEMFS_DIR/self/heap sleep 4242 &); while flock -n $SHMEMFS_DIR/self/heap true; do sleep 0.01; done; echo barrier > $SHMEMFS_DIR/ctl; exit 1'`,
		"ASignalPreventsARestart": `shmemfs run -n 2 -o size=1m --restart 5 bash -c ': > up$SHMEMFS_PE$SHMEMFS_RESTART; exec sleep 4242' 2> err &
			eventually started 2; kill $!; wait $! || status=$?; same "143 up0 up1" $status $(ls up*; cat err)`,
		"ASignalToOnePEReachesTheOthers": `shmemfs run -n 2 -o size=1m bash -c 'echo $PPID > pid$SHMEMFS_PE; : > up$SHMEMFS_PE; ((SHMEMFS_PE)) || exec sleep 4242' &
			eventually started 2; kill $(< pid1); wait $! || status=$?; same 143 $status`,
		"ALostPEIsNotRestarted": `fails "PE 1 .*cannot restart" run -n 3 --restart 3 bash -c 'echo >> starts; echo barrier > $SHMEMFS_DIR/ctl; ((SHMEMFS_PE != 1)) || kill -9 $PPID; sleep 4242'
			same "125 3" $status $(wc -l < starts)`,
		// PE 1 is between PE 0 and PEs 5 and 6 in the job's tree, and it dies when PE 0 can no longer say so.
		"KeepGoingSurvivesLostPEs": `run -n 7 --keep-going bash -ec 'cd $SHMEMFS_DIR; echo barrier > ctl
				case $SHMEMFS_PE in 0) sleep 0.3; kill -9 $PPID;; 1) sleep 0.8; kill -9 $PPID;; *) sleep 1.$SHMEMFS_PE;; esac
				echo barrier pes=2,3,4,5,6 > ctl; echo $SHMEMFS_PE' > out || status=$?
			same "125 2 3 4 5 6" $status $(sort out)`,
		"ACollectiveNeedsACommand": `for prompt in "((SHMEMFS_PE != 1))" "((SHMEMFS_PE == 1))"; do
				run -n 3 --tag bash -c "cd \$SHMEMFS_DIR; echo barrier > ctl; $prompt || sleep 0.3; ((SHMEMFS_PE == 1)) || {
					echo barrier > ctl; echo reduce sum i64 self/heap 0 self/heap 8 1 pes=1,\$SHMEMFS_PE > ctl; echo barrier pes=0,2 > ctl; }" 2> err
				same 4 $(grep -c "write error: Host is down" err); grep -q "the command of PE 1 has ended" err
			done`,
		"ALastBarrierSurvivesTheFirstExit": `for round in {1..5}; do
				same "" $(run -n 8 -o transport=tcp bash -c 'echo reduce sum i64 self/heap 0 self/heap 8 1 > $SHMEMFS_DIR/ctl' 2>&1)
			done`,
		"TheFirstToFailIsNamed": `run -n 3 --restart 5 bash -ec 'cd $SHMEMFS_DIR; case $(((SHMEMFS_PE + ${SHMEMFS_RESTART:-0}) % 3)) in
				0) (sleep 0.1; kill -9 $$) & ;; 2) exec sleep 4242;; esac; echo barrier > ctl' 2> err || status=$?
			same "137 0 2 1 0 2 1" $status $(sed -n 's/.*the command of PE \(.\) was killed by SIGKILL.*/\1/p' err)`,
		"UnreadCausesArePrinted": `causes() { run -n 3 bash -c "cd \$SHMEMFS_DIR; $1; :" 2>&1 | { grep ^shmemfs: || :; }; }
			for script in 'echo barier > ctl; echo barier > ctl' 'printf barier > ctl' 'exec 3<> ctl; echo barier >&3' 'printf "#\nfetch self/heap 0\nbarier\n" > ctl'; do
				causes "$script" > out; same 1 $(wc -l < out); grep -q '^shmemfs: PE .: the ctl line "barier" failed: .*no such verb' out
			done
			same "" $(causes 'exec 3<> ctl; echo barier >&3; read -r cause <&3')
			causes 'printf "\e[2J\xff\n" > ctl' > out; grep -qF '"\x1b[2J\xff"' out; not grep -q $'\e' out
			causes 'for i in {1..99}; do echo verb$i > ctl; done' > out; same 21 $(wc -l < out); grep -q "are not printed" out`,
	} {
		for _, path := range []cluster.Path{shmPath, userPath} {
			if path == shmPath || name == "Restart" || name == "KeepGoingSurvivesLostPEs" {
				t.Run(name+"/"+path.Name, func(t *testing.T) { shell(t, path, runPrelude+survivesAKill+script+"\nclean") })
			}
		}
	}
}
