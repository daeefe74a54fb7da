"""The processes that train together, as the variable TF_CONFIG lists them for either engine."""

import json
import os

from tpukit.errors import UsageError


def described() -> tuple[list[str], int]:
    """Their addresses, the first of which is the chief's, and the place of this one among them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster", {})
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, [])))]
        if len(tasks) < 2:
            return [], 0
        own = config["task"]["type"], int(config["task"]["index"])
        return [cluster[job][index] for job, index in tasks], tasks.index(own)
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UsageError(
            f"TF_CONFIG must be JSON with a cluster, and a task that is in it: {error!r}"
        ) from None
