# Copy this to slurm/site.sh, which git ignores, and keep what your cluster needs.
# hydra/launcher=slurm and submit.sh both read it when they submit; every variable reaches the jobs.

SITE_PARTITION=gpu
# SITE_ACCOUNT=
# SITE_QOS=
# SITE_CONSTRAINT=
# SITE_GPU_TYPE=a100 # as `sinfo --format=%G` lists it
SITE_MINUTES=1440 # of each start; a job that needs longer is requeued
SITE_CPUS_PER_GPU=10 # 8 if left out; one for the rank, the others for its loader workers
# SITE_MEMORY_GB=200 # for each node; 32 for each of its GPUs if left out
# SITE_IMAGE=/path/to/robust-attention.sif # run in Apptainer
# APPTAINER_BIND=/data,/scratch

DATA_ROOT=/data
# ROBUST_ATTENTION_CACHE=/scratch/robust-attention-cache # must be visible from the nodes, to be of use to them
# GLOO_SOCKET_IFNAME=ib0 # the interface that links the nodes, if the ranks cannot connect
# module load gcc # Triton needs a C compiler
