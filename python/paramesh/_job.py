"""A worker's handle on the job."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from paramesh import _native
from paramesh._arrays import Floats, as_array, as_count, as_floats, as_names
from paramesh._checkpoints import Checkpoint, Url, checkpoint
from paramesh._errors import Error
from paramesh._lifetime import Ending
from paramesh._settings import Consistency, Dtype, Init, Optimizer, Reduce, encode
from paramesh._tables import Missing, Pending, PullPart, PushPart, Table, Tensor

K = TypeVar("K", bound=Table | Tensor | str)

# A failing program does not wait longer than this to tell the scheduler, which will miss its heartbeats anyway.
_ABANDON_SECONDS = 2.0

_jobs: weakref.WeakSet[Job] = weakref.WeakSet()


class Follower(Protocol):
    """A framework that ends steps for the user, and keeps copies of tensors."""

    def settle(self) -> None:
        """Ends a step that is due to end, before the workers meet."""

    def after_load(self) -> None:
        """Pulls the copies again."""


class ClusterHandle(Protocol):
    """The members of `LocalCluster`, which this module cannot import because a `LocalCluster` creates jobs."""

    @property
    def address(self) -> str:
        """The scheduler's `host:port`."""

    @property
    def admin(self) -> Any:
        """The cluster's `paramesh.Admin`."""

    def connect(self, rank: int) -> Job:
        """Joins the cluster as the worker of `rank`."""

    def kill_server(self, node_id: str) -> None:
        """Stops a server as if its process had been killed."""

    def close(self) -> None:
        """Ends the job, and returns when the cluster's ports are closed."""


def open_jobs() -> list[Job]:
    """The jobs of this process that have not left."""
    return [job for job in _jobs if job._ending.is_open]


def _leave(native: _native.Job, own_cluster: ClusterHandle | None, failed: bool) -> None:
    try:
        if own_cluster is not None:
            own_cluster.close()
        elif not failed:
            native.finish()
    finally:
        # This does nothing to a worker that has finished, but one that was interrupted on the way is lost.
        with contextlib.suppress(Error):
            native.abandon(_ABANDON_SECONDS)


def _first_values(init: Init | ArrayLike | None) -> tuple[Init | None, Any]:
    if init is None or isinstance(init, Init):
        return init, None
    values = as_array(init)
    if values.dtype.kind not in "fiu":
        raise TypeError(f"init must be an initializer, such as paramesh.Normal(std=0.01), or an array, but is {init!r}")
    return None, values


class Job:
    """One worker, or one observer, of a job. `connect` and `local` make one.

    Any thread may use it. Use it in a `with` block: the worker then finishes at the end of the block, or counts as lost
    if an exception ends it. A `timeout` is in seconds, and replaces the cluster's step timeout for that call.
    """

    def __init__(
        self, native: _native.Job, cluster: ClusterHandle | None = None, *, owns_cluster: bool = False
    ) -> None:
        self._native, self._cluster = native, cluster
        # Not the handles themselves, which refer to the job and would keep it from being collected.
        self._known: dict[str, tuple[type[Table] | type[Tensor], _native.Store]] = {}
        self._follower: Follower | None = None
        self._ending = Ending(self, functools.partial(_leave, native, cluster if owns_cluster else None))
        _jobs.add(self)

    def __repr__(self) -> str:
        state = f"rank={self.rank}, clock={self.clock}" if self._ending.is_open else "closed"
        return f"<paramesh.Job {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a job and its tables cannot be copied or pickled; connect again in the other process")

    def __enter__(self) -> Job:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._ending(error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)))

    @property
    def rank(self) -> int:
        """This worker's rank. An observer's is 0."""
        return self._native.rank()

    @property
    def world_size(self) -> int:
        """How many workers the job started with. Those that join later may have ranks past it."""
        return self._native.world_size()

    @property
    def clock(self) -> int:
        """How many steps this worker has finished. A late joiner, a replacement and a resumed worker start past 0."""
        return self._native.clock()

    @property
    def cluster(self) -> ClusterHandle | None:
        """The cluster in this process that the job is on, or `None` if it came from `connect`."""
        return self._cluster

    def table(
        self,
        name: str,
        *,
        dim: int | None = None,
        optimizer: Optimizer | None = None,
        init: Init | ArrayLike | None = None,
        seed: int | None = None,
        consistency: Consistency | None = None,
        reduce: Reduce | None = None,
        dtype: Dtype | None = None,
        ttl: int | None = None,
        min_count: int | None = None,
    ) -> Table:
        """Declares a sparse table or, given only its name, opens it.

        A declaration creates the table if there is none. Otherwise every setting but the learning rate must agree.

        Args:
            name: Up to 256 bytes. Tables and tensors share their names.
            dim: The floats in a row, up to 65,536.
            optimizer: Default `SGD()`.
            init: What a row is before it is first written; default `Zeros()`. An array gives `dim`, and the rows of the
                ids from 0 on, which whoever creates the table writes once.
            seed: Varies a random `init`. Default 0.
            consistency: `"async"` (the default), `"sync"` or `Stale(n)`.
            reduce: How a synchronous table combines the workers' gradients: `"sum"` (the default) or `"mean"`.
            dtype: How weights are stored and sent: `"f32"` (the default), or `"bf16"` at half the size. A pull returns
                float32 either way.
            ttl: A row that is not written to for this many steps reads as new, and its memory is reused.
            min_count: An id gets its row only at this push, up to 256; in a synchronous table, in this step with a push
                to it. The gradients before that are dropped. Default 1.
        """
        init, rows = _first_values(init)
        settings = encode(optimizer, init, seed, consistency, reduce, dtype, ttl, min_count)
        return self._declare_table(name, dim, settings, rows)

    def _declare_table(self, name: str, dim: int | None, settings: str, rows: Floats | None) -> Table:
        dim = None if dim is None else as_count(dim, "dim")
        if rows is not None:
            what = f"the first values of table {name!r}"
            if rows.ndim != 2:
                raise ValueError(f"{what} must have shape (rows, dim), but have shape {rows.shape}")
            dim = rows.shape[1] if dim is None else dim
            rows = as_floats(rows, (len(rows), dim), what)
        native = self._native.table(name, dim, settings, rows)
        self._known[name] = Table, native
        return Table(self, native)

    def tensor(
        self,
        name: str,
        *,
        shape: int | Sequence[int] | None = None,
        optimizer: Optimizer | None = None,
        init: Init | ArrayLike | None = None,
        seed: int | None = None,
        consistency: Consistency | None = None,
        reduce: Reduce | None = None,
        dtype: Dtype | None = None,
    ) -> Tensor:
        """Declares a dense tensor or, given only its name, opens it.

        The settings are those of `table`. An array as `init` gives `shape`, and `shape=()` makes a scalar.
        """
        init, values = _first_values(init)
        axes = None if shape is None else [as_count(axis, "an axis", 64) for axis in np.atleast_1d(shape).tolist()]
        if values is not None:
            axes = list(values.shape) if axes is None else axes
            values = as_floats(values, tuple(axes), f"the first values of tensor {name!r}")
        native = self._native.tensor(name, axes, encode(optimizer, init, seed, consistency, reduce, dtype), values)
        self._known[name] = Tensor, native
        return Tensor(self, native)

    def drop_table(self, name: str) -> None:
        """Removes a table or a tensor, for all workers."""
        self._native.drop_table(name)
        self._known.pop(name, None)

    def _find(self, key: Table | Tensor | str, is_table: bool) -> Table | Tensor:
        if isinstance(key, Table | Tensor):
            return key
        if key in self._known:
            kind, native = self._known[key]
            return kind(self, native)
        return self.table(key) if is_table else self.tensor(key)

    def _pull_parts(
        self, pulls: Mapping[K, ArrayLike | None], missing: Missing
    ) -> tuple[list[PullPart], Callable[[list[Floats]], dict[K, Floats]]]:
        parts, shapes = [], {}
        for key, ids in pulls.items():
            stored = self._find(key, ids is not None)
            if isinstance(stored, Table) and ids is not None:
                part, shapes[key] = stored._pull_part(ids, missing)
            elif isinstance(stored, Tensor) and ids is None:
                part, shapes[key] = stored._pull_part()
            else:
                raise TypeError(f"a table is pulled with ids and a tensor with None, but {stored.name!r} was not")
            parts.append(part)
        return parts, lambda flat: {key: rows.reshape(shapes[key]) for key, rows in zip(shapes, flat, strict=True)}

    def _push_parts(self, pushes: Mapping[K, Any], lr: float | None) -> list[PushPart]:
        parts = []
        for key, value in pushes.items():
            is_pair = isinstance(value, tuple) and len(value) == 2
            stored = self._find(key, is_pair)
            if isinstance(stored, Tensor):
                parts.append(stored._push_part(value, lr))
            elif is_pair:
                parts.append(stored._push_part(value[0], value[1], lr))
            else:
                raise TypeError(f"the push for table {stored.name!r} must be a tuple of ids and gradients")
        return parts

    def pull(
        self, pulls: Mapping[K, ArrayLike | None], *, missing: Missing = "init", timeout: float | None = None
    ) -> dict[K, Floats]:
        """Pulls `{table: ids, tensor: None, ...}` in one round trip. The keys, handles or names, are the result's."""
        parts, convert = self._pull_parts(pulls, missing)
        return convert(self._native.pull(parts, timeout))

    def start_pull(self, pulls: Mapping[K, ArrayLike | None], *, missing: Missing = "init") -> Pending[dict[K, Floats]]:
        """Sends a `pull`, and returns without waiting for its answer."""
        parts, convert = self._pull_parts(pulls, missing)
        return Pending(self, self._native.start_pull(parts, False), convert)

    def push(
        self,
        pushes: Mapping[K, tuple[ArrayLike, ArrayLike] | ArrayLike],
        *,
        lr: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Pushes `{table: (ids, gradients), tensor: gradient, ...}` in one round trip. Keys are handles or names."""
        self._native.push(self._push_parts(pushes, lr), timeout)

    def start_push(
        self, pushes: Mapping[K, tuple[ArrayLike, ArrayLike] | ArrayLike], *, lr: float | None = None
    ) -> Pending[None]:
        """Sends a `push`, and returns without waiting. A worker's writes apply in the order in which they were sent."""
        return Pending(self, self._native.start_push(self._push_parts(pushes, lr)), lambda _: None)

    def step(self, *, timeout: float | None = None) -> None:
        """Finishes this worker's step. It does not wait for the other workers: the next synchronous pull does that."""
        self._native.step(timeout)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Waits until every worker has called it. Pushes that were sent before it are acknowledged after it."""
        if self._follower is not None:
            self._follower.settle()
        self._native.barrier(timeout)

    def leases(self, name: str, n: int) -> Iterator[int]:
        """Shares out the pieces `range(n)` among the workers that ask for `name`, and yields this worker's.

        A piece is done when the next is asked for, and a lost worker's is given out again. It ends when all are done.
        """
        pieces = self._native.leases(name, as_count(n, "n", 64))
        while (piece := pieces.next()) is not None:
            yield piece

    def status(self) -> dict[str, Any]:
        """Returns what `paramesh status --json` prints."""
        return dict(json.loads(self._native.status()))

    def save(self, url: Url, *, state: Any = None, timeout: float | None = None) -> Checkpoint:
        """Takes a checkpoint of every table, and returns when it is complete. All workers call it.

        `url` is a directory that all nodes share, or a URL such as `s3://bucket/path`. `state` is this worker's own,
        anything that makes up to 1 MiB of JSON, and comes back from `resume`.
        """
        text = "" if state is None else json.dumps(state)
        if self._follower is not None:
            self._follower.settle()
        return checkpoint(self._native.save(os.fspath(url), text, timeout))

    def resume(self, url: Url, *, timeout: float | None = None) -> Checkpoint | None:
        """Loads the newest checkpoint at `url`, and sets the clocks to its step. All workers call it.

        It returns `None` at once if there is no checkpoint or the cluster is already training, so the same code serves
        a first start, a restart, and a worker that replaces a lost one.
        """
        fields = self._native.resume(os.fspath(url), timeout)
        return None if fields is None else self._loaded(fields)

    def restore(
        self,
        url: Url,
        *,
        force: bool = False,
        tables: Iterable[str] | None = None,
        weights_only: bool = False,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Replaces the model with a checkpoint, and sets the clocks. All workers call it, with the same arguments.

        With `tables` or `weights_only` it warm-starts a model instead: the checkpoint's rows are written over the
        present ones, and clocks and other tables stay.

        Args:
            url: A checkpoint, or a directory whose newest is meant.
            force: Whether rows that the cluster holds may be replaced.
            tables: The tables and tensors to load. One that is not declared yet is declared as it was saved.
            weights_only: Whether to leave out the optimizer state, so that the tables may have other optimizers now.
            timeout: How long to wait for the other workers.
        """
        names = as_names(tables, "tables")
        return self._loaded(self._native.restore(os.fspath(url), force, names, weights_only, timeout))

    def _loaded(self, fields: dict[str, Any]) -> Checkpoint:
        if self._follower is not None:
            self._follower.after_load()
        return checkpoint(fields)

    def checkpoint_every(self, url: Url, seconds: float, *, keep: int = 3) -> None:
        """Has the scheduler take a checkpoint this often, and keep the newest `keep`. Any one worker may call it."""
        self._native.checkpoint_every(os.fspath(url), seconds, as_count(keep, "keep"))

    def finish(self) -> None:
        """Leaves cleanly: its pushes are acknowledged, and steps and barriers stop waiting for it.

        It raises `Timeout` if the scheduler is silent for 10 seconds meanwhile.
        """
        self._ending(False)

    def abandon(self) -> None:
        """Leaves as a lost worker, so that the cluster's `--on-worker-loss` applies."""
        self._ending(True)


def connect(
    scheduler: str | None = None,
    *,
    rank: int | None = None,
    job: str | None = None,
    role: Literal["worker", "observer"] = "worker",
    node_id: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> Job:
    """Joins a cluster, which need not be up yet. A worker waits until the job's first workers have all come.

    What is not given comes from the `PARAMESH_` variables, and else from those of torchrun, Slurm and other launchers.

    Args:
        scheduler: Its `host:port`, or several with commas between. Default `PARAMESH_SCHEDULER`.
        rank: The rank to take. Default `PARAMESH_RANK`, else the launcher's, else a lost worker's rank or the next.
        job: The job's name, which must be the scheduler's. Default `PARAMESH_JOB`, else `"paramesh"`.
        role: An `"observer"` reads without waiting for any step, holds up none, and cannot write.
        node_id: The name that `status` shows. A worker that restarts under its old id gets its rank back.
        token: The cluster's secret. Default `PARAMESH_TOKEN` or `PARAMESH_TOKEN_FILE`. TLS is set in the environment.
        timeout: Seconds that joining may take. Default: 300 to reach the scheduler, and then its formation timeout.
    """
    if role not in ("worker", "observer"):
        raise ValueError(f'role must be "worker" or "observer", but is {role!r}')
    rank = None if rank is None else as_count(rank, "rank")
    return Job(_native.Job(scheduler, rank, job, node_id, role == "observer", token, timeout))
