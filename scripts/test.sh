#!/usr/bin/env bash
# Installs, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/install.sh
source scripts/install.sh dev
exec python -m pytest -q -rs -n auto --maxprocesses 4 "$@"
