"""A stand-in for curl on a VM of the stand-in gcloud. It opens no connection.

It answers as the metadata server and the TPU API would, and records the URLs that it was given.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import gcloud

METADATA = "http://metadata.google.internal/computeMetadata/v1/instance/"
ZONE = "https://tpu.googleapis.com/v2/projects/p/locations/us-b/"
TOKEN = "ya29.t0ken"


def metadata(path):
    return {
        "attributes/agent-worker-number": os.environ["WORKER"],
        "service-accounts/default/token": json.dumps({"access_token": TOKEN, "expires_in": 3599}),
    }[path]


def describe(resource):
    kind, name = resource.split("/")
    found = gcloud.load({"nodes": "tpu-vm", "queuedResources": "queued-resources"}[kind], name)
    is_slow = (gcloud.CLOUD / "other-workers-booting").exists()
    print(json.dumps({"state": {"state": "PROVISIONING"} if is_slow else found["state"]}, indent=2))


def delete(resource):
    node = gcloud.load("tpu-vm", Path(os.environ["VM_ROOT"]).parent.name)
    if not gcloud.may_delete(node["flags"].get("service-account", gcloud.DEFAULT_ACCOUNT)):
        print("Permission 'tpu.nodes.delete' denied")
        return
    os.setsid()  # to outlive the VM's processes, and finish the deletion
    match resource.replace("?", "/").split("/"):
        case ["nodes", name]:
            gcloud.delete_vm(name)
        case ["queuedResources", name, *query]:
            gcloud.delete_request(name, force=query == ["force=true"])


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--silent", "--show-error", "--fail"):
        parser.add_argument(flag, action="store_true")
    for flag in ("--max-time", "--header", "--request", "url"):
        parser.add_argument(flag)
    args = parser.parse_args()
    with open(gcloud.CLOUD / "urls", "a") as urls:
        print(args.url, file=urls)
    header = sys.stdin.read().strip() if args.header == "@-" else args.header
    if args.url.startswith(METADATA) and header == "Metadata-Flavor: Google":
        print(metadata(args.url.removeprefix(METADATA)), end="")
    elif args.url.startswith(ZONE) and header == f"Authorization: Bearer {TOKEN}":
        {"GET": describe, "DELETE": delete}[args.request](args.url.removeprefix(ZONE))
    else:
        sys.exit(f"curl: (22) {args.url} was refused")
