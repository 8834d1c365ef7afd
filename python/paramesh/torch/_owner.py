"""An optimizer that owns modules: it declares their tables and dense parameters, and pushes their gradients."""

from __future__ import annotations

import dataclasses
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paramesh import _settings
from paramesh._job import Job, open_jobs
from paramesh._settings import Consistency, Reduce
from paramesh._tables import PushPart, Tensor
from paramesh.torch._modules import TableModule
from paramesh.torch._rows import NameRegistry, Rows
from paramesh.torch._steps import Settle, Steps

Modules: TypeAlias = nn.Module | Iterable[nn.Module]
Groups: TypeAlias = nn.Module | Iterable[nn.Module] | Iterable[dict[str, Any]]

# Settings that change what one of torch's optimizers computes. Other keys of a group are the user's own.
_UNSUPPORTED = ("maximize", "amsgrad", "dampening", "nesterov", "lr_decay", "momentum", "decoupled_weight_decay")


def _as_list(modules: Any) -> list[Any]:
    return [modules] if isinstance(modules, nn.Module | torch.Tensor) else list(modules)


def _as_modules(modules: Modules) -> list[nn.Module]:
    found = _as_list(modules)
    if not found or not all(isinstance(module, nn.Module) for module in found):
        raise TypeError("give the model itself, or a list of modules: model.parameters() does not have the tables")
    return found


def _tables(modules: list[nn.Module]) -> list[Rows]:
    inner = (module for root in modules for module in root.modules())
    return list(dict.fromkeys(module._rows for module in inner if isinstance(module, TableModule)))


def _parameters(modules: list[nn.Module]) -> dict[torch.Tensor, str]:
    return {parameter: name for module in modules for name, parameter in module.named_parameters()}


def _refuse_ddp(parameters: dict[torch.Tensor, str]) -> None:
    if not (parameters and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    # DDP leaves no mark on a parameter or on the module that it wraps, so the wrappers have to be found.
    for wrapper in gc.get_objects():
        if issubclass(type(wrapper), DistributedDataParallel) and hasattr(wrapper, "reducer"):
            for name, parameter in wrapper.module.named_parameters():
                if parameter in parameters and parameter.requires_grad and name not in wrapper.parameters_to_ignore:
                    raise ValueError(
                        f"parameter {name!r} is managed by DistributedDataParallel; give it to a torch optimizer, "
                        "and give this one only the modules of paramesh.torch"
                    )


def _only_job() -> Job:
    jobs = open_jobs()
    if len(jobs) != 1:
        raise ValueError(f"these modules have no table, and this process has {len(jobs)} jobs; say which with job=")
    return jobs[0]


def _remove(hooks: list[torch.utils.hooks.RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


class Owner(torch.optim.Optimizer):
    """What the optimizers share. Their arithmetic and their state are on the servers."""

    _kind: ClassVar[type[_settings.Optimizer]]
    # `GradScaler` then calls `step` even when it found an infinity, so that the clock still ticks.
    _step_supports_amp_scaling = True

    def __init__(
        self, modules: Groups, settings: _settings.Optimizer, job: Job | None, consistency: Consistency, reduce: Reduce
    ) -> None:
        given = _as_list(modules)
        groups = given if given and all(isinstance(group, dict) for group in given) else [{"params": given}]
        groups = [group | {"params": _as_modules(group["params"])} for group in groups]
        tables = _tables([module for group in groups for module in group["params"]])
        self._job = job or (tables[0].job if tables else _only_job())
        self._steps = Steps.of(self._job)
        self._consistency: Consistency = consistency
        self._reduce: Reduce = reduce
        self._declared: list[_settings.Optimizer] = []
        self._tables: dict[torch.Tensor, Rows] = {}
        self._names: dict[torch.Tensor, str] = {}
        self._dense: dict[torch.Tensor, Tensor] = {}
        self._has_stepped = False
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        super().__init__(groups, dataclasses.asdict(settings))

    def _settings_of(self, group: dict[str, Any]) -> Any:
        settings = {field.name: group[field.name] for field in dataclasses.fields(self._kind)}
        if "betas" in settings:
            settings["betas"] = tuple(settings["betas"])
        settings["lr"] = float(settings["lr"])
        return self._kind(**settings)

    def _dense_settings(self, settings: Any) -> _settings.Optimizer:
        dense: _settings.Optimizer = settings
        return dense

    def _owned_tensors(self) -> set[torch.Tensor]:
        return self._tables.keys() | self._names.keys()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes over more modules, which `param_group["params"]` names, with settings of their own."""
        for name in _UNSUPPORTED:
            if param_group.get(name) and name not in self.defaults:
                raise ValueError(f"the servers' {self._kind.__name__} has no setting {name!r}")
        modules = _as_modules(param_group["params"])
        tables, parameters = _tables(modules), _parameters(modules)
        for rows in tables:
            if rows.job is not self._job:
                raise ValueError(f"table {rows.name!r} belongs to another job than this optimizer")
        _refuse_ddp(parameters)
        super().add_param_group(param_group | {"params": [rows.anchor for rows in tables] + list(parameters)})
        settings = self._settings_of(self.param_groups[-1])
        self._declared.append(settings)
        self._steps.settle()
        for rows in tables:
            rows.own(settings)
            self._tables[rows.anchor] = rows
        for parameter, name in parameters.items():
            self._names[parameter] = NameRegistry.of(self._job).name_parameter(name, parameter)
            if parameter.requires_grad:
                self._declare(parameter, settings)
        for module in {inner for root in modules for inner in root.modules()}:
            if parameters and (module in modules or next(module.parameters(recurse=False), None) is not None):
                self._hooks.append(module.register_forward_pre_hook(Settle(self._steps), prepend=True))
        self._steps.add(self)
        self._steps.after_load()

    def _declare(self, parameter: torch.Tensor, settings: _settings.Optimizer) -> None:
        if parameter.numel():
            self._dense[parameter] = self._job.tensor(
                self._names[parameter],
                optimizer=self._dense_settings(settings),
                init=parameter.detach().cpu(),
                consistency=self._consistency,
                reduce=self._reduce,
            )

    def _pushes(self, scale: torch.Tensor | None) -> list[PushPart]:
        pushes = []
        for group, declared in zip(self.param_groups, self._declared, strict=True):
            settings = self._settings_of(group)
            if settings != dataclasses.replace(declared, lr=settings.lr):
                raise ValueError(
                    f"only the learning rate may change, but {declared} has become {settings}; "
                    "a cyclic scheduler needs cycle_momentum=False"
                )
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                gradient = parameter.grad.to_dense().cpu()
                if scale is not None:
                    gradient = gradient.float() / scale.cpu()
                if rows := self._tables.get(parameter):
                    pushes.append(rows.table._push_part(rows.ids.cpu(), gradient, settings.lr))
                elif parameter.numel():
                    # It was frozen until now.
                    if parameter not in self._dense:
                        self._declare(parameter, declared)
                    pushes.append(self._dense[parameter]._push_part(gradient, settings.lr))
        return pushes

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Sends the gradients in one round trip, and clears those of the tables.

        The last optimizer of an iteration also ends the job's step, and pulls the dense parameters.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._has_stepped:
            # The model may have been wrapped since this was made.
            _refuse_ddp(self._names)
            self._has_stepped = True
        self._steps.begin(self)
        if not getattr(self, "found_inf", 0):
            self._job._native.push(self._pushes(getattr(self, "grad_scale", None)), None)
        # `model.zero_grad()` cannot reach these.
        for anchor in self._tables:
            anchor.grad = None
        self._steps.end(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients. Those of tables are always dropped, since a zero would count as a push of its row."""
        for anchor in self._tables:
            anchor.grad = None
        super().zero_grad(set_to_none)


def clip_grad_norm_(
    modules: Modules, max_norm: float, norm_type: float = 2.0, *, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` over the tables and the parameters of `modules`. Returns the norm before it.

    It clips this worker's gradient, before the servers combine it with the other workers'.
    """
    found = _as_modules(modules)
    tensors = [rows.anchor for rows in _tables(found)] + list(_parameters(found))
    tensors = [tensor for tensor in tensors if tensor.numel()]
    return torch.nn.utils.clip_grad_norm_(tensors, max_norm, norm_type, error_if_nonfinite)
