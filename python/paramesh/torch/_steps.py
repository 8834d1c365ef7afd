"""When a job's clock ticks: once an iteration, however many optimizers there are."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch

from paramesh._job import Job
from paramesh._tables import Tensor


class StepParticipant(Protocol):
    """What the end of a step needs from an optimizer."""

    _dense: dict[torch.Tensor, Tensor]

    def _owned_tensors(self) -> set[torch.Tensor]:
        """Returns a tensor for each table and each dense parameter that the optimizer owns."""


class Steps:
    """What the modules and optimizers of one job share.

    An iteration ends when every optimizer has stepped. If only some have, it ends as soon as the model is used, the
    workers meet, or one of the optimizers steps again. After the tick, the dense parameters are pulled.
    """

    def __init__(self, job: Job) -> None:
        # The job holds this, so everything that leads back to the job is held weakly.
        self._job = job._native
        self._owners: weakref.WeakSet[StepParticipant] = weakref.WeakSet()
        self._stepped: set[int] = set()
        self._clock = job.clock

    @staticmethod
    def of(job: Job) -> Steps:
        """The one that belongs to `job`."""
        job = as_job(job)
        if not isinstance(job._follower, Steps):
            job._follower = Steps(job)
        return job._follower

    def add(self, owner: StepParticipant) -> None:
        """Iterations wait for `owner` from now on, and no longer for an optimizer that it replaces."""
        for other in list(self._owners):
            if other is not owner and other._owned_tensors() & owner._owned_tensors():
                self._owners.discard(other)
        self._owners.add(owner)

    def begin(self, owner: StepParticipant) -> None:
        """`owner` is about to push."""
        if id(owner) in self._stepped or self._clock != self._job.clock():
            self.settle()

    def end(self, owner: StepParticipant) -> None:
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


def as_job(job: object) -> Job:
    """Checks that a user's `job` argument is a `Job`."""
    if not isinstance(job, Job):
        raise TypeError(f"job must come from paramesh.connect or paramesh.local, but is {job!r}")
    return job


class Settle:
    """A forward pre-hook that settles the job's step. A copy does nothing, as no optimizer owns a copied model."""

    def __init__(self, steps: Steps | None = None) -> None:
        self._steps = steps

    def __call__(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._steps is not None:
            self._steps.settle()

    def __reduce__(self) -> tuple[type[Settle], tuple[()]]:
        return Settle, ()
