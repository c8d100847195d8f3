# Nodes and GPUs are trainer.num_nodes and trainer.devices. A null is taken from slurm/site.sh, or left to SLURM.
_target_: robust_attention.launch.slurm
wait: true # false: submit and exit
dry_run: false # true: check and list the jobs, and submit none
partition: null
account: null
qos: null
constraint: null
gpu_type: null # such as a100; `sinfo --format=%G` lists the types
timeout_min: null # of each start; 1,440 if the site has none
cpus_per_task: null # for each GPU; 8 if the site has none
mem_gb: null # for each node; 32 for each of its GPUs if the site has none
image: null # an Apptainer image to run in
signal_delay_s: 120 # so long before the time limit, a job saves and is requeued
max_requeues: 100
additional_parameters: {} # other options of sbatch, such as {exclude: node7}
