package integration

import (
	"fmt"
	"testing"

	"shmemfs/integration/cluster"
)

func TestMountRefusesWithCauseAndCure(t *testing.T) {
	for _, path := range []cluster.Path{shmPath, userPath} {
		for _, source := range []string{"job", "localhost/job"} {
			t.Run(path.Name+"/"+source, func(t *testing.T) {
				shell(t, path, "source="+source+`
					shmemfs mount $source a -o npes=3,size=1m; shmemfs mount $source c -o npes=3,size=1m,pe=2
					refused() { fails "$2" shmemfs mount $source b -o npes=3,size=1m,pe=1,$3; same $1 $status; same 2 $(mounts_here | wc -l); }
					refused 32 "size=2097152 but PE 0 has size=1048576" size=2m
					refused 32 "npes=4 but PE 0 has npes=3" npes=4
					refused 1 "pe=3 is out of range for npes=3" pe=3
					refused 32 "pe=2 is taken by a live mount" pe=2
					refused 32 "pe=0 is taken by a live mount" pe=0
					refused 1 'unknown option "sise": did you mean "size"' sise=1
					refused 1 'transport=udp: it must be' transport=udp
					refused 32 'size=1099511627776000 .* more than the [0-9]+ bytes' size=1000t
					refused 32 'transport=verbs: ' transport=verbs
					same 600 $(stat -c %a $XDG_CONFIG_HOME/shmemfs/key)
					shmemfs keygen other > /dev/null; sum=$(cksum < other)
					fails "exists" shmemfs keygen other; same "$sum" $(cksum < other)
					refused 32 "different keys: copy the key file from PE 0's host to $PWD/other" key=other
					refused 32 "does not exist" key=missing
					chmod 640 other; refused 32 "chmod 600" key=other
					refused 32 "same size" size=2m,backing=made; absent made
					fails "already a mount" shmemfs mount another a
					fails "not a directory" shmemfs mount another missing
					fails "did not answer .* pe=0" shmemfs mount 127.0.0.1:9/another b -o pe=1,npes=2,timeout=200ms
					fails "must run on 198.18.7.7" shmemfs mount 198.18.7.7/another b
					fails "not a shmemfs mount" shmemfs status -d b
					unmount_all; eventually nothing_left`)
			})
		}
	}
}

func TestMountSizes(t *testing.T) {
	shell(t, shmPath, `sized() { shmemfs mount job a "${@:2}"; same $1 $(stat -c %s a/self/heap); umount a; eventually nothing_left; }
		sized 268435456
		sized 20971520 -o size=20m; sized 3250586 -o size=3.1M; sized 524288 -o size=.5m; sized 0 -o size=0
		export SHMEM_SYMMETRIC_SIZE=1k; sized 1024
		printf '\xef\xbb\xbf# mine\r\nSIZE = 2k' > conf; export SHMEMFS_CONFIG=conf; sized 2048
		export SHMEMFS_SIZE=3k; sized 3072
		sized 4096 --size 4k
		echo 'sizee = 1k' > conf; fails 'conf: unknown option "sizee"' shmemfs mount job a

		mount -t tmpfs -o size=64k tmpfs /dev/shm; trap 'umount /dev/shm; unmount_all' EXIT
		SHMEMFS_CONFIG= shmemfs mount job a -o size=8m; head -c 8M /dev/urandom > a/self/heap`)
}

func TestMountRefusesMoreThanTheCgroupHolds(t *testing.T) {
	shell(t, shmPath, `if [[ -d /sys/fs/cgroup/memory ]]; then
			group=/sys/fs/cgroup/memory$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)/shmemfs-$RANDOM limit=memory.limit_in_bytes
		else
			group=/sys/fs/cgroup/shmemfs-$RANDOM limit=memory.max
		fi
		mkdir $group; trap 'eventually rmdir $group' EXIT; echo 200M > $group/$limit
		limited() { bash -c 'echo $$ > $0/cgroup.procs; exec "$@"' $group "$@"; }
		fails "size=268435456 .* 209715200 bytes .* cgroup" limited shmemfs mount job a
		fails "No space left" limited shmemfs run -n 2 -o size=1m -- bash -c 'head -c 150M /dev/zero > $SHMEMFS_DIR/all/x$SHMEMFS_PE'`)
}

func TestMountHelper(t *testing.T) {
	shell(t, shmPath, `ln -sf $WORK/bin/shmemfs /usr/sbin/mount.shmemfs; ln -sf $WORK/bin/shmemfs /usr/bin/shmemfs
		trap 'unmount_all; rm /usr/sbin/mount.shmemfs /usr/bin/shmemfs' EXIT
		shmemfs keygen key > /dev/null; options=npes=3,size=1m,key=$PWD/key
		mount -f -t shmemfs 127.0.0.1/demo a -o $options; nothing_left
		fails 'did you mean' mount -t shmemfs 127.0.0.1/demo a -o npe=2; same 1 $status
		fails 'did not answer' mount -t shmemfs 127.0.0.1/demo a -o $options,pe=1,timeout=100ms; same 32 $status
		mount -s -t shmemfs 127.0.0.1/demo a -o $options,pe=0,unheard_of
		mount -t fuse.shmemfs 127.0.0.1/demo b -o $options,pe=1
		echo "127.0.0.1/demo $PWD/c shmemfs _netdev,nofail,noatime,x-systemd.automount,$options,pe=2 0 0" > fstab
		mount -a -T fstab; mount -a -T fstab
		same "127.0.0.1/demo fuse.shmemfs" $(findmnt -n -o SOURCE,FSTYPE c)
		put b/pe/2/heap hello; same hello $(head -c 5 a/pe/2/heap)

		pid=$(field a .daemon.pid); umount a; eventually gone $pid
		pid=$(field b .daemon.pid); exec 5< b/self/heap; kill $pid; eventually gone $pid; same $PWD/c $(mounts_here)
		pid=$(field c .daemon.pid); kill -9 $pid; eventually gone $pid
		fails "has died" shmemfs status -d c
		mount -t shmemfs status c; same 1 $(mounts_here | wc -l); is c .job status
		umount c; mount -t fuse.shmemfs serve c; is c .job serve`)
}

func TestMountInTheBackground(t *testing.T) {
	shell(t, shmPath, `within 1000 shmemfs mount 127.0.0.1/job b -o pe=1,npes=2,size=1m,bg,timeout=200ms,log=log%p
		is b '.pes[0].state' absent; put b/self/heap early; sleep 0.5
		shmemfs mount 127.0.0.1/job a -o npes=2,size=1m
		eventually is a '.pes[1].state' up; same early $(head -c 5 a/pe/1/heap)
		eventually grep -q 'msg=joined' log1`)
}

func TestMountLogsToSyslog(t *testing.T) {
	shell(t, shmPath, `unshare -m bash -ec 'mkdir dev; mount -t tmpfs tmpfs dev; cp -a /dev/{fuse,null} dev; mount --move dev /dev
		socat -u UNIX-RECV:/dev/log CREATE:heard & until [[ -S /dev/log ]]; do sleep 0.01; done
		shmemfs mount "a job" a -o size=1m; until grep -q "shmemfs.*joined.*job=\"a job\"" heard; do sleep 0.01; done; umount a; kill $!'`)
}

func TestMountPermissions(t *testing.T) {
	shell(t, shmPath, `chmod 755 .; as() { setpriv --reuid=$1 --regid=$2 --clear-groups bash -c "$3"; }
		shmemfs mount one a -o size=1m,allow_other,uid=1001,gid=2001,mode=640
		as 1001 1 'echo hi > a/self/heap; echo set self/heap 8 1 > a/ctl; echo x > a/all/mine'
		same hi $(as 5 2001 'head -n1 a/self/heap')
		for forbidden in 'echo no > a/self/heap' 'echo barrier > a/ctl' 'rm -f a/all/mine' 'cat a/ptr/self/heap'; do fails denied as 5 2001 "$forbidden"; done
		fails denied as 5 5 'cat a/self/heap'
		shmemfs mount two b -o size=1m,allow_other; as 5 5 'echo hi > b/self/heap'

		shmemfs mount three c -o size=1m,ro
		cmp -n 100 /dev/zero c/self/heap
		for name in self/heap ctl all/new; do fails "Read-only" put c/$name x; done
		absent c/ptr/self/heap
		fails "denied" python3 -c 'import mmap; file = open("c/self/heap"); mmap.mmap(file.fileno(), 0)'`)
}

func TestBacking(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			shell(t, shmPath, "options=npes=2,backing=heap%p,transport="+transport+`
				both() { shmemfs mount job a -o $options,$1; shmemfs mount job b -o $options,pe=1,$1; }
				head -c 1000001 /dev/urandom > data
				both size=1000001; cp data a/pe/1/heap; cmp data heap1
				same 600 $(stat -c %a heap0); (($(stat -c %b heap0) * 512 >= 1000001))
				: > a/pe/1/heap; fallocate -p -l 8192 a/pe/0/heap; (($(stat -c %b heap0) * 512 >= 1000001))
				unmount_all; eventually nothing_left; cmp data heap1

				both size=4k 2> said; grep -q 'has 1000001 bytes' said; cmp data a/pe/1/heap
				truncate -s 4096 heap1
				for m in a b; do
					for line in 'add pe/1/heap 64k 1' 'copy pe/1/heap 64k self/heap 0 64k' 'copy pe/0/heap 0 pe/1/heap 64k 8'; do fails error ctl $m $line; done
					fails "Input/output|Host is down" cat $m/pe/1/heap
					fails "Input/output|Host is down" cp data $m/pe/1/heap
				done
				truncate -s 1000001 heap1; eventually cp data a/pe/1/heap; cmp data heap1`)
		})
	}
}

func TestMemoryThatCannotBeHadIsRefused(t *testing.T) {
	shell(t, shmPath, `mount -t tmpfs -o size=1m tmpfs c; trap 'umount c' EXIT
		refused() { fails "$1" shmemfs mount job a -o $2; same 32 $status; eventually nothing_left; same "" $(ls c); }
		refused "cannot reserve 8388608 bytes .* 1048576 free" size=8m,backing=c/heap
		refused "needs [0-9]+ huge pages .* vm.nr_hugepages" size=$(($(awk '/HugePages_Free/ { print $2 }' /proc/meminfo) * 2 + 2))m,hugepages=reserved
		refused "no transparent huge pages" size=4k,hugepages=transparent
		refused "ipcs -m" backing=sysv:12345
		refused "no such node" numa=99`)
}

// TestVerbsWithHugePagesAndNUMA runs in the guest, whose kernel settings are free to change.
func TestVerbsWithHugePagesAndNUMA(t *testing.T) {
	inGuest(t, func() {
		shell(t, verbsPath(), `echo 24 > /proc/sys/vm/nr_hugepages
			mount -t hugetlbfs none c; head -c 4M /dev/urandom > data
			for memory in hugepages=reserved hugepages=transparent backing=c/heap%p; do
				for transport in shm verbs; do
					shmemfs mount job a -o npes=2,size=4m,numa=0,transport=$transport,$memory
					shmemfs mount job b -o npes=2,size=4m,numa=0,transport=$transport,$memory,pe=1
					cp data a/pe/1/heap; cmp data b/self/heap; cmp data a/pe/1/heap
					fallocate -p -l 4M a/pe/1/heap; cmp -n 4M /dev/zero a/pe/1/heap
					[[ $memory == backing* ]] || is a .details.hugepages "${memory#*=}: 4194304 of 4194304 bytes"
					grep -q 'prefer:0 .*heap' /proc/$(field a .daemon.pid)/numa_maps || [[ $memory == backing* ]]
					unmount_all; eventually nothing_left
				done
			done; umount c
			echo deny > /sys/kernel/mm/transparent_hugepage/shmem_enabled
			fails 'echo advise' shmemfs mount job a -o size=4m,hugepages=transparent
			echo never > /sys/kernel/mm/transparent_hugepage/shmem_enabled`)
	})
}

func TestOpenSHMEMProgramsHeapCanBeMounted(t *testing.T) {
	if output := shell(t, shmPath, openMPI+"$EXAMPLES/openshmem/peek.sh"); output != "PE 0 stored 42\nPE 1 stored 43\nboth were released" {
		t.Errorf("it printed:\n%s", output)
	}
}

func TestWatching(t *testing.T) {
	j := newJob(t, tcpPath, 2, "")
	j.PEs[0].Options = fmt.Sprintf("metrics=%s:9744", cluster.HostAddress(0))
	must(t, j.Start())
	sh(t, j, `shmemfs bench -d $M0 --time 10ms > figures
		same 6 $(grep -c '^\[./6\]' figures); grep -q 'PE 0 to PE 1 over tcp' figures; same heap $(ls -A $M1/all)
		(while [[ ! -e stop ]]; do cat $M0/pe/1/heap > /dev/null; done) & track
		shmemfs top -d $M0 -n 1 -i 300ms > rates; : > stop; wait_all
		grep -E '^1 +up +tcp +[1-9][0-9]* +[0-9.]+ [MG]iB +[0-9.]+ us' rates
		touch $M0/all/$'\e[2J'; shmemfs status -d $M0 | not grep -q $'\e'
		python3 -c 'import urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open("http://%s:9744/metrics").read().decode())' > metrics
		grep -E '^shmemfs_bytes_total\{.*op="get",pe="1".*\} [1-9]' metrics; grep -E '^shmemfs_pes\{.*state="up"\} 2' metrics
		same 1 $(ip netns exec host1 ss -Hltn | wc -l)`, cluster.HostAddress(0))
}

func TestAJobOnOneHostListensOnLoopbackOnly(t *testing.T) {
	j := startJob(t, shmPath, 2, "")
	sh(t, j, `ss -Hltnp | grep -E 'pid=(%d|%d),' > sockets; same 2 $(grep -c ' 127.0.0.1:' sockets); same 2 $(wc -l < sockets)`, j.PEs[0].Pid(), j.PEs[1].Pid())
}

func TestTheBinaryNeedsNoRDMALibrary(t *testing.T) {
	must(t, cluster.Static.Build())
	shell(t, shmPath, `ldd $WORK/bin/shmemfs | not grep -E 'verbs|rdmacm|pmix'
		$WORK/static/shmemfs version | grep -F '(protocol 2; shm, tcp)'
		unshare -m bash -ec 'mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1)
			shmemfs mount 127.0.0.1/job a -o size=1m; grep -q "libibverbs.*install" a/status; umount a'
		shmemfs doctor > report; grep -E '^ok +passthrough' report`)
}
