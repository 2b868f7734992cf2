package integration

import (
	"testing"

	"shmemfs/integration/cluster"
)

// TestStatusFromAnotherTerminal must not run beside another test, whose mounts would be the same user's.
func TestStatusFromAnotherTerminal(t *testing.T) {
	const script = `shows() { shmemfs status > shown; for pattern; do grep -qE "$pattern" shown || { cat shown >&2; return 1; }; done; }
		fails "no shmemfs mount" shmemfs status
		cat > job <<-'SCRIPT'
			cd $SHMEMFS_DIR
			case $SHMEMFS_PE in
			0) exec 3> ctl 4< pe/2/heap; flock 4; printf 'add self/heap 0 <b>é' >&3; echo barrier pes=0,1 > ctl; echo wait pe/1/heap 64 eq 1 > ctl;;
			1) echo barrier pes=0,1 > ctl; flock pe/2/heap true;;
			2) echo barier > ctl; echo barier > ctl; printf '\e[2J\n' > ctl; echo barrier pes=1,2 > ctl;;
			3) exit 3;;
			esac
		SCRIPT
		shmemfs run -n 4 -o size=1m --keep-going bash job 2> err & job=$!
		eventually shows '^run-\w+ +3 +/.*shmemfs-3-' '^PE 3 +it exited with 3$' '^wait pe/1/heap 64 eq 1 +pid [0-9]+ on PE 0 .* [0-9]+s$' \
			'^pe/2/heap +exclusive flock .* held by pid [0-9]+ on PE 0' '^pe/2/heap +exclusive flock .* awaited by pid [0-9]+ on PE 1' \
			'^add self/heap 0 <b>é +pid [0-9]+ on PE 0' '^barier +pid [0-9]+ on PE 2 .* 2 .*no such verb' '^"\\x1b\[2J" +pid' '^barrier +2 +PE 1$'
		not grep -q $'\e' shown
		pid=$(sed -n 's/^wait .* pid \([0-9]*\) .*/\1/p' shown); same "bash job" $(ps -o args= $pid)
		for command in "ctl barrier" top bench "status --json"; do fails "4 mounts: name one with -d" shmemfs $command; done

		shmemfs mount other a -o size=1m
		shows '^other +0 +/' 'status -d MOUNT'; not grep -q BLOCKED shown
		daemon=$(field a .daemon.pid); kill -STOP $daemon; shows '^other +- .*does not answer' || { kill -CONT $daemon; false; }; kill -CONT $daemon
		kill $job; wait $job || :

		same 0 $(shmemfs ctl fetch_add self/heap 0 5); same 5 $(ctl a fetch self/heap 0)
		shmemfs top -n 1 -i 10ms > out; grep -q "job other" out
		shmemfs bench --time 1ms > out; grep -q fetch_add out
		shows '^job +other$'; not grep -qE 'MOUNT|LINE|COMMAND' shown
		same "[] [] [] [] null" $(shmemfs status --json | jq -c '.blocked_lines, .unfinished_lines, .failed_lines, .lock_waiters, .commands')`
	for _, path := range []cluster.Path{shmPath, userPath} {
		t.Run(path.Name, func(t *testing.T) { shell(t, path, script) })
	}
}
