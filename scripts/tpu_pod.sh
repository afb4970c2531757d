#!/usr/bin/env bash
# Copies this checkout to every host of a TPU slice, installs it there, and starts training.
#
#   scripts/tpu_pod.sh [--dry-run] TPU_NAME ZONE CONFIG run_dir=gs://... data.path=gs://... [key=value ...]
#
# It sends what git tracks, with your uncommitted changes. Training outlives the connection and logs to
# ~/yalm.log on each host, where relaunch.sh starts it again after a failure. To stop it, run
# `kill $(cat yalm.pid)` on all hosts. After a preemption, run the same command on the new slice.
# PYTHON names an interpreter on the hosts. MAX_FAILURES and RELAUNCH_SECONDS are passed on, and so is
# JAX_COMPILATION_CACHE_DIR, which should be a bucket's address: the hosts share no disk.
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

# Each host keeps a lock, so that a second launch disturbs no running one. The trainer inherits it.
lock="exec 9>.yalm.lock; flock -n 9 || { echo 'A run is still going on this slice.' >&2; exit 1; }"
if [ -n "${PYTHON:-}" ]; then
  find_python="export PYTHON=$(printf %q "$PYTHON")"
else # Google's images have Python 3.10, which is too old
  find_python="[ -x .venv/bin/pip ] ||
{ python3 -m pip install --quiet --upgrade --target .uv uv && .uv/bin/uv venv --clear --seed --python 3.12 .venv; }"
fi
on_all_hosts "$lock
mkdir -p yalm-jax && tar -xzf yalm-jax.tar.gz -C yalm-jax && cd yalm-jax &&
{ $find_python; } && source scripts/install.sh tpu,gcs"

passed=
for variable in MAX_FAILURES RELAUNCH_SECONDS JAX_COMPILATION_CACHE_DIR; do
  if [ -n "${!variable:-}" ]; then passed+=$(printf '%s=%q ' "$variable" "${!variable}"); fi
done
# A mistake in the command ends the trainer within seconds, so the hosts watch it for a while.
on_all_hosts "$lock
cd yalm-jax || exit 1
${passed}nohup scripts/relaunch.sh .venv/bin/yalm train --tpu-pod $(printf '%q ' "$@")>>../yalm.log 2>&1 </dev/null &
echo \$! >../yalm.pid
for _ in {1..150}; do kill -0 \$! 2>/dev/null && sleep 0.2; done
kill -0 \$! 2>/dev/null || wait \$! || { tail -n 5 ../yalm.log >&2; exit 1; }"
$dry_run || echo "Started. The host that is process 0 logs the progress in ~/yalm.log."
