#!/usr/bin/env bash
# Copies this checkout to every host of a TPU slice, installs it there, and starts training.
#
#   scripts/tpu_pod.sh [--dry-run] TPU_NAME ZONE CONFIG run_dir=gs://... data.path=gs://... [key=value ...]
#
# It sends what git tracks, with your uncommitted changes. Training outlives the connection and logs to
# ~/yalm.log on each host. After a preemption, run the same command on the new slice.
set -euo pipefail

dry_run=false
if [ "${1:-}" = --dry-run ]; then
  dry_run=true
  shift
fi
if [ $# -lt 3 ]; then
  echo "Usage: $0 [--dry-run] TPU_NAME ZONE CONFIG [key=value ...]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

run() {
  if $dry_run; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}
on_all_hosts() {
  run gcloud compute tpus tpu-vm ssh "$name" "--zone=$zone" --worker=all "--command=$1"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$(dirname "$0")/..
$dry_run || changes=$(git -C "$root" stash create)
run git -C "$root" archive "--output=$scratch/yalm-jax.tar.gz" "${changes:-HEAD}"
run gcloud compute tpus tpu-vm scp "$scratch/yalm-jax.tar.gz" "$name:" "--zone=$zone" --worker=all

# A bucket has no locks, so each host keeps one, which its trainer holds.
on_all_hosts "flock -n .yalm.lock true || { echo 'A run is still going on this slice.' >&2; exit 1; }
mkdir -p yalm-jax && tar -xzf yalm-jax.tar.gz -C yalm-jax && cd yalm-jax &&
PYTHON=$(printf %q "${PYTHON:-}") source scripts/install.sh tpu,gcs"
on_all_hosts "cd yalm-jax && { nohup flock -n ../.yalm.lock .venv/bin/yalm train --tpu-pod $(printf '%q ' "$@")\
>>../yalm.log 2>&1 </dev/null & } >/dev/null 2>&1"
$dry_run || echo "Started. The host that is process 0 logs the progress in ~/yalm.log."
