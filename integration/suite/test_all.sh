# everywhere FILE NAME: every PE's part must be exactly the file.
everywhere() { for m in $MOUNTS; do cmp $1 $m/self/$2; done; }
head -c 2500001 /dev/urandom >a
head -c 70001 /dev/urandom >b
cat a b >ab
: >empty

cp a $M1/all/x; everywhere a x
cmp a $M0/pe/2/x; cmp a $M2/all/x
cp -p b $M2/all/x; everywhere b x
cat a >$M0/all/x; everywhere a x
{ cat a; cat b; } >$M1/all/.x; everywhere ab .x
cat b >>$M1/all/appended; everywhere b appended
cp $M0/pe/1/x $M0/all/copied; everywhere a copied
tar -cf archive a b; tar -c a b >$M1/all/tar; everywhere archive tar
rsync -a ab $M2/all/; everywhere ab ab
rsync -aI b $M2/all/ab; everywhere b ab
cp b moved; mv moved $M1/all/; everywhere b moved
mv $M1/all/moved $M1/all/x; everywhere b x
touch $M1/all/empty; everywhere empty empty
truncate -s 3000000 sparse; printf middle | dd of=sparse bs=1 seek=1234567 conv=notrunc status=none
cp sparse $M0/all/; everywhere sparse sparse
cp b $M0/all/$'caf\xe9'; everywhere b $'caf\xe9'; rm $M2/all/$'caf\xe9'
same ".x ab appended copied empty heap sparse tar x" $(ls -A $M0/pe/2)

dd if=b of=$M2/all/sparse bs=64k seek=7 oflag=seek_bytes conv=notrunc status=none
dd if=b of=sparse bs=64k seek=7 oflag=seek_bytes conv=notrunc status=none
everywhere sparse sparse
cp b $M1/all/heap
for m in $MOUNTS; do cmp -n 70001 b $m/self/heap; same 8388608 $(stat -c %s $m/all/heap); done

fails "not permitted" rm $M0/all/heap
fails "not permitted" mv $M0/all/x $M0/all/heap
fails "Invalid argument" touch "$M0/all/a b"
fails "exists" truncate -s 5 $M1/all/x
fails "exists" dd if=b of=$M1/all/x conv=excl
fails "No space left" truncate -s 1000T $M1/all/vast
fails "No space left" dd if=b of=$M1/all/vaster bs=1M seek=1000T oflag=seek_bytes conv=notrunc
everywhere b x

# Each PE allocates and at once writes, and nobody's allocation erases another's bytes.
for ((round = 0; round < (SHARE > 10 ? 2 : 30); round++)); do
	on_every_pe bash -ec 'cd $SHMEMFS_DIR; truncate -s 1M all/$0; echo add pe/0/$0 0 1 >ctl' round$round
	same 3 $(ctl $M1 fetch pe/0/round$round 0)
done
rm $M2/all/x
for m in $MOUNTS; do absent $m/pe/1/x; done
