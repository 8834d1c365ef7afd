"""`prefetch`, which pulls the rows of the next batch while the current batch is computed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from paramesh._settings import Stale
from paramesh.torch._modules import Collection, TableModule, forward_arguments
from paramesh.torch._rows import BatchedPull, Lookup

B = TypeVar("B")


def _start_lookups(inputs: Mapping[nn.Module, Any]) -> dict[TableModule, Lookup]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"prefetch's function must return {{module: input}}, but returned a {type(inputs).__name__}")
    wanted = {}
    for module, input in inputs.items():
        if isinstance(module, Collection):
            wanted.update({module[name]: feature for name, feature in input.items()})
        elif isinstance(module, TableModule):
            wanted[module] = input
        else:
            raise TypeError(f"prefetch is for the modules of paramesh.torch, but was given {type(module).__name__}")
    for table in (module._table_state.table for module in wanted):
        if table.consistency in ("sync", Stale(0)):
            raise ValueError(
                f"table {table.name!r} allows no staleness, so its next rows do not exist yet; "
                'prefetch needs consistency="async" or paramesh.Stale(1) and more'
            )
    lookups = {module: module._lookup(forward_arguments(input)[0]) for module, input in wanted.items()}
    if lookups:
        BatchedPull(list(lookups.values()), for_next_step=True)
    return lookups


def _yield_with_lookups(batch: B, lookups: dict[TableModule, Lookup]) -> Iterator[B]:
    """Yields `batch` once. The modules can use the prefetched `lookups` until the caller asks for the next batch."""
    for module, lookup in lookups.items():
        module._prefetched = lookup
    try:
        yield batch
    finally:
        for module in lookups:
            module._prefetched = None


def prefetch(batches: Iterable[B], inputs: Callable[[B], Mapping[nn.Module, Any]]) -> Iterator[B]:
    """Yields each batch, with the lookups of the following batch already sent.

    Prefetched rows may miss the update from the preceding batch, so the tables must be `"async"`, or `Stale(n)` with
    `n` at least 1. The staleness bound still holds. A module that is called with other ids than the prefetched ones
    looks them up as usual.

    Args:
        batches: Any iterable, such as a `DataLoader`.
        inputs: A function from a batch to `{module: input}`, which says what each module or collection will be
            called with.
    """
    ready: Iterable[B] = ()
    for batch in batches:
        following = _yield_with_lookups(batch, _start_lookups(inputs(batch)))
        yield from ready
        ready = following
    yield from ready
