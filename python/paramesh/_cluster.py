"""A cluster inside this process, and an operator's handle on any cluster."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, Literal

from paramesh import _native
from paramesh._arrays import as_count
from paramesh._checkpoints import Checkpoint, Url, checkpoint
from paramesh._job import Job
from paramesh._lifetime import Ending


def _setting(value: int | None, name: str) -> int | None:
    """Checks a count or, if none was given, reads it from the environment."""
    variable = f"PARAMESH_{name.upper()}"
    if value is None and (text := os.environ.get(variable)):
        if not text.isdecimal():
            raise ValueError(f"{variable} must be a number from 0, but is {text!r}")
        value = int(text)
    return None if value is None else as_count(value, name)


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


class LocalCluster:
    """A scheduler and servers on threads of this process. Closing it, or leaving its `with` block, ends the job.

    Args:
        servers: They are named `server-0`, `server-1` and so on. Default `PARAMESH_SERVERS`, else 1.
        workers: How many workers the job starts with.
        replicas: Copies of each partition, the primary included. Default `PARAMESH_REPLICAS`, else 1.
        partitions: How many the ids are spread over. Default `PARAMESH_PARTITIONS`, else 256.
        threads: Shards for each server. Default `PARAMESH_THREADS`, else 1.
        memory_limit: Bytes for each server. Default: no limit.
        listen: The scheduler's `host:port`. Default: a free port on loopback.
        job: The job's name. Default `PARAMESH_JOB`, else `"paramesh"`.
        token: A secret that every connection needs. Default `PARAMESH_TOKEN` or `PARAMESH_TOKEN_FILE`.
        on_worker_loss: Whether steps wait for a lost worker's replacement, go on without it, or end the job.
        heartbeat_timeout: Seconds of silence after which a node is lost. Default 3.
        formation_timeout: Seconds to wait for the first workers, and for a replacement. Default 300.
        step_timeout: Seconds that a call waits for a worker that is alive but busy. Default 1,800.
    """

    def __init__(
        self,
        *,
        servers: int | None = None,
        workers: int = 1,
        replicas: int | None = None,
        partitions: int | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        listen: str | None = None,
        job: str | None = None,
        token: str | None = None,
        on_worker_loss: Literal["wait", "continue", "fail"] = "wait",
        heartbeat_timeout: float | None = None,
        formation_timeout: float | None = None,
        step_timeout: float | None = None,
    ) -> None:
        settings = {
            "servers": _setting(servers, "servers"),
            "workers": as_count(workers, "workers"),
            "replicas": _setting(replicas, "replicas"),
            "partitions": _setting(partitions, "partitions"),
            "threads": _setting(threads, "threads"),
            "memory_limit": None if memory_limit is None else as_count(memory_limit, "memory_limit", 64),
            "listen": listen,
            "job": job or os.environ.get("PARAMESH_JOB") or None,
            "token": token,
            "on_worker_loss": on_worker_loss,
            "heartbeat_timeout": heartbeat_timeout,
            "formation_timeout": formation_timeout,
            "step_timeout": step_timeout,
        }
        self._token = token
        self._native = native = _native.Cluster(settings)
        self._ending = Ending(self, lambda _: native.close())

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """The scheduler's `host:port`, at which other processes can `connect`."""
        return self._native.address()

    @functools.cached_property
    def admin(self) -> Admin:
        """For status, scaling and checkpoints."""
        return Admin(self.address, token=self._token)

    def connect(self, rank: int) -> Job:
        """Joins as the worker of `rank`. It does not wait for the other workers, so one thread can connect them all."""
        return Job(self._native.connect(as_count(rank, "rank")), self)

    def kill_server(self, node_id: str) -> None:
        """Stops a server as if its process had been killed."""
        self._native.kill_server(node_id)

    def close(self) -> None:
        """Ends the job, and returns when the ports are closed."""
        self._ending(False)


def local(*, servers: int | None = None, replicas: int | None = None, **settings: Any) -> Job:
    """Starts a `LocalCluster` with these settings, and joins it as worker 0. The cluster ends when that job does."""
    cluster = LocalCluster(servers=servers, replicas=replicas, **settings)
    try:
        return Job(cluster._native.connect(0), cluster, owns_cluster=True)
    except BaseException:
        cluster.close()
        raise
