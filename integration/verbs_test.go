package integration

import (
	"syscall"
	"testing"

	"shmemfs/integration/cluster"
)

// inGuest runs a test that needs Soft-RoCE. On the host, TestVM starts the guest that runs it.
func inGuest(t *testing.T, test func()) {
	if *inVM == "" {
		t.Skip("TestVM runs this in a guest")
	}
	test()
}

// sent reads the bytes that a link of the veth pair has sent.
const sent = `sent() { cat /sys/class/net/$1/statistics/tx_bytes; }; `

func TestVerbsConforms(t *testing.T) {
	inGuest(t, func() { shell(t, verbsPath(), "$WORK/rdma.test") })
}

func TestVerbsIsOneSided(t *testing.T) {
	inGuest(t, func() {
		j := startJob(t, verbsPath(), 2, "")
		sh(t, j, sent+`head -c 4M /dev/urandom > $HOME/data
			before=$(sent rdma0); cp $HOME/data $M0/pe/1/heap
			(($(sent rdma0) - before >= 4 << 20))`)
		j.PEs[1].Signal(syscall.SIGSTOP)
		sh(t, j, sent+`eventually grep -q 'State:.T' /proc/%d/status
			before=$(sent rdma1); cmp -n 4M $HOME/data $M0/pe/1/heap
			(($(sent rdma1) - before >= 4 << 20))`, j.PEs[1].Pid())
	})
}

func TestVerbsStripesOverRails(t *testing.T) {
	inGuest(t, func() {
		j := newJob(t, verbsPath(), 2, "")
		j.PEs[0].Options, j.PEs[1].Options = "device=rxe0+rxe1", "device=rxe1+rxe0"
		must(t, j.Start())
		sh(t, j, sent+`head -c 8M /dev/urandom > data
			a=$(sent rdma0) b=$(sent rdma1); cp data $M0/pe/1/heap
			(($(sent rdma0) - a >= 4 << 20 && $(sent rdma1) - b >= 4 << 20))
			cmp data $M1/self/heap; cmp data $M0/pe/1/heap
			is $M0 '.pes[1].reason' rxe0:1+rxe1:1`)
	})
}

func TestTwoCPUsAndVerbsLoseNoAdds(t *testing.T) {
	inGuest(t, func() {
		j := newJob(t, verbsPath(), 3, "")
		j.PEs[0].Options += ",transport=shm+verbs"
		j.PEs[2].Options += ",transport=shm+verbs"
		must(t, j.Start())
		sh(t, j, `same 2 $(nproc)
			yes 'add pe/0/heap 0 1' | head -n 2000 > lines || :
			for m in $MOUNTS; do
				(for ((n = 0; n == 0 || SECONDS < 6; n++)); do cat lines; done > $m/ctl; echo $n >> rounds) & track
			done; wait_all
			same $((2000 * ($(paste -sd+ rounds)))) $(ctl $M0 fetch self/heap 0)
			same "verbs shm" $(field $M1 '.pes[0].transport') $(field $M2 '.pes[0].transport')`)
	})
}

func TestVerbsOutlastsALinkFailure(t *testing.T) {
	inGuest(t, func() {
		sh(t, startJob(t, verbsPath(), 2, ""), `head -c 8M /dev/urandom > data; cp data $M1/self/heap
			cmp data $M0/pe/1/heap
			for outage in 0.2 5; do
				rm -f stop said
				(until [[ -e stop ]]; do cmp data $M0/pe/1/heap >> said 2>&1 || :; done) & track
				sleep 0.5; ip link set rdma1 down; sleep $outage; ip link set rdma1 up
				: > stop; wait_all
				not grep -v 'Host is down' said
				eventually cmp data $M0/pe/1/heap
			done
			grep -q 'Host is down' said
			is $M0 '.pes[1].transport' verbs`)
	})
}

func TestVerbsDevicesAgreeWithIbvDevinfo(t *testing.T) {
	inGuest(t, func() {
		shell(t, verbsPath(), `shmemfs devices --json -o device=rxe1 > ports.json
			same "false true" $(jq '.[].chosen' ports.json)
			for device in rxe0 rxe1; do
				ibv_devinfo -v -d $device > info
				theirs() { awk -v name="$1:" '$1 == name { print $2; exit }' info; }
				ours() { jq -r ".[] | select(.device == \"$device\") | $1" ports.json; }
				same "$(theirs node_guid) $(theirs active_mtu) $(theirs max_mr) $(theirs max_qp) $(($(theirs max_msg_sz)))" \
					$(ours '.guid, .mtu, .limits.max_regions, .limits.max_queue_pairs, .limits.max_message_bytes')
				same "PORT_ACTIVE Ethernet active RoCE" $(theirs state) $(theirs link_layer) $(ours '.state, .link_layer')
				same "$(sed -n 's/.*active_\(width\|speed\):.*(\([0-9]*\))/\2/p' info | xargs)" $(ours '.width_code, .speed_code')
				same "$(sed -n 's/.*GID\[ *\([0-9]*\)\]:\s*\(.*\), \(.*\)/\1 \2 \3/p' info | xargs)" $(ours '.gids[] | .index, .address, .type')
			done
			shmemfs devices > table; grep -E '^\* +rxe0:1 +active' table; grep -E '^\* +rxe0:1 .*192.0.2.1' table
			shmemfs doctor > report; grep -E '^ok +rdma transfer' report`)
	})
}

func TestVerbsExplainsTheMemlockLimit(t *testing.T) {
	inGuest(t, func() {
		shell(t, cluster.Path{AsUser: true}, `ulimit -l 64
			why='must lock 13 MiB .* limit is 64 KiB.*ulimit -l unlimited'
			fails "$why" shmemfs mount 127.0.0.1/job a -o size=8m,transport=verbs
			same 32 $status; eventually nothing_left
			fails "FAIL +memlock +RDMA $why" shmemfs doctor -o size=8m
			shmemfs mount 127.0.0.1/job a -o size=8m,npes=2 2> said
			[[ $(< said) =~ $why ]]
			shmemfs mount 127.0.0.1/job b -o size=8m,npes=2,pe=1,transport=tcp
			put a/pe/1/heap hi
			is a '.pes[1].transport' tcp
			[[ $(field a '.pes[1].reason') =~ $why ]]`)
	})
}

func TestVerbsGivesWayToTCPBetweenSeparateFabrics(t *testing.T) {
	inGuest(t, func() {
		// The peer's port has an address that resolves, on a link that leads nowhere.
		shell(t, verbsPath(), `ip link add far0 type veth peer name far1; ip address add 198.18.9.1/24 dev far0
			ip link set far0 up; ip link set far1 up; rdma link add rxe2 type rxe netdev far0
			shmemfs mount 127.0.0.1/job a -o size=1m,npes=2,transport=verbs+tcp,device=rxe0
			shmemfs mount 127.0.0.1/job b -o size=1m,npes=2,transport=verbs+tcp,device=rxe2,pe=1
			put a/pe/1/heap hi; same hi $(head -c 2 b/self/heap)
			is a '.pes[1].transport' tcp
			field a '.pes[1].reason' | grep 'verbs: .*rxe'
			unmount_all; eventually nothing_left; rdma link delete rxe2; ip link delete far0`)
	})
}
