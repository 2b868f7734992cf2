package integration

import (
	"testing"

	"shmemfs/integration/cluster"
)

// TestStrangersGetNothing records a real session, and then tries what someone without the key could.
func TestStrangersGetNothing(t *testing.T) {
	j := newJob(t, cluster.Path{Transport: "tcp", Hosts: 2}, 2, "debug")
	must(t, j.PEs[0].Start())
	awaitState(t, j.PEs[0], 0, "up")
	sh(t, j, `source=%s pid=%d; options=npes=2,pe=1,size=8m,key=$HOME/key; mkdir mine
		put $M0/self/heap the-secret-payload
		python3 $SUITE/stranger.py ${source%%/*} $pid shmemfs mount 127.0.0.1:7001/${source#*/} mine -o $options,listen=198.18.0.254
		same the-secret-payload $(head -c 18 mine/pe/0/heap); umount mine
		shmemfs keygen other > /dev/null
		fails "different keys" shmemfs mount $source mine -o $options,key=other
		fails 'wants job "another"' shmemfs mount ${source%%/*}/another mine -o $options

		secret=$(cut -d: -f2 $HOME/key); same 64 ${#secret}
		not grep -qa $secret $M0/status /proc/$pid/cmdline /proc/$pid/environ - <<< %q
		shmemfs run -n 2 -o size=1m bash -c 'cat /proc/$PPID/{cmdline,environ} /proc/$$/environ $SHMEMFS_DIR/status' > seen
		grep -qa SHMEMFS_PE=1 seen; not grep -qaE "shmemfs-key-v1:[0-9a-f]" seen`,
		j.Source, j.PEs[0].Pid(), j.PEs[0].Log.String())
}

func TestPayloadsAreEncryptedUnlessTurnedOff(t *testing.T) {
	for encrypt, seen := range map[string]string{"on": "not", "off": ""} {
		sh(t, startJob(t, tcpPath, 2, "encrypt="+encrypt), `tcpdump -Z root --immediate-mode -U -i host1 -w capture 2> said &
			eventually grep -q listening said
			printf 'plain-text-%%s' {1..5000} > $M0/pe/1/heap; head -c 50000 $M0/pe/1/heap > /dev/null
			large() { (($(stat -c %%s capture) > 100000)); }; eventually large; kill $!; wait $!
			%s grep -qa plain-text-4000 capture`, seen)
	}
}

func TestRunningOutOfDescriptorsIsSurvived(t *testing.T) {
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 2, "")
		sh(t, j, `prlimit --nofile=64:64 --pid %d
			fails "PE 1.*ulimit -n" ctl $M0 < <(for n in {1..100}; do echo "alloc s$n 4096"; echo "add pe/1/s$n 0 1"; done)
			same "$(ls $M0/all)" "$(ls $M1/all)"
			ctl $M0 add pe/1/s1 0 1 2> /dev/null || :; ctl $M1 add pe/0/s2 0 1 2> /dev/null || :
			rm $M0/all/s*
			eventually cp /etc/passwd $M0/all/again; cmp /etc/passwd $M1/self/again`, j.PEs[1].Pid())
	})
}

func TestNothingLeaks(t *testing.T) {
	for _, path := range []cluster.Path{shmPath, tcpPath, racePath} {
		t.Run(path.Name, func(t *testing.T) {
			j := startJob(t, path, 3, "")
			script := prepared(j.Script("python3 $SUITE/leaks.py"), path)
			script.Limit *= 10
			output, err := script.Run()
			must(t, err)
			t.Log(output)
		})
	}
}

func TestUnmountingDuringIO(t *testing.T) {
	overEveryPath(t, func(t *testing.T, path cluster.Path) {
		j := startJob(t, path, 3, "")
		sh(t, j, `for m in $MOUNTS; do
				cd $m
				for pe in 0 1 2; do
					(while cat pe/$pe/heap > /dev/null && dd if=/dev/zero of=pe/$pe/heap bs=64k count=99 oflag=nonblock status=none; do :; done) &
				done
				(while echo reduce sum i64 self/heap 0 self/heap 0 500000 > ctl; do :; done) &
				(while head -c 3M /dev/zero > all/x$RANDOM; do rm -f all/x* || :; done) &
				echo wait pe/1/heap 0 eq 1 > ctl &
			done 2> /dev/null
			sleep 0.5; (($(jobs -rp | wc -l) >= 15)) # only the three loops that remove each other's files may have ended
			kill %d; sleep 0.05; kill %d %d; wait`, j.PEs[1].Pid(), j.PEs[0].Pid(), j.PEs[2].Pid())
	})
}
