#!/usr/bin/env bash
# The launcher's end on each worker that runs the job.
# gcloud runs a command again when its connection drops, so each is safe to repeat.
set -euo pipefail

checkout=$HOME/tpukit-checkout.tar.gz
archive=$HOME/tpukit-job.tar.gz
job=$HOME/tpukit-job
lock=$HOME/tpukit-job.lock # Held for as long as any process of the job lives.
visit=$HOME/tpukit-job.visit # Its time tells watchdog.sh that a launcher is in touch.
watchdog=${VM_ROOT-}/run/tpukit-watchdog.lock
busy=75

is_held() { [[ -f $1 ]] && ! flock --nonblock --shared "$1" true; }

worker_number() {
  curl --silent --show-error --fail --max-time 30 --header 'Metadata-Flavor: Google' \
    http://metadata.google.internal/computeMetadata/v1/instance/attributes/agent-worker-number
}

# Workers that were started together have the same attempt.
start() {
  local attempt=$1 workers=$2 worker=0
  trap 'rm -f "$checkout" "$archive"' EXIT # The second holds the secrets.
  if [[ -f $job/attempt && $(<"$job/attempt") == "$attempt" ]]; then return; fi
  [[ -f $archive ]]
  exec 9>"$lock"
  if ! flock --wait 1 9; then
    tar -xzOf "$archive" flags | cmp -s - "$job/flags" || exit "$busy"
    return
  fi
  if ((workers > 1)); then worker=$(worker_number); fi
  rm -rf "$job"
  mkdir -m 700 "$job"
  tar -xzmf "$checkout" -C "$job"
  tar -xzmf "$archive" -C "$job"
  echo "$worker" >"$job/worker"
  if ((workers == 1)); then go; fi
  touch "$job/log"
  setsid bash "$job/checkout/tools/launcher/job.sh" run </dev/null >>"$job/log" 2>&1 &
  echo $! >"$job/pid"
  echo "$attempt" >"$job/attempt"
}

run() {
  mapfile -d '' flags <"$job/flags"
  mapfile -d '' extras <"$job/extras"
  mapfile -d '' variables <"$job/variables"
  rm "$job/variables"
  local status=0 stopped=false
  trap 'stopped=true' TERM # Outlive a stopped job, to record its status.
  export TPU_LOG_DIR=$job/libtpu
  mkdir "$TPU_LOG_DIR"
  install_and_train 2>&1 | hide_secrets || status=$?
  # A worker that is shut down can crash as it saves, if another has gone first.
  if $stopped && ((status)); then status=143; fi
  # 1 is what `doctor` fails with, and above 128 is a crash. The other failures explain themselves.
  if ((status == 1 || status > 128 && status != 143)); then show_libtpu_log | hide_secrets; fi
  echo "$status" >"$job/status.new"
  mv "$job/status.new" "$job/status"
}

install_and_train() {
  export PYTHONUNBUFFERED=1 "${variables[@]}"
  local install=$job/checkout/tools/install_tpu.sh tpukit
  tpukit=$(bash "$install" --where "${extras[@]}")/bin/tpukit
  bash "$install" "${extras[@]}" || return
  if [[ $(<"$job/worker") == 0 ]] && ! is_held "$watchdog"; then
    echo "No watchdog runs on this VM, so it will not delete itself."
  fi
  wait_for_go
  "$tpukit" doctor "${flags[@]}" && exec "$tpukit" train "${flags[@]}"
}

# JAX gives the workers only minutes to meet, and their installs can differ by more. If the launcher
# has gone, they try their luck.
wait_for_go() {
  touch "$job/installed"
  local deadline=$((SECONDS + 20 * 60))
  until [[ -f $job/go ]] || ((SECONDS > deadline)); do sleep 0.2; done
  go
}

go() { touch "$job/go"; }

# It is about to be deleted with the VM.
show_libtpu_log() {
  local lines
  if lines=$(grep -hsE '^[WEF][0-9]{4} ' "$TPU_LOG_DIR"/*.INFO); then
    echo "The last warnings and errors in libtpu's log:"
    tail -n 30 <<<"$lines"
  fi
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

# The state is installing, waiting, running, gone or an exit status. It is read before the log's
# size, so the report of an ended job counts the whole log.
report() {
  local state=installing
  if [[ -f $job/installed ]]; then state=waiting; fi
  if [[ -f $job/go ]]; then state=running; fi
  is_held "$lock" || state=gone
  if [[ -f $job/status ]]; then state=$(<"$job/status"); fi
  printf '\ntpukit-job %s %s %s %s end\n' \
    "$(<"$job/worker")" "$(<"$job/attempt")" "$state" "$(wc -c <"$job/log")"
}

log() { printf '\ntpukit-log %s end\n' "$(tail -c "+$(($1 + 1))" "$job/log" | base64 -w 0)"; }

# A worker that waits for one that has died does not hear SIGTERM.
stop() {
  signal TERM
  flock --wait "$1" "$lock" true && return
  signal KILL
  flock --wait 30 "$lock" true
}

signal() {
  if is_held "$lock"; then kill "-$1" -- "-$(<"$job/pid")" || true; fi
}

case ${1-} in
  start) touch "$visit"; start "$2" "$3" ;;
  run) run ;;
  go) go ;;
  report) touch "$visit"; report ;;
  log) log "$2" ;;
  stop) stop "$2" ;;
  *) echo "Usage: $0 start ATTEMPT WORKERS|go|report|log OFFSET|stop SECONDS" >&2 && exit 2 ;;
esac
