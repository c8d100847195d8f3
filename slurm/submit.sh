#!/usr/bin/env bash
# Checks one job, copies the code, and submits job.sbatch with the site's settings. Prints the job's id.
set -euo pipefail

if [ $# -lt 3 ] || ! [[ $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: slurm/submit.sh NODES GPUS_PER_NODE train|eval [key=value ...]" >&2
  exit 1
fi
nodes=$1 devices=$2
shift 2

# An interactive job's variables would pass to the new job. SBATCH_* are the user's own settings, and stay.
for name in "${!SLURM_@}" "${!SLURMD_@}" "${!SRUN_@}" MASTER_ADDR MASTER_PORT {,LOCAL_}{RANK,WORLD_SIZE}; do
  [[ $name == SLURM_CONF* || $name == SLURM_CLUSTERS ]] || unset "$name"
done
here=$(dirname "${BASH_SOURCE[0]}")
site=${ROBUST_ATTENTION_SITE:-$here/site.sh}
if [ -n "${ROBUST_ATTENTION_SITE:-}" ] || [ -f "$site" ]; then
  [[ -e $site && ! -d $site ]] || { echo "error: ROBUST_ATTENTION_SITE names $site, which is no file; correct or unset it." >&2; exit 1; }
  set +u
  source "$here/read_site.sh" "$site"
  set -u
fi
if [ -n "${SITE_MINUTES:-}" ] && ! [[ $SITE_MINUTES =~ ^[1-9][0-9]*$ && $SITE_MINUTES -gt 3 ]]; then
  echo "error: SITE_MINUTES is $SITE_MINUTES; give 4 or more, since a job is told to stop up to 3 minutes early." >&2
  exit 1
fi
if ! [[ ${SITE_GPU_TYPE:-} =~ ^[A-Za-z0-9_.+-]*$ ]]; then
  echo "error: SITE_GPU_TYPE is '$SITE_GPU_TYPE'; give one type without a count, such as a100." >&2
  exit 1
fi

gpus=${SITE_GPU_TYPE:+$SITE_GPU_TYPE:}$devices
for word in "$@"; do
  case $word in
    trainer.accelerator=cpu) gpus= ;;
    trainer.devices=* | trainer.num_nodes=*)
      echo "error: nodes and GPUs are the first two arguments; leave $word out." >&2
      exit 1
      ;;
  esac
done
flags=(
  --nodes="$nodes"
  --ntasks-per-node="$devices"
  ${gpus:+--gpus-per-node="$gpus"}
  ${SITE_PARTITION:+--partition="$SITE_PARTITION"}
  ${SITE_ACCOUNT:+--account="$SITE_ACCOUNT"}
  ${SITE_QOS:+--qos="$SITE_QOS"}
  ${SITE_CONSTRAINT:+--constraint="$SITE_CONSTRAINT"}
  ${SITE_MINUTES:+--time="$SITE_MINUTES"}
  ${SITE_CPUS_PER_GPU:+--cpus-per-task="$SITE_CPUS_PER_GPU"}
  ${SITE_MEMORY_GB:+--mem="${SITE_MEMORY_GB}G"}
)

# Adds the option $1 to a job on GPUs that does not take whole nodes, unless SLURM refuses it:
# some nodes are too small, and some clusters forbid asking for memory.
add_default() {
  if [ -z "$gpus" ] || [ -n "${SBATCH_EXCLUSIVE:-}" ]; then
    return 0
  elif sbatch --test-only "${flags[@]}" "$1" "$here/job.sbatch" >/dev/null 2>&1; then
    flags+=("$1")
  elif sbatch --test-only "${flags[@]}" "$here/job.sbatch" >/dev/null 2>&1; then # Otherwise sbatch says why, below.
    echo "warning: SLURM refuses the default $1, so the job gets the cluster's own, which may be too little;" \
      "set $2 to what the nodes have." >&2
  fi
}
if [ -z "${SITE_CPUS_PER_GPU:-}${SBATCH_CPUS_PER_GPU:-}" ]; then
  add_default --cpus-per-task=8 SITE_CPUS_PER_GPU
fi
if [ -z "${SITE_MEMORY_GB:-}${SBATCH_MEM_PER_NODE:-}${SBATCH_MEM_PER_CPU:-}${SBATCH_MEM_PER_GPU:-}" ]; then
  add_default --mem="$((32 * devices))G" SITE_MEMORY_GB
fi

ROBUST_ATTENTION_CODE=$(python -P -m robust_attention snapshot "$@" trainer.num_nodes="$nodes" trainer.devices="$devices")
export ROBUST_ATTENTION_CODE
exec sbatch --parsable "${flags[@]}" "$here/job.sbatch" "$@"
