"""`Embedding`, `EmbeddingBag`, and their collections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from paramesh._arrays import as_array, as_count, as_floats
from paramesh._job import Job
from paramesh._settings import Consistency, Dtype, Init, Normal, Reduce
from paramesh._tables import Table
from paramesh.torch._rows import Declaration, Flight, Lookup, Rows, as_ids

Mode: TypeAlias = Literal["sum", "mean", "max"]
Input: TypeAlias = Tensor | Sequence[Any]
M = TypeVar("M", bound="TableModule")

# A bag's sparse gradient has a row for each id in it, which costs more than it saves once it is out of the cache.
_MOST_SPARSE_FLOATS = 1 << 20
_STANDARD_NORMAL = Normal()


class TableModule(nn.Module):
    """What `Embedding` and `EmbeddingBag` share."""

    def __init__(
        self,
        job: Job,
        name: str,
        *,
        dim: int,
        padding_idx: int | None = None,
        init: Init = _STANDARD_NORMAL,
        seed: int = 0,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        dtype: Dtype = "f32",
        ttl: int | None = None,
        min_count: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(init, Init):
            raise TypeError("init must be an initializer, such as paramesh.Normal(); from_pretrained takes a weight")
        declaration = Declaration(as_count(dim, "dim"), init, seed, consistency, reduce, dtype, ttl, min_count)
        # The table is declared later, but a wrong setting is reported here.
        declaration.encode(None)
        self._rows = Rows.of(job, name, declaration)
        self._is_frozen = False
        self._pretrained_rows: int | None = None
        self._prefetched: Lookup | None = None
        self.embedding_dim, self.padding_idx = dim, padding_idx

    @classmethod
    def from_pretrained(
        cls: type[M],
        job: Job,
        name: str,
        weight: Tensor | ArrayLike,
        *,
        freeze: bool = False,
        padding_idx: int | None = None,
        **settings: Any,
    ) -> M:
        """Makes a module whose table starts with the rows of `weight`, for the ids from 0 on.

        A table that exists already, as after a resume, keeps its rows. Unlike torch's, the module is trained unless
        `freeze` is given. A negative `padding_idx` counts from the end. The other settings are the constructor's.
        """
        values = as_array(weight.detach().cpu() if isinstance(weight, Tensor) else weight)
        if values.ndim != 2:
            raise ValueError(f"weight must have shape (rows, dim), but has shape {values.shape}")
        if padding_idx is not None and padding_idx < 0:
            padding_idx += len(values)
        first_values = as_floats(values, values.shape, "weight").reshape(values.shape).copy()
        module = cls(job, name, dim=values.shape[1], padding_idx=padding_idx, **settings)
        module._rows.first_values, module._pretrained_rows = first_values, len(values)
        return module.requires_grad_(not freeze)

    @property
    def table(self) -> Table:
        """The table on the servers, for `pull`, `items` and the rest of the numpy interface."""
        self._rows.steps.settle()
        return self._rows.table

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        """Freezes or thaws the table. It must be called on this module, since a parent's reaches only parameters."""
        self._is_frozen = not requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients that have accumulated for the table."""
        self._rows.anchor.grad = None

    def extra_repr(self) -> str:
        """Names the table when the model is printed."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self._rows.name!r}, dim={self.embedding_dim}{padding}"

    def _lookup(self, ids: Tensor) -> Lookup:
        return Lookup(self._rows, ids, self.padding_idx)

    def _weight(self, lookup: Lookup) -> Tensor:
        return lookup.weight(torch.is_grad_enabled() and not self._is_frozen, self.training)

    def _output(self, lookup: Lookup) -> Tensor:
        return functional.embedding(lookup.places, self._weight(lookup), sparse=lookup.is_sparse)

    def _first_rows(self, count: int | None) -> Tensor:
        count = self._pretrained_rows if count is None else count
        if count is None:
            raise TypeError("to_torch needs num_embeddings, since this table was not made by from_pretrained")
        weight = self.table.pull(np.arange(count))
        if (padding := self._padding_within(count)) is not None:
            weight[padding] = self.table.pull(padding, missing="zeros")
        return torch.from_numpy(weight)

    def _padding_within(self, count: int) -> int | None:
        return self.padding_idx if self.padding_idx is not None and 0 <= self.padding_idx < count else None


def look_up(inputs: Sequence[tuple[TableModule, Tensor]]) -> list[Lookup]:
    """Returns a lookup for each input, and sends in one round trip those that were not sent early."""
    lookups, unsent = [], []
    for module, ids in inputs:
        module._rows.steps.settle()
        lookup = module._prefetched
        if lookup is None or not lookup.serves(as_ids(ids)):
            lookup = module._lookup(ids)
            unsent.append(lookup)
        lookups.append(lookup)
    if unsent:
        Flight(unsent)
    return lookups


class Embedding(TableModule):
    """`nn.Embedding` with a row for any 64-bit id, held on the servers.

    It has no parameters: give the module itself to an optimizer of `paramesh.torch`, before the first forward pass.

    Args:
        job: The job whose servers hold the table.
        name: The table's name. Modules that give the same one share the table.
        dim: The floats in a row.
        padding_idx: An id that gets no gradient, and reads as zeros unless it has a pretrained row.
        init: What a row is before it is trained. Default `Normal(0, 1)`, as in torch.
        seed: Varies a random `init`.
        consistency: `"sync"`, `"async"` or `Stale(n)`.
        reduce: Whether a synchronous step applies the `"mean"` or the `"sum"` of the workers' gradients.
        dtype: `"bf16"` stores and sends the weights at half size. The output is float32 either way.
        ttl: A row that is not trained for this many steps reads as new, and its memory is reused.
        min_count: An id gets its row only in this step with a gradient for it.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Returns float32 of shape `input.shape + (dim,)`, on the device of `input`."""
        return self._output(*look_up([(self, input)]))

    def to_torch(self, num_embeddings: int | None = None) -> nn.Embedding:
        """Copies the rows of the ids `range(num_embeddings)` into a plain module. Default: the pretrained ones."""
        weight = self._first_rows(num_embeddings)
        plain: nn.Embedding = nn.Embedding.from_pretrained(
            weight, freeze=False, padding_idx=self._padding_within(len(weight))
        )
        return plain


class EmbeddingBag(TableModule):
    """`nn.EmbeddingBag` with a row for any 64-bit id, held on the servers.

    `mode` and `include_last_offset` are torch's, and `padding_idx` is left out of its bag as in torch. The other
    arguments are those of `Embedding`.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        *,
        dim: int,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        init: Init = _STANDARD_NORMAL,
        seed: int = 0,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        dtype: Dtype = "f32",
        ttl: int | None = None,
        min_count: int = 1,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f'mode must be "sum", "mean" or "max", but is {mode!r}')
        super().__init__(
            job,
            name,
            dim=dim,
            padding_idx=padding_idx,
            init=init,
            seed=seed,
            consistency=consistency,
            reduce=reduce,
            dtype=dtype,
            ttl=ttl,
            min_count=min_count,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Returns float32 of shape `(bags, dim)`, on the device of `input`.

        The bags are the rows of a 2D `input`, or the runs of a 1D one that start at `offsets`.
        """
        return self._output(look_up([(self, input)])[0], offsets, per_sample_weights)

    def _output(
        self, lookup: Lookup, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        is_small = lookup.places.numel() * self.embedding_dim <= _MOST_SPARSE_FLOATS
        return functional.embedding_bag(
            lookup.places,
            self._weight(lookup),
            None if offsets is None else as_ids(offsets),
            mode=self.mode,
            sparse=lookup.is_sparse and self.mode != "max" and is_small,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=lookup.padding_place,
        )

    def to_torch(self, num_embeddings: int | None = None) -> nn.EmbeddingBag:
        """Copies the rows of the ids `range(num_embeddings)` into a plain module. Default: the pretrained ones."""
        weight = self._first_rows(num_embeddings)
        return nn.EmbeddingBag.from_pretrained(
            weight,
            freeze=False,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self._padding_within(len(weight)),
        )

    def extra_repr(self) -> str:
        """Names the table when the model is printed."""
        return f"{super().extra_repr()}, mode={self.mode!r}"


def arguments(input: Input) -> tuple[Any, ...]:
    """The arguments of a forward pass, of which the first is the ids."""
    return tuple(input) if isinstance(input, tuple | list) and input else (input,)


class Collection(nn.Module, Generic[M]):
    """What the two collections share."""

    _kind: ClassVar[type[TableModule]]

    def __init__(self, job: Job, tables: Mapping[str, int | M], **settings: Any) -> None:
        super().__init__()
        kind: Any = self._kind
        self._members: dict[str, M] = {
            name: table if isinstance(table, kind) else kind(job, name, dim=table, **settings)
            for name, table in tables.items()
        }
        # An `nn.ModuleDict` would refuse a table named "items", or with a dot.
        self._list = nn.ModuleList(self._members.values())

    def __getitem__(self, name: str) -> M:
        """The module for one of the features."""
        if name not in self._members:
            raise KeyError(f"this collection has no feature {name!r}; it has {list(self._members)}")
        return self._members[name]

    def requires_grad_(self, requires_grad: bool = True) -> Collection[M]:
        """Freezes or thaws every table."""
        for module in self._list:
            module.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients that have accumulated for the tables."""
        for module in self._list:
            module.zero_grad()

    def forward(self, features: Mapping[str, Input]) -> dict[str, Tensor]:
        """Looks up some or all of the features in one round trip, and returns each one's output under its name."""
        calls = {name: (self[name], arguments(input)) for name, input in features.items()}
        lookups = look_up([(module, inputs[0]) for module, inputs in calls.values()])
        pairs = zip(calls.items(), lookups, strict=True)
        return {name: module._output(lookup, *inputs[1:]) for (name, (module, inputs)), lookup in pairs}


class EmbeddingCollection(Collection[Embedding]):
    """Many `Embedding`s that are looked up in one round trip. Its input is `{name: ids}`.

    Args:
        job: The job whose servers hold the tables.
        tables: For each feature, the dim of a table of that name, or a module that is already made.
        settings: What `Embedding` takes, for the modules that are made here.
    """

    _kind = Embedding


class EmbeddingBagCollection(Collection[EmbeddingBag]):
    """Many `EmbeddingBag`s that are looked up in one round trip.

    Its input has for each name 2D `ids`, `(ids, offsets)` or `(ids, offsets, per_sample_weights)`.

    Args:
        job: The job whose servers hold the tables.
        tables: For each feature, the dim of a table of that name, or a module that is already made.
        settings: What `EmbeddingBag` takes, such as `mode`, for the modules that are made here.
    """

    _kind = EmbeddingBag
