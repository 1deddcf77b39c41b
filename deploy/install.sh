#!/bin/sh
# Installs this checkout into ~/tidings-env, with the given Python, and puts it on the user's PATH.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
environment=$HOME/tidings-env

[ -x "$environment/bin/python" ] || "${1:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --disable-pip-version-check \
    --constraint "$checkout/constraints.txt" "$checkout"

# shellcheck disable=SC2016
path='export PATH="$HOME/tidings-env/bin:$PATH"'
# A running node leaves there what Ray's commands, and a script's own ray.init(), need for its TLS.
# shellcheck disable=SC2016
ray='f=${XDG_DATA_HOME:-$HOME/.local/share}/tidings/ray.sh; [ ! -r "$f" ] || . "$f"; unset f'
for line in "$path" "$ray"; do
    grep -qsxF "$line" "$HOME/.bashrc" || echo "$line" >> "$HOME/.bashrc"
done
