#!/usr/bin/env bash
# Requeues this SLURM job, unless it has used up its requeues. Exits with 3 if it has.
# With --check, it only says whether it would. With --if-warned, it does nothing unless a rank has left its mark.
if [ "${1:-}" = --if-warned ] && [ ! -e "$ROBUST_ATTENTION_REQUEUE_MARK" ]; then
  exit 3
fi
if [ -n "${ROBUST_ATTENTION_MAX_REQUEUES:-}" ] && [ "${SLURM_RESTART_COUNT:-0}" -ge "$ROBUST_ATTENTION_MAX_REQUEUES" ]; then
  exit 3
fi
if [ "${1:-}" != --check ]; then
  scontrol requeue "$SLURM_JOB_ID" || exit 1
fi
