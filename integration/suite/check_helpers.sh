# Each helper of lib.sh must fail when it should. They run here under `if`, where `set -e` is no help.
rejected() {
	if (eval "$1") >/dev/null 2>&1; then
		echo "this passed: $1" >&2
		return 1
	fi
}

not false
rejected 'not true'
rejected 'not no-such-command'
rejected 'not grep -q word no-such-file'
rejected 'not cat no-such-file'
rejected 'fails "not found" no-such-command'
rejected 'same "" $(ls no-such-file)'
rejected 'within 1000 false'
rejected 'gone null'

true & track
wait_all
rejected 'wait_all'
rejected '(exit 3) & track; sleep 0.1; true & track; wait_all'
rejected 'bash -c "kill -9 \$\$" & track; sleep 0.1; wait_all'
rejected 'true & track; sleep 1 & wait_all'
rejected 'MOUNTS="a b"; on_every_pe bash -c "((SHMEMFS_PE == 1))"'

# A daemon counts as left behind even when its mount has gone.
shmemfs mount job a -o size=1m
absent a/all/nothing
rejected 'absent a/all/heap'
rejected nothing_left
exec 5<a/self/heap
pid=$(field a .daemon.pid)
rejected "gone $pid"
umount --lazy a
rejected nothing_left
exec 5<&-
eventually nothing_left

shmemfs mount job a -o size=1m
pid=$(field a .daemon.pid)
kill -9 $pid
eventually gone $pid
rejected 'absent a/all/nothing'
