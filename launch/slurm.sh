#!/usr/bin/env bash
# Saves and goes back into the queue when pre-empted, or five minutes before its time limit.
#   RUN_DIR=/nfs/mine sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh [overrides]
#SBATCH --job-name=dist-mars
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export NNODES=$SLURM_JOB_NUM_NODES
export RDZV_ENDPOINT=${RDZV_ENDPOINT:-$first_node:$((20000 + SLURM_JOB_ID % 10000))}
export RDZV_ID=$SLURM_JOB_ID
# A requeued job keeps its id, and so finds its checkpoints.
export RUN_DIR=${RUN_DIR:-$SLURM_SUBMIT_DIR/runs/slurm-$SLURM_JOB_ID}

out_of_time=
requeued=
alarm=
requeue() {
  if [[ -n $out_of_time && -z $requeued ]]; then
    requeued=1
    scontrol requeue "$SLURM_JOB_ID"
  fi
}
# shellcheck disable=SC2329  # the trap calls it
stop_and_save() {
  out_of_time=1
  scancel --signal=TERM "$SLURM_JOB_ID"
  # A save that outlasts the limit must not cost the requeue. The checkpoint before it is whole.
  if [[ -n ${SLURM_JOB_END_TIME:-} ]]; then
    (while (($(date +%s) < SLURM_JOB_END_TIME - 15)); do sleep 1; done && kill -TERM $$) &
    alarm=$!
  fi
}
trap stop_and_save USR1
# Pre-emption and scancel signal the ranks themselves, and Slurm decides whether to requeue.
trap requeue TERM

# Slurm runs a copy of this script, so its neighbour is found from where the job was submitted.
srun "${LAUNCH_DIR:-$SLURM_SUBMIT_DIR/launch}/multi_node.sh" "$@" &
step=$!

status=0
wait "$step" || status=$?
while kill -0 "$step" 2>/dev/null; do # a signal cut the wait short, and the ranks are saving
  status=0
  wait "$step" || status=$?
done
[[ -z $alarm ]] || kill "$alarm" 2>/dev/null || true
((status == 0)) || requeue
exit "$status"
