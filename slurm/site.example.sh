# Copy this to slurm/site.sh, which git ignores, and keep what your cluster needs.
# hydra/launcher=slurm and submit.sh both read it when they submit; every variable reaches the jobs.

SITE_PARTITION=gpu
# SITE_ACCOUNT=
# SITE_QOS=
# SITE_CONSTRAINT=
SITE_MINUTES=1440 # of each start; a job that needs longer is requeued
SITE_CPUS_PER_GPU=10
# SITE_MEMORY_GB=200 # for each node
# SITE_IMAGE=/path/to/robust-attention.sif # run in Apptainer
# APPTAINER_BIND=/data,/scratch

DATA_ROOT=/data
# ROBUST_ATTENTION_CACHE=/scratch/robust-attention-cache # must be visible from the nodes, to be of use to them
# module load gcc # Triton needs a C compiler
