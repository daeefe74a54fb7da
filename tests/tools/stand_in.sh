#!/usr/bin/env bash
# Stands in for a Python, pip or tpukit, whichever it is called as, and records its arguments.
# The nth call of a step runs the nth line of $FAKE_CLOUD/STEP.script, where there is one.
# Each worker of a pod but the first has steps of its own, such as train-1.
step=${0##*/}
[[ $step == tpukit ]] && step=$1 && shift
if [[ $step == python3* ]]; then
  if [[ $1 == -c ]]; then step=version; else step=python-$2; fi
  set -- "${0##*/}" "$@"
fi

own=$FAKE_CLOUD/$step
[[ ${WORKER-0} == 0 ]] || own+=-$WORKER
{ printf '%s\0' "$@" && echo; } >>"$own.calls"
if [[ -f $own.script ]]; then
  eval "$(sed -n "$(wc -l <"$own.calls")p" "$own.script")"
fi

if [[ $step == python-venv || $step == python-virtualenv ]]; then
  venv=${*: -1}
  mkdir -p "$venv/bin"
  ln -s "$(realpath "$0")" "$venv/bin/pip"
  ln -s "$(realpath "$0")" "$venv/bin/tpukit"
fi
