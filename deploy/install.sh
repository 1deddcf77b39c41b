#!/bin/sh
# Installs this checkout into ~/tidings-env, with the given Python, and puts it on the user's PATH.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
environment=$HOME/tidings-env

[ -x "$environment/bin/python" ] || "${1:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --disable-pip-version-check \
    --constraint "$checkout/constraints.txt" "$checkout"

# shellcheck disable=SC2016
line='export PATH="$HOME/tidings-env/bin:$PATH"'
grep -qsxF "$line" "$HOME/.bashrc" || echo "$line" >> "$HOME/.bashrc"
