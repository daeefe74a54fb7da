#!/usr/bin/env bash
# Installs this checkout on a TPU VM, with TensorFlow's TPU build and libtpu.
#
#   tools/install_tpu.sh [EXTRA...]    such as tfds
#
# It goes into a virtual environment of its own ($TPUKIT_VENV, by default ~/tpukit-venv), because
# any other TensorFlow would overwrite the TPU build. $PYTHON chooses the interpreter.
set -euo pipefail

python=${PYTHON:-python3}
venv=$(realpath -m "${TPUKIT_VENV:-$HOME/tpukit-venv}")
libtpu_index=https://storage.googleapis.com/libtpu-tf-releases/index.html
extras=$(IFS=, && set -- tpu "$@" && echo "$*")

if ! "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))'; then
  echo "TensorFlow's TPU build needs Python 3.10 to 3.12. Set PYTHON to one." >&2
  exit 2
fi

echo "Installing tpukit[$extras] into $venv. This takes minutes."
if [[ ! -x $venv/bin/pip ]] && ! "$python" -m venv "$venv"; then
  # Ubuntu ships Python without the part of venv that installs pip.
  "$python" -m pip install --quiet --user virtualenv
  "$python" -m virtualenv --quiet "$venv"
fi

cd "$(dirname "${BASH_SOURCE[0]}")/.."
"$venv/bin/pip" install --quiet --upgrade pip
"$venv/bin/pip" install --quiet --find-links "$libtpu_index" ".[$extras]"
printf 'Installed. To use it: source %q\n' "$venv/bin/activate"
