"""The ways in which a graph spells a norm, an activation and a sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from convgrad._backend.graph import bind, name_of
from convgrad._torch.activations import Activation, spelt


@dataclass
class Norm:
    """The arguments of `steps.norm`: nodes or constants."""

    kind: str
    input: Any
    weight: Any
    bias: Any
    eps: Any
    groups: Any = None
    running_mean: Any = None
    running_var: Any = None
    training: Any = True
    momentum: Any = 0.0
    batches: Any = None
    activation: Activation = None
    residual: Any = None
    bits: int = 0


def _functional(kind: str, default: bool) -> Callable[..., Norm]:
    def signature(
        input: Any,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        training: Any = default,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
        use_input_stats: Any = None,
    ) -> Norm:
        own = training if use_input_stats is None else use_input_stats
        return Norm(
            kind if own else "batch", input, weight, bias, eps, None, running_mean, running_var, own, momentum
        )

    return signature


def _native(kind: str) -> Callable[..., Norm]:
    def signature(
        input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *rest: Any, **more: Any
    ) -> Norm:
        more.pop("cudnn_enabled", None)
        return _functional(kind, True)(input, running_mean, running_var, weight, bias, *rest[:3], **more)

    return signature


def _group(
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> Norm:
    return Norm("group", input, weight, bias, eps, num_groups)


def _converted_batch(training: bool) -> Callable[..., Norm]:
    def signature(input: Any, weight: Any, bias: Any, residual: Any, *rest: Any) -> Norm:
        mean, var, batches, momentum, eps, name, slope, _, bits = rest
        fused = spelt(name, slope), residual, bits
        return Norm("batch", input, weight, bias, eps, None, mean, var, training, momentum, batches, *fused)

    return signature


def _converted_group(input: Any, weight: Any, bias: Any, residual: Any, *rest: Any) -> Norm:
    groups, eps, name, slope, _, bits = rest
    return Norm(
        "group",
        input,
        weight,
        bias,
        eps,
        groups,
        activation=spelt(name, slope),
        residual=residual,
        bits=bits,
    )


def norm_of(node: Node) -> Norm | None:
    is_functional = getattr(node.target, "__module__", None) == "torch.nn.functional"
    signatures: dict[str, Callable[..., Norm]] = {
        "batch_norm": _functional("batch", False) if is_functional else _native("batch"),
        "instance_norm": _functional("instance", True) if is_functional else _native("instance"),
        "group_norm": _group,
        "convgrad.batch_norm": _converted_batch(True),
        "convgrad.frozen_batch_norm": _converted_batch(False),
        "convgrad.group_norm": _converted_group,
    }
    return bind(node, signatures[name_of(node)]) if name_of(node) in signatures else None


_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "relu": lambda input, inplace=False: "relu",
    "relu6": lambda input, inplace=False: "relu6",
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: (
        "relu6" if (min_val, max_val) == (0, 6) else None
    ),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: ("leaky_relu", negative_slope),
    "silu": lambda input, inplace=False: "silu",
    "gelu": lambda input, approximate="none": "gelu" if approximate == "none" else None,
    "hardswish": lambda input, inplace=False: "hardswish",
}


def activation_of(value: Node, readers: list[Node]) -> Activation:
    """What the readers of a value make of it together, if that is an activation. The last gives it."""
    names = [name_of(each).removesuffix("_") for each in readers]
    if names in (["sigmoid", "mul"], ["sigmoid", "imul"]):
        gate, product = readers
        is_silu = list(gate.users) == [product] and product.args in ((value, gate), (gate, value))
        return "silu" if is_silu and not (gate.kwargs or product.kwargs) else None
    if len(names) != 1 or names[0] not in _ACTIVATIONS:
        return None
    return bind(readers[0], _ACTIVATIONS[names[0]])  # type: ignore[no-any-return]


_ARITHMETIC = {f"{prefix}{name}" for prefix in ("", "i") for name in ("add", "sub", "mul", "truediv")}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
SIZES = ("size", "dim", "numel")

ELEMENTWISE = {
    *_ARITHMETIC,
    *_ACTIVATIONS,
    *("div", "neg", "clamp", "prelu", "elu", "selu", "celu", "mish", "softplus"),
    *("sigmoid", "hardsigmoid", "tanh", "dropout"),
}


def is_elementwise(node: Node) -> bool:
    name = name_of(node).removesuffix("_")
    return name in ELEMENTWISE or name in _DROPOUTS


def is_identity(node: Node) -> bool:
    """A dropout that drops nothing."""
    idle = bind(node, lambda input, p=0.5, training=True, inplace=False: p == 0 or training is False)
    return name_of(node) in _DROPOUTS and bool(idle)


def terms_of(node: Node) -> tuple[Any, Any] | None:
    """If it is a plain sum."""
    terms = bind(node, lambda input, other, alpha=1: (input, other) if alpha == 1 else None)
    return terms if name_of(node) in ("add", "add_", "iadd") else None
