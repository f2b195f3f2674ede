#!/usr/bin/env bash
# Saves and goes back into the queue when pre-empted, or two minutes before its time limit.
#   RUN_DIR=/nfs/mine sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh [overrides]
#SBATCH --job-name=dist-mars
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export NNODES=$SLURM_JOB_NUM_NODES
export RDZV_ENDPOINT=${RDZV_ENDPOINT:-$first_node:$((20000 + SLURM_JOB_ID % 10000))}
export RDZV_ID=$SLURM_JOB_ID
# A requeued job keeps its id, and so finds its checkpoints.
export RUN_DIR=${RUN_DIR:-$SLURM_SUBMIT_DIR/runs/slurm-$SLURM_JOB_ID}

# Slurm runs a copy of this script, so its neighbour is found from where the job was submitted.
srun "${LAUNCH_DIR:-$SLURM_SUBMIT_DIR/launch}/multi_node.sh" "$@" &
step=$!

out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# Pre-emption and scancel signal the ranks themselves, and Slurm decides whether to requeue.
trap : TERM

status=0
wait "$step" || status=$?
while kill -0 "$step" 2>/dev/null; do # a signal cut the wait short, and the ranks are saving
  status=0
  wait "$step" || status=$?
done
if [[ -n $out_of_time && $status != 0 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
