"""Switches an existing model over, and back."""

import warnings
from collections.abc import Callable
from typing import Any, Unpack, cast

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from convgrad._arrays.flags import flag
from convgrad._torch.packing import restart_noise
from convgrad._torch.private import NORM_BASES, ConvBase, InstanceNormBase
from convgrad.nn import _conv, _settings
from convgrad.nn._batch_norm import BATCH_NORMS, ModuleT
from convgrad.nn._classes import original_class, switch_class
from convgrad.nn._convolution import NOT_WITH_QUEUE
from convgrad.nn._derived import Derived, derived_class
from convgrad.nn._held import forget_tensors, note_tensors
from convgrad.nn._keepers import KEEPERS
from convgrad.nn._layer import Converted
from convgrad.nn._norm import GROUP_NORMS, Norm
from convgrad.nn._scan import (
    OPERATOR,
    calling_methods,
    calls_script,
    forbids_subclass,
    holds_caller,
    is_foreign,
    weight_readers,
)
from convgrad.nn._unrouted import watch
from convgrad.nn.functional import Backward

_REPLACEMENTS: dict[type, type[nn.Module]] = _conv.CONVOLUTIONS | BATCH_NORMS | GROUP_NORMS
_ORIGINALS = {ours: theirs for theirs, ours in (_REPLACEMENTS | KEEPERS).items()}
_LAYERS = (ConvBase, *NORM_BASES)
_GROUP_NORMS = (nn.GroupNorm, InstanceNormBase)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

Where = Callable[[str, nn.Module], object]


def _holds_caller(module: nn.Module) -> bool:
    return is_foreign(original_class(module)) and holds_caller(module)


def _calls(module: nn.Module) -> bool:
    """Whether its own code calls PyTorch's functions."""
    kind: type = original_class(module)
    return bool(calling_methods(kind) - {"__init__"}) or _holds_caller(module)


def _has_calls(module: nn.Module) -> bool:
    """Whether it is a layer, or does so."""
    return isinstance(module, tuple(_REPLACEMENTS)) or _calls(module)


def _is_patched_to_take_more(module: nn.Module) -> bool:
    kinds: list[Any] = [ours for theirs, ours in _REPLACEMENTS.items() if isinstance(module, theirs)]
    return any(each._unpatched.takes_more() for each in kinds)


def obstacle(module: nn.Module) -> str | None:
    """Why convert leaves it as it is."""
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "it is scripted, traced or exported"
    if isinstance(module, LazyModuleMixin) and (module.cls_to_become or module.has_uninitialized_params()):
        return "it is lazy, and had not run yet"
    if getattr(module, "qconfig", None) is not None:
        return "it is about to be quantised"
    if isinstance(module, _GROUP_NORMS) and module.eps == 0:
        return "its eps is 0"
    if not isinstance(module, Converted):
        if isinstance(module, ConvBase) and any(hasattr(module, name) for name in _settings.STEERING):
            return "it has an attribute with the name of one of convert's keywords"
        if _is_patched_to_take_more(module):
            return "PyTorch's class has been patched to take more arguments"
        if calls_script(cast("type", original_class(module))):
            return "it convolves in a TorchScript function"
        if _has_calls(module) and forbids_subclass(cast("type", type(module))):
            return "it calls super(type(self), self), which no derived class could"
        if "forward" in vars(module) and _has_calls(module) and not isinstance(module, _LAYERS):
            return "its forward has been replaced"
    is_layer = isinstance(module, tuple(_REPLACEMENTS))
    return "it is complex" if is_layer and any(each.is_complex() for each in module.parameters()) else None


def _is_caller(module: nn.Module) -> bool:
    """Whether it is no layer, but its own code calls PyTorch's functions."""
    return not isinstance(module, _LAYERS) and _calls(module)


def _may_hand_on_weights(parent: nn.Module) -> bool:
    """Under a compiler, a rule can follow a weight from one child to another only within a route."""
    kind: type = original_class(parent)
    return (
        len(weight_readers(kind)) > 0
        and not forbids_subclass(kind)
        and any(isinstance(each, ConvBase) for each in parent.modules())
        and any(map(_is_caller, parent.modules()))
    )


def _replacement(module: nn.Module) -> type[nn.Module] | None:
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, Derived) or obstacle(module):
        return None
    if not (isinstance(module, _LAYERS) or _is_caller(module) or _may_hand_on_weights(module)):
        return None
    return _REPLACEMENTS.get(kind) or derived_class(kind, not calling_methods(kind) and _holds_caller(module))


def would_convert(module: nn.Module) -> bool:
    return _replacement(module) is not None


def _convolves_unconverted(module: nn.Module) -> bool:
    """Whether it computes a convolution that no rule or queue can reach."""
    if isinstance(module, ConvBase):
        return not isinstance(module, _conv.Convolution) and not would_convert(module)
    if isinstance(module, torch.jit.ScriptModule):
        return bool(OPERATOR.search(str(getattr(module, "inlined_graph", ""))))
    if isinstance(graph := getattr(module, "graph", None), torch.fx.Graph):  # such as an exported program's
        return any(OPERATOR.match(str(node.target)) for node in graph.nodes if node.op == "call_function")
    is_caller = _has_calls(module) and not isinstance(module, (Converted, *NORM_BASES))
    return is_caller and obstacle(module) is not None


def _takes_settings(module: nn.Module) -> bool:
    is_routed = (isinstance(module, Derived) or would_convert(module)) and _is_caller(module)
    is_caller = is_routed or _convolves_unconverted(module)
    return isinstance(module, ConvBase) or (is_caller and not isinstance(module, NORM_BASES))


def _takes_save(module: nn.Module) -> bool:
    return isinstance(module, Converted) or type(module) in KEEPERS or would_convert(module)


def _give_save(module: nn.Module, save: str | None) -> None:
    """ReLUs and pools are convgrad's only while they save."""
    _settings.set_save(module, save)
    if save and type(module) in KEEPERS:
        switch_class(module, KEEPERS[type(module)])
    elif not save and type(module) in KEEPERS.values():
        switch_class(module, _ORIGINALS[type(module)])


def _chosen(
    model: nn.Module, where: Where | None, takes: Callable[[nn.Module], bool]
) -> dict[nn.Module, str]:
    """The modules that get a setting, with their names."""
    if where is not None and not callable(where):
        raise TypeError(
            f"where has type {type(where).__name__}, but should be a function of a name and a module"
        )

    def accepts(name: str, module: nn.Module) -> bool:
        try:
            return where is None or bool(where(name, module))
        except AttributeError:  # it asks for a convolution's attributes, and this is another module
            if isinstance(module, ConvBase):
                raise
            return False

    return {each: name for name, each in model.named_modules() if takes(each) and accepts(name, each)}


def _check_reach(chosen: dict[nn.Module, str], settings: Backward) -> None:
    for module in chosen:
        merged = _settings.settings_of(module) | settings
        if merged["save"] and merged["queue"] is not None:
            raise ValueError(NOT_WITH_QUEUE)
    given = [name for name, value in settings.items() if value is not None and name != "save"]
    if not given:
        return
    missed = ", ".join(
        f"{name or 'model'} ({type(module).__name__}: {obstacle(module) or 'convgrad has no such layer'})"
        for module, name in chosen.items()
        if _convolves_unconverted(module)
    )
    if missed and given != ["queue"]:
        raise ValueError(
            f"a rule is given, but these convolutions cannot be converted, and would ignore it: {missed}. "
            "Run a lazy module once first, and convert a model that is neither scripted nor exported; or "
            "give the rule to the other layers alone, with where="
        )
    for module, name in chosen.items():
        if isinstance(settings.get("rule"), nn.Module) and isinstance(module, _CONTAINERS):
            raise ValueError(
                f"{name or 'model'} would run a rule that is a module as one of its layers; "
                "leave it out with where="
            )
    if missed:
        warnings.warn(f"not converted, so their weight gradients are not put off: {missed}", stacklevel=3)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}, but should be a torch.nn.Module")


def convert(
    model: ModuleT,
    *,
    where: Where | None = None,
    keep_layout: bool | None = None,
    **backward: Unpack[Backward],
) -> ModuleT:
    """Makes the model's convolutions and norms convgrad's, in place, and returns it.

    Only classes change, so parameters, buffers, hooks and references to the modules all stay. A module with
    code of its own keeps running that, and convgrad serves the calls that it makes. Every convolution, or
    each for which `where(name, module)` is true, gets those of the keywords `rule`, `input_rule`,
    `weight_rule`, `bias_rule` and `queue` that are given, and keeps its others. A `rule` that is a module is
    copied for each. `save` is "int8", "int4" or "int2", and also goes to the norms, ReLUs and max pools.
    With `keep_layout`, group and instance norms keep channels-last where PyTorch's give a contiguous result.
    """
    _check_model(model)
    keeps = None if keep_layout is None else flag("keep_layout", keep_layout)
    _settings.checked_backward(**backward)
    chosen = _chosen(model, where, _takes_settings)
    savers = _chosen(model, where, _takes_save) if "save" in backward else {}
    _check_reach(chosen, backward)
    if backward.get("save") and not any(_settings.SAVE in vars(each) for each in savers):
        restart_noise()
    gives_rules = any(backward.get(each) is not None for each in _settings.RULES)
    for name, module in list(model.named_modules()):
        kept = getattr(module, "_keeps_layout", False) if keeps is None else keeps
        if replacement := _replacement(module):
            switch_class(module, replacement)
        if isinstance(module, Converted) and (isinstance(module, _GROUP_NORMS) or _is_caller(module)):
            module._keeps_layout = kept
        note_tensors(module, gives_rules or isinstance(module, Derived))
        if module in savers:
            _give_save(module, backward["save"])
        is_convolution = isinstance(module, _conv.Convolution)
        if not (is_convolution or isinstance(module, Derived)):
            continue
        own = backward.copy() if module in chosen else {}
        if "rule" in own:
            own["rule"] = _settings.own_copy(own["rule"], module)
        _settings.update(module, is_convolution, own)
        if "rule" in own or _settings.NAME not in vars(module):
            vars(module)[_settings.NAME] = name
        if isinstance(module, _conv.Convolution):
            _conv.note_settings(module)
        else:
            watch(module)
    return model


def revert(model: ModuleT) -> ModuleT:
    """Gives the modules their classes back, in place, without rules or queues, and returns the model."""
    _check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, Norm) and module._fused:
            raise ValueError(f"{name or 'model'} applies an activation, which PyTorch's norm would leave out")
    for module in list(model.modules()):
        forget_tensors(module)
        kind = original_class(module)
        if isinstance(module, Derived) or kind in _ORIGINALS:
            kind = _ORIGINALS.get(kind, kind)
            if isinstance(module, _conv.Convolution) and not issubclass(kind, _conv.Convolution):
                _conv.forget_backward(module)
            elif not isinstance(module, _conv.Convolution):
                _settings.forget(module, False)
            vars(module).pop("_has_taken_residual", None)
            vars(module).pop("_keeps_layout", None)
            switch_class(module, kind)
    return model
