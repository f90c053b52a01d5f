#!/usr/bin/env bash
# Start a one-node Slurm on loopback for the tests. Requires root, and Debian's slurm-wlm and munge.
#   export SLURM_CONF=$(tests/start_slurm.sh)
# To stop it, run scontrol shutdown, and kill the process in munged.pid in the directory of $SLURM_CONF.
set -euo pipefail
state_directory=$(mktemp -d)
chmod 755 "$state_directory"
node=$(hostname -s)

mungekey --create --keyfile "$state_directory/munge.key"
munged --force --key-file "$state_directory/munge.key" --socket "$state_directory/munge.socket" \
    --pid-file "$state_directory/munged.pid" --log-file "$state_directory/munged.log" --seed-file "$state_directory/munged.seed" >&2

cat > "$state_directory/slurm.conf" <<CONF
ClusterName=tests
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state_directory/munge.socket,cred_expire=10
StateSaveLocation=$state_directory/state
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
SlurmctldLogFile=$state_directory/slurmctld.log
SlurmdLogFile=$state_directory/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=tests Nodes=$node Default=YES
CONF
export SLURM_CONF=$state_directory/slurm.conf
mkdir "$state_directory/state" "$state_directory/spool"
slurmctld >&2
slurmd >&2

for _ in $(seq 30); do
    if [ "$(sinfo --noheader --format %t)" = idle ]; then
        echo "$SLURM_CONF"
        exit
    fi
    sleep 1
done
tail "$state_directory"/*.log >&2
exit 1
