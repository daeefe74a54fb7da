#!/usr/bin/env bash
# The launcher's end on the VM: start | report OFFSET | stop.
# gcloud runs a command again when its connection drops, so each is safe to repeat.
set -euo pipefail

archive=$HOME/tpukit-job.tar.gz
job=$HOME/tpukit-job
lock=$HOME/tpukit-job.lock # Held for as long as any process of the job lives.
busy=75

start() {
  trap 'rm -f "$archive"' EXIT # It holds the secrets.
  [[ -f $archive ]]
  exec 9>"$lock"
  if ! flock --wait 1 9; then
    tar -xzOf "$archive" flags | cmp -s - "$job/flags" || exit "$busy"
    return
  fi
  rm -rf "$job"
  mkdir -m 700 "$job"
  tar -xzmf "$archive" -C "$job"
  setsid bash "$job/checkout/tools/launcher/job.sh" run </dev/null >"$job/log" 2>&1 &
  echo $! >"$job/pid"
}

run() {
  mapfile -d '' flags <"$job/flags"
  mapfile -d '' extras <"$job/extras"
  mapfile -d '' variables <"$job/variables"
  rm "$job/variables"
  trap : TERM # Outlive a stopped job, to record its status.
  local status=0
  install_and_train 2>&1 | hide_secrets || status=$?
  echo "$status" >"$job/status.new"
  mv "$job/status.new" "$job/status"
}

install_and_train() {
  export PYTHONUNBUFFERED=1 "${variables[@]}"
  local tpukit=${TPUKIT_VENV:-$HOME/tpukit-venv}/bin/tpukit
  bash "$job/checkout/tools/install_tpu.sh" "${extras[@]}" &&
    "$tpukit" doctor "${flags[@]}" &&
    exec "$tpukit" train "${flags[@]}"
}

# A value under 8 characters is a setting, and hiding every "1" would ruin the log.
hide_secrets() {
  trap '' TERM
  local line secret secrets
  mapfile -t secrets < <(printf '%s\n' "${variables[@]#*=}")
  while IFS= read -r line || [[ $line ]]; do
    for secret in "${secrets[@]}"; do
      ((${#secret} < 8)) || line=${line//"$secret"/[hidden]}
    done
    printf '%s\n' "$line"
  done
}

# The state is read before the log, so the report of an ended job has the whole log.
report() {
  local state=running
  if flock --nonblock "$lock" true; then state=gone; fi
  if [[ -f $job/status ]]; then state=$(<"$job/status"); fi
  printf '\ntpukit-job %s %s end\n' "$state" "$(tail -c "+$(($1 + 1))" "$job/log" | base64 -w 0)"
}

stop() {
  flock --nonblock "$lock" true || kill -TERM -- "-$(<"$job/pid")"
  flock --wait 300 "$lock" true
}

case ${1-} in
  start) start ;;
  run) run ;;
  report) report "$2" ;;
  stop) stop ;;
  *) echo "Usage: $0 start | report OFFSET | stop" >&2 && exit 2 ;;
esac
