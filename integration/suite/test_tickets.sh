mounts=($MOUNTS) each=$((SHARE > 10 && !SOAK ? 50 : 1250))
for worker in {0..7}; do
	(
		exec 3<>${mounts[worker % 3]}/ctl
		for ((i = 0; i < each; i++)); do
			echo fetch_add pe/0/heap 64 1 >&3
			read -r ticket <&3
			echo $ticket
		done >drawn$worker
	) & track
done
wait_all
sort -n drawn* | cmp - <(seq 0 $((8 * each - 1)))

# dash reads a byte at a time.
same "$((8 * each)) 5" $(dash -c "exec 3<>$M1/ctl; printf 'swap pe/0/heap 64 5\nfetch pe/0/heap 64\n' >&3; read a <&3; read b <&3; echo \$a \$b")
same "5 -2" $(printf 'fetch_add pe/0/heap 64 -7\r\nfetch pe/0/heap 64' | ctl $M1)
same -2 $(ctl $M1 fetch_add $M1/pe/0/heap 64 -1)
fails "error: fetch: OFF: offset 3" ctl $M1 fetch pe/0/heap 3

# A shell closes a duplicate after each piece of a line. Only the last close ends it.
exec 3>$M1/ctl
printf 'set pe/0/heap 0 1' >&3
env printf 2 >&3
printf '3\n' >&3
exec 3>&-
same 123 $(ctl $M0 fetch self/heap 0)
printf 'set pe/0/heap 0 456' >$M1/ctl
same 456 $(ctl $M0 fetch self/heap 0)
(sleep 0.2; echo set pe/0/heap 8 1 >$M2/ctl) & track
printf 'wait pe/0/heap 8 eq 1' >$M1/ctl
same 1 $(ctl $M0 fetch self/heap 8)
wait_all
# Half a number from a writer that was killed must not run.
fails "" bash -ec "exec >$M1/ctl; printf 'set pe/0/heap 0 7'; kill -9 \$\$"
same 137 $status
same 456 $(ctl $M1 fetch pe/0/heap 0)
