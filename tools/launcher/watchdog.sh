#!/usr/bin/env bash
# The VM's startup script: it deletes a VM that its launcher has abandoned. Google runs it at every
# boot, so it is there even if the launcher died while the VM was still being waited for.
#
# watchdog.py puts these above it:
: "${resource:?}" "${idle_minutes:?}" "${unattended_minutes:?}"
set -u
shopt -s nullglob
root=${VM_ROOT-} # Set only by the tests.

metadata() {
  curl --silent --show-error --fail --max-time 30 --header 'Metadata-Flavor: Google' \
    "http://metadata.google.internal/computeMetadata/v1/instance/$1"
}

# tpu_api METHOD RESOURCE. An image's gcloud can be older than the commands for these calls.
tpu_api() {
  local pattern='"access_token": *"([^"]+)"'
  [[ $(metadata service-accounts/default/token) =~ $pattern ]] || return
  curl --silent --show-error --max-time 60 --header @- --request "$1" \
    "https://tpu.googleapis.com/v2/$2" <<<"Authorization: Bearer ${BASH_REMATCH[1]}"
}

is_being_created() {
  local pattern='"state": *"(CREATING|PROVISIONING)"'
  [[ $(tpu_api GET "${resource%\?*}") =~ $pattern ]]
}

job_is_running() {
  local lock
  for lock in "$root"/home/*/tpukit-job.lock; do
    flock --nonblock --shared "$lock" true || return 0
  done
  return 1
}

# Changes whenever a launcher is in touch.
visits() {
  local visit
  for visit in "$root"/home/*/tpukit-job.visit; do stat --format=%y "$visit"; done
}

watch() {
  # Under TensorFlow only a pod's first worker has the job. Under JAX, all end together.
  local worker
  until worker=$(metadata attributes/agent-worker-number); do sleep 60; done
  [[ $worker == 0 ]] || return

  exec 9>"$root/run/tpukit-watchdog.lock" # Tells job.sh that this runs.
  flock --wait 5 9 || return
  # One worker can be up for hours before the whole slice is, and no launcher can come until then.
  while is_being_created; do sleep 60; done
  local unattended=0 idle=0 seen='' latest
  while sleep 60; do
    latest=$(visits)
    if [[ $latest == "$seen" ]]; then ((++unattended, ++idle)); else unattended=0 idle=0; fi
    seen=$latest
    job_is_running && idle=0
    if ((idle >= idle_minutes || unattended >= unattended_minutes)); then
      echo "No launcher for $unattended minutes, and no job for $idle. Deleting this VM."
      tpu_api DELETE "$resource" # If that fails, any job carries on. It is tried again.
    fi
  done
}

trap '' HUP
watch </dev/null >>"$root/var/log/tpukit-watchdog.log" 2>&1 &
