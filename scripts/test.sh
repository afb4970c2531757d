#!/usr/bin/env bash
# Installs, then runs the tests. --quick takes only those marked `quick`, and other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/install.sh
source scripts/install.sh dev
# Compiling is most of the tests' time, so the cache lasts as long as the environment does.
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$(python -c 'import sys; print(sys.prefix)')/jax-cache}
exec python -m pytest -q -rs -n auto --maxprocesses 4 "${@/#--quick/-mquick}"
