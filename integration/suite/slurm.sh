# Starts a Slurm of two nodes in this directory, and stops it when the script ends.
state=$PWD/slurm
mkdir -p $state/{save,n1,n2,tmp-n1,tmp-n2}
chmod 755 $PWD
ip address replace 127.0.0.2/8 dev lo
export SLURM_CONF=$state/slurm.conf
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.sock
StateSaveLocation=$state/save
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
TmpFS=$state/tmp-%n
ProctrackType=proctrack/linuxproc
SchedulerParameters=batch_sched_delay=0
NodeName=n[1-2] NodeAddr=127.0.0.1 NodeHostname=localhost Port=17001-17002 CPUs=1
PartitionName=all Nodes=ALL Default=YES
CONF
(umask 077; head -c 128 /dev/urandom >$state/munge.key)
daemon() { "$@" >>$state/log 2>&1 & daemons+=($!); disown; }
trap 'kill ${daemons[@]}; for pid in ${daemons[@]}; do eventually gone $pid; done; unmount_all' EXIT
daemon munged -F -f --socket=$state/munge.sock --key-file=$state/munge.key --pid-file=$state/munge.pid --seed-file=$state/munge.seed
eventually test -S $state/munge.sock
daemon slurmctld -D
daemon slurmd -D -N n1
daemon slurmd -D -N n2
both_idle() { [[ $(sinfo -h -t idle -o %D) == 2 ]]; }
eventually both_idle
