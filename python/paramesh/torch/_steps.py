"""When a job's clock ticks: once an iteration, however many optimizers there are."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from paramesh._job import Job

if TYPE_CHECKING:
    from paramesh.torch._owner import Owner
    from paramesh.torch._rows import Rows


class Steps:
    """What the modules and optimizers of one job share.

    An iteration ends when every optimizer has stepped. If only some have, it ends as soon as the model is used, the
    workers meet, or one of the optimizers steps again. After the tick, the dense parameters are pulled.
    """

    def __init__(self, job: Job) -> None:
        # The job holds this, so everything that leads back to the job is held weakly.
        self._job = job._native
        self._owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._stepped: set[int] = set()
        self._clock = job.clock
        self._names: dict[str, weakref.ref[torch.Tensor]] = {}
        self.rows: weakref.WeakValueDictionary[str, Rows] = weakref.WeakValueDictionary()

    @staticmethod
    def of(job: Job) -> Steps:
        """The one that belongs to `job`."""
        if not isinstance(job, Job):
            raise TypeError(f"job must come from paramesh.connect or paramesh.local, but is {job!r}")
        if not isinstance(job._follower, Steps):
            job._follower = Steps(job)
        return job._follower

    def name(self, wanted: str, parameter: torch.Tensor) -> str:
        """The name of a dense parameter's tensor. Workers that make their optimizers in one order get the same."""
        for name, known in self._names.items():
            if known() is parameter:
                return name
        name, count = wanted, 1
        while name in self._names or name in self.rows:
            count += 1
            name = f"{wanted}#{count}"
        self._names[name] = weakref.ref(parameter)
        return name

    def add(self, owner: Owner) -> None:
        """Iterations wait for `owner` from now on, and no longer for an optimizer that it replaces."""
        for other in list(self._owners):
            if other is not owner and other._overlaps(owner):
                self._owners.discard(other)
        self._owners.add(owner)

    def begin(self, owner: Owner) -> None:
        """`owner` is about to push."""
        if id(owner) in self._stepped or self._clock != self._job.clock():
            self.settle()

    def end(self, owner: Owner) -> None:
        """`owner` has pushed, or has been told to skip this iteration."""
        self._stepped.add(id(owner))
        if all(id(other) in self._stepped for other in self._owners):
            self.settle()

    def settle(self) -> None:
        """Ends the iteration if any optimizer has stepped in it, and brings the dense parameters up to the clock."""
        if self._stepped and self._clock == self._job.clock():
            self._job.step(None)
        self._stepped.clear()
        if self._clock != self._job.clock():
            self.after_load()

    def after_load(self) -> None:
        """Pulls every dense parameter, in one round trip."""
        self._stepped.clear()
        clock = self._job.clock()
        dense = [pair for owner in self._owners for pair in owner._dense.items()]
        if dense:
            pulled = self._job.pull([tensor._pull_part()[0] for _, tensor in dense], None)
            for (parameter, _), values in zip(dense, pulled, strict=True):
                # Through `data`, so that a graph that is still alive, and whose weights did not move, stays valid.
                parameter.data.copy_(torch.from_numpy(values).view(parameter.shape))
        self._clock = clock


class Settle:
    """A forward pre-hook that settles the job's step. A copy does nothing, as no optimizer owns a copied model."""

    def __init__(self, steps: Steps | None = None) -> None:
        self._steps = steps

    def __call__(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._steps is not None:
            self._steps.settle()

    def __reduce__(self) -> tuple[type[Settle], tuple[()]]:
        return Settle, ()
