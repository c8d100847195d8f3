"""Where a job runs: in this process, on local ranks, or on SLURM."""
