# A program that is told that it has emptied a segment takes the old bytes for zeros.
truncate -s 1M sparse
echo end >>sparse
ctl $M0 alloc named 2m
for name in heap named; do
	head -c 2M /dev/zero | tr '\0' x | dd of=$M0/pe/1/$name bs=1M iflag=fullblock conv=notrunc status=none
	for file in $M0/pe/0/$name $M0/pe/1/$name $M0/all/$name; do
		fails "Invalid argument" truncate -s 0 $file
		fails "Invalid argument" perl -e 'truncate $ARGV[0], 0 or die $!' $file
	done
	same xxx $(head -c 3 $M1/self/$name)
	rsync --inplace --sparse sparse $M0/pe/1/$name
	cmp -n 1048580 sparse $M1/self/$name
done

# After O_TRUNC the gaps are zeroed, so the call can keep its promise.
perl -e 'open F, ">", $ARGV[0] or die $!; syswrite F, "old"; truncate F, 0 or die $!; syswrite F, "new"' $M0/pe/1/heap
cmp -n 6 <(printf '\0\0\0new') $M1/self/heap

ctl $M0 alloc empty 0
truncate -s 0 $M0/all/empty $M0/pe/1/empty
