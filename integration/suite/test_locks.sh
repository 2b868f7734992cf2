echo 0 >count
for m in $MOUNTS; do
	for ((i = 0; i < (SHARE > 10 ? 3 : 30); i++)); do
		flock $m/pe/1/heap bash -c 'read -r n <count; echo $((n + 1)) >count'
	done & track
done
wait_all
same $((SHARE > 10 ? 9 : 90)) $(<count)

bash -c "exec 9<$M0/pe/1/heap; flock 9; : >held; exec sleep 600" &
holder=$!
eventually test -e held
not flock -n $M2/pe/1/heap true
not flock -s -w 0.1 $M1/self/heap true
flock -n $M2/pe/0/heap true
shmemfs status -d $M2 | grep -E '^pe/1/heap +exclusive flock .* on PE 0' >/dev/null

# First come, first served.
for m in $M2 $M1 $M0; do
	flock $m/pe/1/heap bash -c "echo $m >>order" & track
	sleep 0.$((SLOWDOWN > 2 ? 9 : 2))
done
kill -9 $holder
wait $holder 2>/dev/null || :
wait_all
same "$M2 $M1 $M0" $(<order)

flock -s $M0/pe/1/heap flock -s -n $M2/pe/1/heap true
{ flock 8; not flock -n $M2/all/heap true; } 8<$M1/all/heap
for ((i = 0; i < (SHARE > 10 ? 3 : 100); i++)); do flock -n $M0/pe/1/heap true; done
