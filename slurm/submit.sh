#!/usr/bin/env bash
# Checks one job, copies the code, and submits job.sbatch with the site's settings. Prints the job's id.
set -euo pipefail

if [ $# -lt 3 ] || ! [[ $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: slurm/submit.sh NODES GPUS_PER_NODE train|eval [key=value ...]" >&2
  exit 1
fi
nodes=$1 devices=$2
shift 2

here=$(dirname "${BASH_SOURCE[0]}")
site=${ROBUST_ATTENTION_SITE:-$here/site.sh}
if [ -n "${ROBUST_ATTENTION_SITE:-}" ] || [ -f "$site" ]; then
  # An editor on Windows leaves a carriage return in every value.
  settings=$(sed '1s/^\xEF\xBB\xBF//; s/\r$//; s/\r/\n/g' "$site")
  set -a +u
  eval "$settings" >&2
  set +a -u
fi
if [ -n "${SITE_MINUTES:-}" ] && ! [[ $SITE_MINUTES =~ ^[1-9][0-9]*$ && $SITE_MINUTES -gt 3 ]]; then
  echo "error: SITE_MINUTES is $SITE_MINUTES; give 4 or more, since a job is told to stop up to 3 minutes early." >&2
  exit 1
fi

flags=(--nodes="$nodes" --ntasks-per-node="$devices" --gpus-per-node="$devices")
for word in "$@"; do
  case $word in
    trainer.accelerator=cpu) unset 'flags[2]' ;;
    trainer.devices=* | trainer.num_nodes=*)
      echo "error: nodes and GPUs are the first two arguments; leave $word out." >&2
      exit 1
      ;;
  esac
done
flags+=(
  ${SITE_PARTITION:+--partition="$SITE_PARTITION"}
  ${SITE_ACCOUNT:+--account="$SITE_ACCOUNT"}
  ${SITE_QOS:+--qos="$SITE_QOS"}
  ${SITE_CONSTRAINT:+--constraint="$SITE_CONSTRAINT"}
  ${SITE_MINUTES:+--time="$SITE_MINUTES"}
  ${SITE_CPUS_PER_GPU:+--cpus-per-task="$SITE_CPUS_PER_GPU"}
  ${SITE_MEMORY_GB:+--mem="${SITE_MEMORY_GB}G"}
)

ROBUST_ATTENTION_CODE=$(python -P -m robust_attention snapshot "$@" trainer.num_nodes="$nodes" trainer.devices="$devices")
export ROBUST_ATTENTION_CODE
exec sbatch --parsable "${flags[@]}" "$here/job.sbatch" "$@"
