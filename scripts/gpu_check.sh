#!/usr/bin/env bash
# Tries yalm-1.3b on one GPU within nine minutes, and prints each figure as soon as it has it.
#
#   scripts/gpu_check.sh [key=value ...]                  # our tokens/s, PyTorch's, `yalm check`, the GPU tests
#   PARTS=experts scripts/gpu_check.sh                    # a short run of four of OLMoE's layers, with its profile
#   PARTS=lossy scripts/gpu_check.sh                      # `yalm check` with the lossy codec
#   PARTS=resume scripts/gpu_check.sh data.path=tokens    # two saves, a SIGTERM and a resume
#   JAX_PLATFORMS=cpu CONFIG=tiny scripts/gpu_check.sh    # a rehearsal with no GPU
#
# The first line is PARTS='pytorch check tests'. LIMIT is the seconds for the whole, and TMPDIR needs 50 GB.
#
# It fetches nothing. Use a Python that has `pip install -e '.[cuda13,dev,bench]'`. Or, for an image with
# Python 3.12, JAX (with Flax, Optax and Orbax), PyTorch (with transformers) and the usual scientific and test
# packages, gather the rest on any machine with a network, and bring .wheels/ along:
#
#   python3 -m pip download --no-deps --only-binary=:all: --python-version 3.12 --platform manylinux2014_x86_64 -d .wheels msgspec tensorboardX zstandard
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
run=$scratch/run
part=
trap '[ -z "$part" ] || kill -KILL -- "-$part" 2>/dev/null; rm -rf "$scratch"' EXIT
export PYTHON=${PYTHON:-python3} PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 TMPDIR=$scratch
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
limit=${LIMIT:-540}
read -ra parts <<<"${PARTS:-pytorch check tests}"

if compgen -G '.wheels/*.whl' >/dev/null; then
  "$PYTHON" -m pip install --quiet --no-index --no-deps --target "$scratch/packages" .wheels/*.whl
  PYTHONPATH="$PYTHONPATH:$scratch/packages"
fi
"$PYTHON" - <<'END'
import importlib.metadata, re, sys

wanted = re.findall(r"(?m)^[\w-]+", open("requirements.txt").read())
if missing := [name for name in wanted if not any(importlib.metadata.distributions(name=name))]:
    sys.exit(f"Python {sys.version.split()[0]} lacks {' '.join(missing)}. Install them, or see this script's header.")
END
if ! "$PYTHON" -c 'import jax; print(jax.devices()[0].device_kind, "with JAX", jax.__version__)'; then
  echo "JAX finds no GPU. Install the extra cuda13, or cuda12 for a driver older than 580, but never both." >&2
  exit 1
fi

# Runs a command for at most its percentage of the limit, and no longer than the limit has left.
failed=()
run_part() {
  local name=$1 seconds=$(($2 * limit / 100)) left=$((limit - SECONDS - 5)) status=0
  shift 2
  if [ "$left" -lt "$seconds" ]; then seconds=$left; fi
  printf '\n== %s (at %d s)\n' "$name" "$SECONDS"
  if [ "$seconds" -le 0 ]; then
    failed+=("$name: no time was left")
    return
  fi
  timeout --signal=KILL "$seconds" "$@" </dev/null & # in a process group of its own, which it ends whole
  part=$!
  wait "$part" || status=$?
  kill -KILL -- "-$part" 2>/dev/null || true
  part=
  case $status in
  0) ;;
  137) failed+=("$name: killed, out of its $seconds s or of memory") ;;
  *) failed+=("$name: status $status") ;;
  esac
  rm -rf "$run"
}

interrupt_and_resume() {
  local run=$1 status=0 steps
  # The guard would keep every exact copy of so short a run, and fill the disk.
  local train=("$PYTHON" -m yalm_jax train "${@:2}" "run_dir=$run" checkpoint.every=3 guard.enabled=false)
  "${train[@]}" &
  while [ ! -d "$run/checkpoints/6" ] && kill -0 $! 2>/dev/null; do sleep 0.1; done
  kill -TERM $! 2>/dev/null
  wait $! || status=$?
  if [ "$status" -ne 143 ]; then
    echo "The run ended with status $status, and not with SIGTERM's 143." >&2
    return 1
  fi
  steps=$(wc -l <"$run/metrics.jsonl")
  "${train[@]}" "stop_at=$((steps + 2))" &&
    grep '"event": "resume"' "$run/events.jsonl" | grep "\"step\": $steps," | grep '"kind": "exact"' &&
    "$PYTHON" -m yalm_jax ckpt ls "$run" && grep '"saves":' "$run/events.jsonl"
}
export -f interrupt_and_resume

# Every part has the same step, which is therefore compiled once.
config=${CONFIG:-yalm-1.3b}
# The text is a stand-in, so the model keeps the vocabulary that it plans for.
vocabulary=$("$PYTHON" -c 'import sys; from yalm_jax.config.parse import load_config
print(load_config(sys.argv[1]).model.architecture.vocab_size)' "$config")
settings=(batch_size=32 'curriculum=[]' eval.tokens=16384 data.stdlib_chars=2e6 data.stdlib_vocab=2048
  "model.vocab_size=$vocabulary" "$@")
check=("$PYTHON" -m yalm_jax check "$config" "${settings[@]}" "run_dir=$run")
for name in "${parts[@]}"; do
  case $name in
  pytorch) # the peer's last timing follows its search
    run_part "Our speed, and PyTorch's" 75 "$PYTHON" scripts/bench/throughput.py --steps 10 \
      --seconds $((60 * limit / 100)) --config "$config" "${settings[@]}"
    ;;
  check) run_part "yalm check" 60 "${check[@]}" checkpoint.codec=lossless ;;
  tests) run_part "The GPU tests" 30 "$PYTHON" -m pytest -v -m gpu tests/model tests/excp ;;
  lossy) run_part "yalm check, with the lossy codec" 100 "${check[@]}" ;;
  experts) # long enough for the loads to leave their start, since they decide the step's time
    run_part "A mixture of experts" 100 "$PYTHON" -m yalm_jax train "${CONFIG:-olmoe-1b-7b}" \
      model.layers=4 model.experts=64 mesh.expert=1 steps=100 optimizer.warmup=20 profile.steps=90:93 \
      checkpoint.codec=lossless "${settings[@]}" "run_dir=$run"
    ;;
  resume)
    run_part "Two saves, a SIGTERM and a resume" 100 \
      bash -c 'interrupt_and_resume "$@"' bash "$run" "$config" "${settings[@]}"
    ;;
  *) failed+=("$name: PARTS takes pytorch, check, tests, lossy, experts and resume") ;;
  esac
done

printf '\n== %d of %d parts passed in %d s\n' $((${#parts[@]} - ${#failed[@]})) ${#parts[@]} "$SECONDS"
if [ ${#failed[@]} -gt 0 ]; then
  printf 'Failed. %s.\n' "${failed[@]}"
  exit 1
fi
