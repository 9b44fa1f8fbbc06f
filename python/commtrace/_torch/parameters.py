"""For `record --data`: tells of each step of an optimizer or a loss scaler, and samples the parameters."""

import collections
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import printable
from commtrace._imports import when_imported
from commtrace._patches import Patches, hide_from_compiler
from commtrace._torch.steps import id_of, is_nested

PARAMETERS = Feature("parameters are not compared between replicas")
NAMES = Feature("parameters have no names, and DDP's are not known to be replicas")
SCALERS = Feature("a loss scaler's overflow in the last step may count as an error")

FIRST_SAMPLES, SAMPLE_PERIOD = 32, 16
"""Each of an optimizer's first steps is sampled, and then one in so many. A sample reads all the parameters."""

OTHER_SCALERS = {
    "deepspeed.runtime.fp16.loss_scaler": ("DynamicLossScaler", "update_scale"),
    "deepspeed.runtime.fp16.fused_optimizer": ("FP16_Optimizer", "_update_scale"),
    "megatron.core.optimizer.grad_scaler": ("DynamicGradScaler", "update"),
}
"""By module, the method that is told in each step whether it has overflowed."""

_steps: collections.Counter[int] = collections.Counter()
_modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""Those that have been given a submodule or a parameter."""
_known: "weakref.WeakKeyDictionary[Any, dict[int, tuple[str, int | None]]]" = weakref.WeakKeyDictionary()
"""By optimizer, and then by a parameter's id: its name, and the lowest rank of the DDP that holds it."""


def watch_modules(patches: Patches) -> None:
    """An optimizer does not know its model, which may be built before the first group is."""

    @hide_from_compiler
    def registered(module: Any, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            _modules[id(module)] = module

    with patches.of(NAMES) as part:
        part.on_undo(torch.nn.modules.module.register_module_module_registration_hook(registered).remove)
        part.on_undo(torch.nn.modules.module.register_module_parameter_registration_hook(registered).remove)


def install(patches: Patches) -> None:
    @hide_from_compiler
    def begins(optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and not is_nested(sys._getframe(1)):
            _update(optimizer, has_stepped=False)

    @hide_from_compiler
    def stepped(optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and not is_nested(sys._getframe(1)):
            _update(optimizer, has_stepped=True)

    with patches.of(PARAMETERS) as part:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        part.on_undo(_steps.clear)
        part.on_undo(register_optimizer_step_pre_hook(begins).remove)
        part.on_undo(register_optimizer_step_post_hook(stepped).remove)
    scalers = {"torch.amp": ("GradScaler", "step"), **OTHER_SCALERS}
    actions = {module: functools.partial(_watch_scaler, patches, module, *names) for module, names in scalers.items()}
    patches.on_undo(when_imported(actions).cancel)


def _watch_scaler(patches: Patches, module: str, kind: str, method: str) -> None:
    with patches.of(SCALERS) as part:
        scaler = getattr(sys.modules[module], kind)
        decide = getattr(scaler, method)

        @part.replace(scaler, method, runs_job=True)
        def decided(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and getattr(self, "_enabled", True):
                _native.updated(None)
            return decide(self, *args, **kwargs)


@PARAMETERS.contained
def _update(optimizer: Any, *, has_stepped: bool) -> None:
    own = id_of(optimizer) or 0
    _steps[own] += has_stepped
    number = _steps[own]
    is_written = (has_stepped or number == 0) and _native.updated((own, number))
    if is_written and (number <= FIRST_SAMPLES or number % SAMPLE_PERIOD == 0):
        with torch._C.DisableTorchFunction():
            _native.parameters(own, number, list(_tensors(optimizer)))


def _tensors(optimizer: Any) -> Iterator[tuple[Any, int, str | None, int | None]]:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if optimizer not in _known:
        _known[optimizer] = _describe({id(parameter) for parameter in held}) or {}
    known = _known[optimizer]
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    meshes: dict[tuple[int, Any], int | None] = {}
    for index, parameter in enumerate(held):
        name, lowest = known.get(id(parameter), (None, None))
        if isinstance(parameter, sharded):
            layout = (id(parameter.device_mesh), parameter.placements)
            if layout not in meshes:
                meshes[layout] = _lowest_replica(parameter)
            yield parameter._local_tensor, index, name, meshes[layout]
        else:
            yield parameter, index, name, lowest


def _lowest_replica(parameter: Any) -> int | None:
    mesh = parameter.device_mesh
    if (own := mesh.get_coordinate()) is None:
        return None
    places = [slice(None) if it.is_replicate() else at for at, it in zip(own, parameter.placements, strict=True)]
    return int(mesh.mesh[tuple(places)].min())


@NAMES.contained
def _describe(wanted: set[int]) -> dict[int, tuple[str, int | None]]:
    """A parameter has the name that its outermost module gives it, less those of wrappers."""
    names: dict[int, str] = {}
    lowest: dict[int, int] = {}
    modules = list(_modules.values())
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            first = min(dist.get_process_group_ranks(module.process_group))
            lowest |= {id(parameter): first for parameter in module._module_parameters}
        if id(module) not in inner:
            names |= {id(parameter): name for name, parameter in module.named_parameters() if id(parameter) in wanted}
    plain = {key: name.removeprefix("_orig_mod.").removeprefix("module.") for key, name in names.items()}
    return {key: (printable(name), lowest.get(key)) for key, name in plain.items()}
