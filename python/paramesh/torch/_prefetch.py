"""Looking up the next batch while this one is computed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from paramesh._settings import Stale
from paramesh.torch._modules import Collection, TableModule, arguments
from paramesh.torch._rows import Flight, Lookup

B = TypeVar("B")


def _send(inputs: Mapping[nn.Module, Any]) -> dict[TableModule, Lookup]:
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
    for table in (module._rows.table for module in wanted):
        if table.consistency in ("sync", Stale(0)):
            raise ValueError(
                f"table {table.name!r} allows no staleness, so its next rows do not exist yet; "
                'prefetch needs consistency="async" or paramesh.Stale(1) and more'
            )
    lookups = {module: module._lookup(arguments(input)[0]) for module, input in wanted.items()}
    if lookups:
        Flight(list(lookups.values()), for_next_step=True)
    return lookups


def _serve(batch: B, lookups: dict[TableModule, Lookup]) -> Iterator[B]:
    for module, lookup in lookups.items():
        module._prefetched = lookup
    try:
        yield batch
    finally:
        for module in lookups:
            module._prefetched = None


def prefetch(batches: Iterable[B], inputs: Callable[[B], Mapping[nn.Module, Any]]) -> Iterator[B]:
    """Yields `batches`, with the lookups of the next one already under way.

    The rows miss the update of the batch before theirs, so the tables must be `"async"`, or `Stale(n)` with `n` at
    least 1, whose bound still holds. A module that is then called with other ids looks them up as usual.

    Args:
        batches: Any iterable, such as a `DataLoader`.
        inputs: Gives for a batch `{module: input}`: what each module or collection will be called with.
    """
    ready: Iterable[B] = ()
    for batch in batches:
        following = _serve(batch, _send(inputs(batch)))
        yield from ready
        ready = following
    yield from ready
