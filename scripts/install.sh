#!/usr/bin/env bash
# Sourced by the other scripts: installs the checkout into .venv, and activates that.
# Usage: source scripts/install.sh [EXTRAS].  PYTHON chooses the interpreter, YALM_VENV the folder.
# It checks each command itself, because the shell that sources it may not have `set -e`.

yalm_install() {
  local root venv python wanted
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  venv=${YALM_VENV:-$root/.venv}

  if [ ! -x "$venv/bin/pip" ]; then
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
      [ -n "$python" ] && "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if [ -z "$python" ]; then
      echo "yalm-jax needs Python 3.11 or newer. Install one, or name it with PYTHON=/path/to/python." >&2
      return 1
    fi
    "$python" -m venv "$venv" || return 1
  fi

  wanted="$root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"
  if [ "$(cat "$venv/.installed-$1" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv ..." >&2
    "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${1:+[$1]}" || return 1
    echo "$wanted" >"$venv/.installed-$1"
  fi
  export PATH="$venv/bin:$PATH"
  # pip compiled nothing, so with this set, as many images have it, each process would compile JAX's source again.
  unset PYTHONDONTWRITEBYTECODE
}

yalm_install "${1:-}"
