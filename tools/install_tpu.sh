#!/usr/bin/env bash
# Installs this checkout on a TPU VM, with libtpu and TensorFlow's TPU build, or else JAX.
#
#   tools/install_tpu.sh [--where] [jax] [tfds] [torch]
#
# `tfds` is for tfds: inputs, and `torch` reads a pytorch_model.bin. The two routes' TensorFlows
# overwrite each other, so each has a virtual environment of its own: ~/tpukit-venv or
# ~/tpukit-jax-venv, unless $TPUKIT_VENV names one. --where only prints it. $PYTHON chooses the
# interpreter.
set -euo pipefail

libtpu_index=https://storage.googleapis.com/libtpu-tf-releases/index.html
torch_index=https://download.pytorch.org/whl/cpu # PyPI's build brings gigabytes of CUDA.

with_jax=false with_torch=false only_where=false extras=
for argument; do
  case $argument in
    --where) only_where=true ;;
    jax) with_jax=true ;;
    torch) with_torch=true ;;
    *) extras+=,$argument ;;
  esac
done

if $with_jax; then
  extras=jax-tpu$extras folder=tpukit-jax-venv newest_python=13 rival=tensorflow_tpu sources=()
else
  extras=tpu$extras folder=tpukit-venv newest_python=12 rival=tensorflow_cpu
  sources=(--find-links "$libtpu_index")
fi
venv=$(realpath -m "${TPUKIT_VENV:-$HOME/$folder}")
if $only_where; then echo "$venv" && exit; fi

find_python() {
  local candidates=(python3 python3.{13,12,11,10} python) candidate
  local check="import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, $newest_python))"
  [[ -z ${PYTHON-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c "$check" 2>/dev/null; then
      command -v "$candidate"
      return
    fi
  done
  cat >&2 <<END
Nothing was installed. tpukit[$extras] needs Python 3.10 to 3.$newest_python,
and none of these is one: ${candidates[*]}.
Install one, and name it in PYTHON. For example:
  pip install uv && uv python install 3.12 && PYTHON=\$(uv python find 3.12) $0 $*
END
  $with_jax || echo "Or use JAX, which runs on Python 3.13 too: $0 jax $*" >&2
  return 2
}

make_venv() {
  "$python" -m venv "$venv" >/dev/null 2>&1 && return
  # Ubuntu ships Python without the part of venv that installs pip, and Colab has a second Python
  # with no pip at all. virtualenv needs neither of the Python that it is given.
  local helper=$python tools=$venv/virtualenv
  "$helper" -m pip --version >/dev/null 2>&1 || helper=python3
  "$helper" -m pip install --quiet --target "$tools" virtualenv
  PYTHONPATH=$tools "$helper" -m virtualenv --quiet --python "$python" "$venv"
  rm -rf "$tools"
}

for installed in "$venv"/lib/*/site-packages/"$rival"-*.dist-info; do
  [[ -e $installed ]] || continue
  echo "Nothing was installed. $venv has ${rival/_/-}, which tpukit[$extras] would overwrite." >&2
  echo "Name another folder in TPUKIT_VENV." >&2
  exit 2
done

if [[ ! -x $venv/bin/pip ]]; then
  python=$(find_python "$@")
  make_venv
fi

echo "Installing tpukit[$extras] into $venv. This takes minutes."
cd "$(dirname "${BASH_SOURCE[0]}")/.."
"$venv/bin/pip" install --quiet --upgrade pip
"$venv/bin/pip" install --quiet "${sources[@]}" ".[$extras]"
if $with_torch; then "$venv/bin/pip" install --quiet --index-url "$torch_index" 'torch>=2.6'; fi
printf 'Installed. To use it: source %q\n' "$venv/bin/activate"
