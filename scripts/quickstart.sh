#!/usr/bin/env bash
# Installs, then trains a small model. Arguments are passed on as overrides, such as steps=1000.
set -euo pipefail
# shellcheck source=scripts/install.sh
source "$(dirname "$0")/install.sh" ""
exec yalm train quickstart "$@"
