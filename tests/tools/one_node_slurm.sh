#!/bin/sh
# A private one-node Slurm, reached over loopback, with all of its state in FOLDER. It runs until it is signalled.
# It needs root, and Debian's slurm-wlm and munge. Clients need SLURM_CONF=FOLDER/slurm.conf.
#
#     tests/tools/one_node_slurm.sh FOLDER CONTROLLER_PORT NODE_PORT
set -eu
folder=$1 node=$(hostname -s) PATH=$PATH:/usr/sbin
mkdir -p "$folder/state" "$folder/spool"
mungekey --create --force --keyfile "$folder/munge.key"
cat > "$folder/slurm.conf" <<EOF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$3
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$folder/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=threads
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 Sockets=1 CoresPerSocket=1 ThreadsPerCore=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
export SLURM_CONF="$folder/slurm.conf"
munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &
daemons=$!
trap 'kill $daemons; wait' EXIT
trap exit INT TERM
until [ -S "$folder/munge.socket" ]; do kill -0 $daemons; sleep 0.1; done
slurmctld -D &
daemons="$daemons $!"
slurmd -D &
daemons="$daemons $!"
wait
