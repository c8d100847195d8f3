#!/usr/bin/env bash
# Runs a command beside a real one-node SLURM, in namespaces of its own: the daemons have no network but
# loopback, cannot signal the machine's other processes, and end with this script.
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail

if [ $# = 0 ]; then
  echo "usage: slurm/test_cluster.sh COMMAND [ARGUMENT ...]" >&2
  exit 1
fi
for program in slurmctld slurmd sbatch munged ip unshare; do
  if ! command -v "$program" >/dev/null; then
    echo "error: there is no $program; apt-get install slurmctld slurmd slurm-client munge iproute2." >&2
    exit 1
  fi
done
if [ "$(id -u)" != 0 ]; then
  echo "error: SLURM's daemons need root; run this with sudo, or in a container." >&2
  exit 1
fi
if [ -z "${ROBUST_ATTENTION_TEST_CLUSTER:-}" ]; then
  ROBUST_ATTENTION_TEST_CLUSTER=1 exec unshare --net --pid --fork --mount-proc --kill-child "${BASH_SOURCE[0]}" "$@"
fi

if [ $$ != 1 ]; then
  echo "error: this is not the script's own namespace; unset ROBUST_ATTENTION_TEST_CLUSTER." >&2
  exit 1
fi

ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo resolves nothing while 127.0.0.1 is the only address.
export GLOO_SOCKET_IFNAME=lo

home=$(mktemp -d)
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
host=$(hostname -s)
export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A short life for credentials shortens the wait after a requeue from two minutes.
AuthInfo=socket=$home/munge.sock,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=30
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=8 RealMemory=70000 Gres=gpu:a100:2
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2
CONF
# Empty files stand in for GPUs: SLURM hands them out, and tells the jobs of them.
touch "$home/gpu0" "$home/gpu1"
echo "Name=gpu Type=a100 File=$home/gpu[0-1]" >"$home/gres.conf"

finish() {
  scancel --user=root 2>/dev/null || true
  for _ in $(seq 40); do
    [ -n "$(squeue --noheader 2>/dev/null)" ] || break
    sleep 1
  done
  # shellcheck disable=SC2046
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -rf "$home"
}
trap finish EXIT

head -c 1024 /dev/urandom >"$home/munge.key"
chmod 400 "$home/munge.key"
munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.sock" \
  --pid-file="$home/munged.pid" --seed-file="$home/munged.seed" 2>"$home/munged.log" &
for _ in $(seq 50); do
  [ ! -S "$home/munge.sock" ] || break
  sleep 0.1
done
slurmctld -D >/dev/null 2>&1 &
slurmd -D >/dev/null 2>&1 &
for _ in $(seq 60); do
  if [ "$(sinfo --noheader --partition=debug --format=%t 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$home"/*.log >&2
echo "error: SLURM did not come up; its logs are above." >&2
exit 1
