#!/usr/bin/env bash
# On one GPU: the GPU-marked tests, then the speed and memory of yalm-1.3b.
#
# It installs nothing from the network. Use a Python that has `pip install -e '.[cuda,dev]'`, or put
# wheels of the missing packages in .wheels/. Arguments are passed on as overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

if compgen -G '.wheels/*.whl' >/dev/null; then
  packages=$(mktemp -d)
  trap 'rm -rf "$packages"' EXIT
  "$python" -m pip install --quiet --no-index --no-deps --target "$packages" .wheels/*.whl
  PYTHONPATH="$PYTHONPATH:$packages"
fi

export JAX_PLATFORMS=cuda,cpu CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
if ! "$python" -c 'import jax; print(jax.devices("gpu")[0].device_kind, "with JAX", jax.__version__)' 2>/dev/null; then
  echo "JAX finds no GPU. On a machine that has one, run: pip install -e '.[cuda,dev]'" >&2
  exit 1
fi

status=0
"$python" -m pytest -q -m gpu tests/model/test_attention.py tests/excp/test_format.py || status=1
"$python" scripts/bench/throughput.py --config yalm-1.3b --no-peer profile.steps=2:3 "$@" || status=1
exit "$status"
