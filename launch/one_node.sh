#!/usr/bin/env bash
# One machine, talking over loopback only. A run that crashes resumes from its last checkpoint.
#   RUN_DIR=runs/mine launch/one_node.sh [overrides]
set -euo pipefail

: "${RUN_DIR:?set RUN_DIR to the folder for checkpoints and metrics}"

child=
stopping=
trap 'stopping=1; [[ -z $child ]] || kill -TERM "$child" 2>/dev/null || true' TERM INT

for ((attempt = 0; attempt <= ${MAX_RESTARTS:-3}; attempt++)); do
  "${PYTHON:-python}" -m dist_mars.cli train "run_dir=$RUN_DIR" "$@" &
  child=$!
  status=0
  wait "$child" || status=$?
  if [[ -n $stopping ]]; then
    wait # the signal cut the first wait short, and the ranks are still saving
    exit 143
  fi
  # Only a crash (1) is worth another try. A refusal (2) would come again.
  ((status == 1)) || break
done
exit "$status"
