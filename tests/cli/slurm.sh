#!/usr/bin/env bash
# Runs its arguments as a command beside a real SLURM of one node, in a network of its own that has only loopback.
# It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
if [ -z "${SLURM_TEST_HOME:-}" ]; then
  SLURM_TEST_HOME=$(mktemp -d) exec unshare --net --uts "$0" "$@"
fi
folder=$SLURM_TEST_HOME
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, getaddrinfo finds no IPv4

export SLURM_CONF=$folder/slurm.conf
printf '%s\n' >"$SLURM_CONF" \
  ClusterName=tests 'SlurmctldHost=localhost(127.0.0.1)' SlurmUser=root \
  "AuthInfo=socket=$folder/socket,cred_expire=5" \
  "StateSaveLocation=$folder" "SlurmdSpoolDir=$folder" \
  "SlurmctldPidFile=$folder/slurmctld.pid" "SlurmdPidFile=$folder/slurmd.pid" \
  ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none SelectType=select/cons_tres \
  SchedulerParameters=sched_interval=1,batch_sched_delay=0 SlurmdParameters=config_overrides \
  'NodeName=localhost NodeAddr=127.0.0.1 CPUs=4' 'PartitionName=tests Nodes=ALL Default=YES State=UP'
install -m 600 <(head -c 128 /dev/urandom) "$folder/key"

stop() {
  scancel --user=root || true
  kill $(jobs -p)
  wait
  rm -rf "$folder"
}
trap stop EXIT
munged --foreground --force --key-file="$folder/key" --socket="$folder/socket" \
  --pid-file="$folder/munged.pid" --seed-file="$folder/seed" &>"$folder/munged.log" &
until [ -S "$folder/socket" ]; do sleep 0.1; done
slurmctld -D &>"$folder/slurmctld.log" &
until scontrol ping &>/dev/null; do sleep 0.2; done
slurmd -D &>"$folder/slurmd.log" &
timeout 60 srun --quiet true
"$@"
