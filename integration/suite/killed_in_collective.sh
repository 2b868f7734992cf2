#!/bin/bash
# A command for `run` on four PEs. In the first attempt PE 2 is killed in the middle of a reduce, holding
# a lock, after the team of PEs 0 and 1 has got out of step. Each PE prints what it finds afterwards.
set -eu
cd "$SHMEMFS_DIR"
me=$SHMEMFS_PE
line() { echo "$@" >ctl; }

if [[ -v SHMEMFS_RESTART ]]; then
	echo "restart=$SHMEMFS_RESTART all=$(ls all | xargs) checkpoint=$(<all/checkpoint) flag=$(shmemfs ctl fetch self/heap 0)"
	line barrier
	((me != 0)) || flock -n pe/1/heap true
	((me > 1)) || line barrier again pes=0,1
	line set self/heap 0 $((me + 1))
	line reduce sum i64 self/heap 0 self/heap 8 1
	echo "sum=$(shmemfs ctl fetch self/heap 8)"
	exit
fi

line alloc counters 4k
line set self/heap 0 77
((me != 3)) || echo step-100 >all/checkpoint
line barrier
case $me in
0) line barrier alone pes=0,1 timeout=10ms 2>/dev/null || : ;;
2)
	exec 7<pe/1/heap
	flock 7
	(until grep -q '"line": "reduce' status; do sleep 0.01; done; kill -9 $$) 7<&- &
	line reduce sum i64 self/heap 0 self/heap 8 1
	;;
esac
# The others stay out of that reduce until PE 2 has gone. Only --keep-going lets them get further.
until [[ $(jq '.commands.ended | any(.pe == 2)' status) == true ]]; do sleep 0.01; done
sleep 0.5
flock -w 5 pe/1/heap true
if shmemfs ctl reduce sum i64 self/heap 0 self/heap 8 1 2>/dev/null; then exit 1; fi
barrier=$(shmemfs ctl barrier 2>&1) || :
[[ $barrier == *"the command of PE 2 has ended"* ]]
line barrier pes=0,1,3
echo "finished, and PE 2 left $(shmemfs ctl fetch pe/2/heap 0)"
