#!/bin/bash
# sbatch docs/train.slurm configs/llama_1b.py
# The checkout, data_dir and out_dir must be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

out_dir=out/slurm_$SLURM_JOB_ID  # a requeued job keeps its id, so it resumes in the same folder
rank0_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# max_minutes makes the run save and exit with status 0 ten minutes before the time limit; the last line requeues it.
# If the job is preempted, the run saves on SIGTERM and SLURM requeues it.
srun torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=gpu --max-restarts=3 \
  --rdzv_backend=c10d --rdzv_endpoint="$rank0_host:29500" --rdzv_id="$SLURM_JOB_ID" \
  train.py "$@" --out_dir="$out_dir" --max_minutes=230 || exit

[ -d "$out_dir/final" ] || scontrol requeue "$SLURM_JOB_ID"
