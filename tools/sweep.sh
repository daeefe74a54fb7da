#!/usr/bin/env bash
# Trains once for each value of a flag, each run in its own folder. An example to copy and change.
#
#   tools/sweep.sh gs://bucket/sweep learning_rate 1e-5 2e-5 5e-5 -- --flagfile=job.flags
#
# The same command resumes the sweep: a finished run exits at once.
set -uo pipefail

if (($# < 3)) || [[ $2 == -- || $3 == -- ]]; then
  echo "Usage: $0 OUTPUT_DIR FLAG VALUE... [-- FLAGS OF tpukit train]" >&2
  exit 2
fi
output_dir=${1%/}
flag=${2#--}
shift 2
values=()
while (($#)) && [[ $1 != -- ]]; do
  values+=("$1")
  shift
done
(($#)) && shift

result=0
for value in "${values[@]}"; do
  echo "== --$flag=$value" >&2
  tpukit train "$@" "--$flag=$value" "--output_dir=$output_dir/$flag-${value//\//_}"
  status=$?
  case $status in
    0) ;;
    3 | 4) # It diverged or ran out of memory, which the next value may not.
      echo "--$flag=$value failed with status $status." >&2
      result=$status
      ;;
    *) exit "$status" ;;
  esac
done
exit "$result"
