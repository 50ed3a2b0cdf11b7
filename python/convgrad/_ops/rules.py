"""Functions that edit grad_output for one gradient alone."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from convgrad._lazy import Lazy

Rule: TypeAlias = Callable[[Tensor], Tensor | Lazy[Tensor]]
Rules: TypeAlias = tuple[Rule | None, Rule | None, None, Rule | None]  # by slot

_NAMES = ("input_rule", "weight_rule", None, "bias_rule")


def rules_of(input_rule: Rule | None, weight_rule: Rule | None, bias_rule: Rule | None) -> Rules | None:
    if input_rule is None and weight_rule is None and bias_rule is None:
        return None
    rules = (input_rule, weight_rule, None, bias_rule)
    for slot, rule in enumerate(rules):
        if rule is not None and not callable(rule):
            raise TypeError(
                f"{_NAMES[slot]} has type {type(rule).__name__}, but should be a function of grad_output"
            )
    return rules


def edited(rules: Rules | None, slot: int, grad_output: Tensor) -> Tensor | Lazy[Tensor]:
    """What the gradient in that slot takes for grad_output."""
    rule = None if rules is None else rules[slot]
    if rule is None:
        return grad_output
    result = rule(grad_output)
    tensor = result._tensor if isinstance(result, Lazy) else result
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{_NAMES[slot]} returned a {type(tensor).__name__}, but should return a tensor or a lazy one"
        )
    if tensor.shape != grad_output.shape:
        raise ValueError(
            f"{_NAMES[slot]} returned shape {tuple(tensor.shape)}, but should keep grad_output's, "
            f"{tuple(grad_output.shape)}"
        )
    if tensor.dtype == grad_output.dtype:
        return result
    tensor = tensor.to(grad_output.dtype)  # as when a rule mixes in float32 under autocast
    return Lazy(tensor, *result._given[1:]) if isinstance(result, Lazy) else tensor
