"""The public optimizers, with torch's argument names and defaults.

Each takes a module, a list of modules, or groups such as `[{"params": module, "lr": 0.1}, ...]`, and trains every table
and dense parameter in them. `consistency` and `reduce` apply only to the dense parameters, since a table takes those
settings from its module. `job` is needed only if the modules have no table and the process has several jobs.
"""

import dataclasses
from typing import Any

from paramesh import _settings
from paramesh._job import Job
from paramesh._settings import Consistency, Reduce
from paramesh.torch._owner import Groups, ServerOptimizer


class SGD(ServerOptimizer):
    """`torch.optim.SGD` for whole modules. In a table, momentum and weight decay affect only rows with a gradient."""

    _settings_class = _settings.SGD

    def __init__(
        self,
        modules: Groups,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.SGD(lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(modules, settings, job, consistency, reduce)


class Adagrad(ServerOptimizer):
    """`torch.optim.Adagrad` for whole modules. In a table, weight decay affects only rows with a gradient."""

    _settings_class = _settings.Adagrad

    def __init__(
        self,
        modules: Groups,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.Adagrad(
            lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )
        super().__init__(modules, settings, job, consistency, reduce)


class RowwiseAdagrad(ServerOptimizer):
    """Adagrad with one accumulator per row, which about halves a table's memory. Dense parameters get Adagrad."""

    _settings_class = _settings.RowwiseAdagrad

    def __init__(
        self,
        modules: Groups,
        lr: float = 1e-2,
        *,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.RowwiseAdagrad(
            lr, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value, eps=eps
        )
        super().__init__(modules, settings, job, consistency, reduce)

    def _dense_settings(self, settings: Any) -> _settings.Optimizer:
        return _settings.Adagrad(**dataclasses.asdict(settings))


class Adam(ServerOptimizer):
    """`torch.optim.Adam` for dense parameters, and `torch.optim.SparseAdam` for tables."""

    _settings_class = _settings.Adam

    def __init__(
        self,
        modules: Groups,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.Adam(
            lr, betas=betas, eps=eps, weight_decay=weight_decay, decoupled_weight_decay=decoupled_weight_decay
        )
        super().__init__(modules, settings, job, consistency, reduce)


class AdamW(ServerOptimizer):
    """`torch.optim.AdamW` for dense parameters. Tables get `SparseAdam`, and only rows with a gradient decay."""

    _settings_class = _settings.Adam

    def __init__(
        self,
        modules: Groups,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.Adam(lr, betas=betas, eps=eps, weight_decay=weight_decay, decoupled_weight_decay=True)
        super().__init__(modules, settings, job, consistency, reduce)


class FTRL(ServerOptimizer):
    """FTRL-Proximal (McMahan et al., 2013). `lr` is the paper's alpha, and `l1` drives weights to exactly zero."""

    _settings_class = _settings.FTRL

    def __init__(
        self,
        modules: Groups,
        lr: float = 0.1,
        *,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        consistency: Consistency = "sync",
        reduce: Reduce = "mean",
        job: Job | None = None,
    ) -> None:
        settings = _settings.FTRL(lr, beta=beta, l1=l1, l2=l2)
        super().__init__(modules, settings, job, consistency, reduce)
