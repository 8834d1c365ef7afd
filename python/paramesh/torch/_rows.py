"""A table as torch sees it: its declaration, the lookup of its rows, and their gradients until the next step."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paramesh._arrays import Floats
from paramesh._errors import Refused
from paramesh._job import Job
from paramesh._settings import Consistency, Dtype, Init, Optimizer, Reduce, encode
from paramesh._tables import PullPart, Table
from paramesh.torch._steps import Steps, as_job


@dataclass(frozen=True)
class Declaration:
    """All of a table's settings but its optimizer."""

    dim: int
    init: Init
    seed: int
    consistency: Consistency
    reduce: Reduce
    dtype: Dtype
    ttl: int | None
    min_count: int

    def encode(self, optimizer: Optimizer | None) -> str:
        """The settings as the native module takes them. It raises if one is wrong."""
        lifetime = self.dtype, self.ttl, self.min_count
        return encode(optimizer, self.init, self.seed, self.consistency, self.reduce, *lifetime)


class Rows:
    """One table of one job. The modules that name it share this.

    `anchor` stands for the table among an optimizer's parameters. It has no values of its own, but its `grad` has a row
    for each of `ids`, so torch's own code can unscale, clip and clear the gradient.
    """

    def __init__(self, job: Job, name: str, declaration: Declaration) -> None:
        self.job, self.name, self.declaration = job, name, declaration
        self.steps = Steps.of(job)
        self.first_values: Floats | None = None
        self.ids = torch.empty(0, dtype=torch.int64)
        self.anchor = torch.empty(0, declaration.dim, dtype=torch.float32, requires_grad=True)
        self.is_owned = False
        self._table: Table | None = None

    @staticmethod
    def of(job: Job, name: str, declaration: Declaration) -> Rows:
        """The one of that name, which is made if there is none."""
        known = NameRegistry.of(job).tables
        rows = known.get(name)
        if rows is None or (rows._table is not None and name not in job._known):
            rows = known[name] = Rows(job, name, declaration)
        if rows.declaration != declaration:
            raise Refused(f"another module has table {name!r} as {rows.declaration}, not {declaration}")
        return rows

    def _declare(self, optimizer: Optimizer | None) -> Table:
        wanted = self.declaration
        table = self.job._declare_table(self.name, wanted.dim, wanted.encode(optimizer), self.first_values)
        self._table, self.first_values = table, None
        return table

    def own(self, optimizer: Optimizer) -> None:
        """Declares the table with the optimizer that is to train it."""
        try:
            self._declare(optimizer)
        except Refused as error:
            if self._table is None or self.is_owned:
                raise
            raise Refused(f"{error}; make the optimizer before the module is first used") from None
        self.is_owned = True

    @property
    def table(self) -> Table:
        """The table. Without an optimizer it is opened as it is, or else declared with the default one."""
        if self._table is None:
            try:
                table = self.job.table(self.name)
            except Refused:
                return self._declare(None)
            if table.dim != self.declaration.dim:
                raise Refused(f"table {self.name!r} exists, and its dim is {table.dim}, not {self.declaration.dim}")
            self._table, self.first_values = table, None
        return self._table

    def accumulate(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        """Adds the gradient of some distinct ids to that of the earlier backward passes."""
        if not self.is_owned:
            message = f"table {self.name!r} is not trained: give its module to an optimizer of paramesh.torch"
            warnings.warn(message, stacklevel=1)
            return
        if (earlier := self.anchor.grad) is not None:
            ids, places = torch.cat([self.ids.to(ids.device), ids]).unique(return_inverse=True)
            both = torch.cat([earlier.to(ids.device), gradient])
            gradient = both.new_zeros(len(ids), both.shape[1]).index_add_(0, places, both)
        self.anchor.grad = None
        self.anchor.data = gradient.new_zeros(()).expand(gradient.shape)
        self.ids, self.anchor.grad = ids, gradient


class NameRegistry:
    """The names that one job's modules and optimizers use. Tables and dense tensors share one namespace."""

    def __init__(self) -> None:
        # A table's state refers to the job, so a strong reference here would keep the job from being collected.
        self.tables: weakref.WeakValueDictionary[str, Rows] = weakref.WeakValueDictionary()
        self._parameters: dict[str, weakref.ref[torch.Tensor]] = {}

    @staticmethod
    def of(job: Job) -> NameRegistry:
        """Returns the registry of `job`, and creates it on first use."""
        return _registries.setdefault(as_job(job), NameRegistry())

    def name_parameter(self, wanted: str, parameter: torch.Tensor) -> str:
        """Returns the name of a dense parameter's tensor on the servers: `wanted`, with a suffix if that is taken.

        Workers that create their optimizers in the same order get the same names.
        """
        for name, known in self._parameters.items():
            if known() is parameter:
                return name
        name, count = wanted, 1
        while name in self._parameters or name in self.tables:
            count += 1
            name = f"{wanted}#{count}"
        self._parameters[name] = weakref.ref(parameter)
        return name


_registries: weakref.WeakKeyDictionary[Job, NameRegistry] = weakref.WeakKeyDictionary()


def as_ids(ids: torch.Tensor) -> torch.Tensor:
    """Returns ids of any integer dtype as int64."""
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"ids must be a tensor of integers, but are a {type(ids).__name__}")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, but their dtype is {ids.dtype}")
    return ids.long()


class Lookup:
    """The distinct ids of one input to one table. `places` is the input, with each id replaced by its place there."""

    def __init__(self, rows: Rows, ids: torch.Tensor, padding_idx: int | None) -> None:
        self.rows = rows
        self.ids, self.places = as_ids(ids).unique(return_inverse=True)
        found = [] if padding_idx is None else (self.ids == padding_idx).nonzero().flatten().tolist()
        self.padding_place: int | None = found[0] if found else None
        self._flight: Flight | None = None
        self._part = 0

    @property
    def is_sparse(self) -> bool:
        """Whether backward may leave adding up each id's gradients to this class.

        On a CPU that saves a sort. Elsewhere the order of the sum, and so its bits, would vary.
        """
        return bool(self.ids.is_cpu)

    def parts(self) -> list[PullPart]:
        """What to pull. The padding id is asked for again, since it reads as zeros unless it has a stored row."""
        table, keys = self.rows.table, self.ids.cpu().numpy()
        parts = [table._pull_part(keys, "init")[0]]
        if self.padding_place is not None:
            parts.append(table._pull_part(keys[self.padding_place], "zeros")[0])
        return parts

    def serves(self, ids: torch.Tensor) -> bool:
        """Whether this lookup, which was sent early, is of `ids` and still fresh enough."""
        assert self._flight is not None
        is_fresh = self.rows.job.clock <= self._flight.clock + 1
        return is_fresh and torch.equal(self.ids[self.places].to(ids.device), ids)

    def weight(self, needs_gradient: bool, trains: bool) -> torch.Tensor:
        """Waits for a row for each distinct id, on their device. If it `trains`, backward accumulates its gradient."""
        assert self._flight is not None
        pulled = self._flight.pending.wait(None)
        values = pulled[self._part].reshape(-1, self.rows.declaration.dim)
        if self.padding_place is not None:
            values[self.padding_place] = pulled[self._part + 1]
        weight = torch.from_numpy(values).to(self.ids.device)
        if needs_gradient:
            weight.requires_grad_()
            if trains:
                weight.register_post_accumulate_grad_hook(self._hand_over)
        return weight

    def _hand_over(self, weight: torch.Tensor) -> None:
        ids, gradient, weight.grad = self.ids, weight.grad, None
        assert gradient is not None
        if gradient.is_sparse:
            gradient = torch.zeros_like(weight).index_add_(0, gradient._indices()[0], gradient._values())
        if self.padding_place is not None:
            kept = ids != ids[self.padding_place]
            ids, gradient = ids[kept], gradient[kept]
        self.rows.accumulate(ids, gradient.detach())


class Flight:
    """Sends some lookups, at least one, in one round trip."""

    def __init__(self, lookups: Sequence[Lookup], *, for_next_step: bool = False) -> None:
        rows = lookups[0].rows
        rows.steps.settle()
        parts: list[PullPart] = []
        for lookup in lookups:
            lookup._flight, lookup._part = self, len(parts)
            parts += lookup.parts()
        self.clock = rows.job.clock
        self.pending = rows.job._native.start_pull(parts, for_next_step)
