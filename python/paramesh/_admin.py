"""`Admin`, an operator's handle on any cluster."""

from __future__ import annotations

import json
import os
from typing import Any

from paramesh import _native
from paramesh._arrays import as_count
from paramesh._checkpoints import Checkpoint, Url, checkpoint


class Admin:
    """An operator's handle on a cluster. It takes no part in the job, and works before the cluster has formed.

    Args:
        scheduler: Its `host:port`. Default `PARAMESH_SCHEDULER`.
        token: The cluster's secret. Default `PARAMESH_TOKEN` or `PARAMESH_TOKEN_FILE`.
        timeout: A call fails once the scheduler has said nothing for this many seconds.
    """

    def __init__(self, scheduler: str | None = None, *, token: str | None = None, timeout: float = 30.0) -> None:
        if not (scheduler := scheduler or os.environ.get("PARAMESH_SCHEDULER")):
            raise ValueError("no scheduler was given: pass its host:port, or set PARAMESH_SCHEDULER")
        self._native = _native.Admin(scheduler, token, timeout)

    def status(self) -> dict[str, Any]:
        """Returns what `paramesh status --json` prints."""
        return dict(json.loads(self._native.status()))

    def stacks(self, node_id: str) -> dict[str, Any]:
        """Returns what the actors and threads of a node, or of `"scheduler"`, are doing."""
        return dict(json.loads(self._native.stacks(node_id)))

    def wait(self, *, timeout: float = 300.0) -> dict[str, Any]:
        """Returns the status once the cluster is ready, nothing is moving and every partition has all its copies."""
        return dict(json.loads(self._native.settled(timeout)))

    def scale_out(self, to: int) -> None:
        """Announces that the cluster will have `to` servers, and returns at once. A `LocalCluster` starts them."""
        self._native.scale_out(as_count(to, "to"))

    def roll_back_scale_out(self) -> None:
        """Calls off the scale-out that is in progress."""
        self._native.roll_back_scale_out()

    def scale_in(self, *node_ids: str) -> None:
        """Tells these servers to hand over their partitions and exit, and returns at once."""
        self._native.scale_in(list(node_ids))

    def evict(self, node_id: str) -> None:
        """Treats a server or a worker as lost, for good. A server with a partition's only copy is refused."""
        self._native.evict(node_id)

    def save(self, url: Url) -> Checkpoint:
        """Takes a checkpoint while training goes on, and returns when it is complete."""
        return checkpoint(self._native.save(os.fspath(url)))

    def restore(self, url: Url, *, force: bool = False) -> Checkpoint:
        """Replaces the model with a checkpoint, and evicts the workers. A cluster that holds rows needs `force`."""
        return checkpoint(self._native.restore(os.fspath(url), force))

    def stop(self) -> None:
        """Ends the job. The scheduler and the servers exit, and what is not in a checkpoint is gone."""
        self._native.stop()
