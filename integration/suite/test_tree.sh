same "all ctl my_pe n_pes pe ptr self status" $(ls -A $M1)
same "0 1 2" $(ls $M1/pe)
cmp $M1/my_pe <(echo 1)
cmp $M1/n_pes <(echo 3)
same pe/1 $(readlink $M1/self)
same 1 $(readlink $M1/ptr/self)
same "8388608 600 regular file" $(stat -c '%s %a %F' $M1/pe/2/heap)
same $(stat -c %i $M1/pe/2/heap) $(stat -c %i $M1/pe/2/heap)
same 2 $(stat -c %i $M1/pe/{1,2}/heap | sort -u | wc -l)
(($(date +%s) - $(stat -c %Y $M1/pe/2/heap) <= SLOWDOWN))
for missing in pe/3 pe/01 pe/-1 pe/0/nothing all/nothing; do absent $M1/$missing; done

put $M0/pe/1/heap needle
same "1 3 up up up $TRANSPORT" $(field $M1 '.my_pe, .n_pes, .pes[].state') $(field $M0 '.pes[1].transport')
is $M0 '[.job, .pes[1].host, .pes[1].reason] | all(length > 0)' true
if ((UID != 0)) || [[ $(uname -r) == 6.1.* ]]; then is $M0 .passthrough false; else is $M0 .passthrough true; fi
shmemfs status -d $M0 | grep -E "^1 .* up +$TRANSPORT" >/dev/null

# Reading everything changes nothing, and does not wait for a script.
echo barrier >$M0/ctl & track
same "$M0/pe/1/heap" $(grep -rlF needle $M0)
tar -C $M0 -cf - . | tar -t >listed
grep -q '^./pe/2/heap$' listed
du -s $M0 >/dev/null
ls -lR $M0 >/dev/null
df $M0 >/dev/null
echo barrier >$M1/ctl & track
echo barrier >$M2/ctl
wait_all

fails "not permitted" touch $M0/pe/1/new
fails "not permitted" rm $M0/pe/1/heap
fails "not permitted" mkdir $M0/all/dir
fails "not permitted" mv $M0/pe/1/heap $M0/pe/1/other
fails "denied" put $M0/my_pe 5
if ((UID == 0)); then fails denied setpriv --reuid=1 ls $M0/; fi
