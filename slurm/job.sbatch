#!/usr/bin/env bash
# One job, which saves and requeues itself before its time is up. Use submit.sh, or:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --mem=128G slurm/job.sbatch train ...
# CPUs and memory are not set below, since sbatch would then refuse --cpus-per-gpu and --mem-per-cpu.
#SBATCH --job-name=robust-attention
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# Not empty if the job has GPUs, whether from --gres, --gpus or --gpus-per-node.
gpus=${SLURM_JOB_GPUS:-${SLURM_GPUS_PER_NODE:-}}
if [ "${SLURM_GPUS_ON_NODE:-0}" != 0 ]; then
  gpus=$SLURM_GPUS_ON_NODE
fi
if [ -n "$gpus" ] && [ -n "${SLURM_CPUS_ON_NODE:-}" ] && ((SLURM_CPUS_ON_NODE / ${SLURM_NTASKS_PER_NODE:-1} < 4)); then
  echo "warning: each GPU has under 4 CPUs to load its data; submit with --cpus-per-task=8." >&2
fi

python=(python -P)
if [ -n "${SITE_IMAGE:-}" ]; then
  python=(apptainer exec ${gpus:+--nv} "$SITE_IMAGE" python -P)
fi
counts=(trainer.num_nodes="$SLURM_JOB_NUM_NODES" trainer.devices="${SLURM_NTASKS_PER_NODE:-1}")

# submit.sh has copied the code. Without it, the first start does, and the requeues find that copy.
state=$PWD/.slurm-$SLURM_JOB_ID
if [ -z "${ROBUST_ATTENTION_CODE:-}" ]; then
  if [ "${SLURM_RESTART_COUNT:-0}" = 0 ] || [ ! -s "$state.code" ]; then
    "${python[@]}" -m robust_attention snapshot "$@" "${counts[@]}" >"$state.code" || {
      rm -f "$state.code"
      exit 1
    }
  fi
  ROBUST_ATTENTION_CODE=$(<"$state.code")
fi
export PYTHONPATH=$ROBUST_ATTENTION_CODE${PYTHONPATH:+:$PYTHONPATH}

# A rank makes this file when it is warned. A container has no scontrol, so the requeue happens here.
export ROBUST_ATTENTION_REQUEUE_MARK=$state.requeue ROBUST_ATTENTION_MAX_REQUEUES=100
rm -f "$ROBUST_ATTENTION_REQUEUE_MARK"
trap terminated=1 TERM # The shell waits while the ranks save.

srun --unbuffered --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  "${python[@]}" -m robust_attention "$@" "${counts[@]}"
status=$?

if [ "$status" != 0 ] && bash "$ROBUST_ATTENTION_CODE/robust_attention/slurm/requeue.sh" --if-warned; then
  : # The requeued job needs the copy of the code.
elif [ -z "${terminated:-}" ]; then # After a preemption, SLURM requeues it.
  rm -f "$state.code" "$ROBUST_ATTENTION_REQUEUE_MARK"
fi
exit "$status"
