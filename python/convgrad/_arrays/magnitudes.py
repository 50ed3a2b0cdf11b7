"""The size of a gradient, which rules steer by."""

from typing import Any, cast

from convgrad import _core
from convgrad._arrays.lazy import ArrayT

KINDS = {"sum": 1, "l2": 2, "max": 3}  # to cg_magnitude
SCOPES = {"tensor": 0, "sample": 1, "channel": 2}  # to cg_scope


def number_of(name: str, value: Any, numbers: dict[str, int]) -> int:
    if not isinstance(value, str) or value not in numbers:
        raise ValueError(f"{name} is {value!r}, but should be one of {', '.join(map(repr, numbers))}")
    return numbers[value]


def magnitudes(
    tensor: ArrayT, kind: str = "sum", per: str = "tensor", *, engine: str | None = None
) -> ArrayT:
    """The sum of the absolute values ("sum"), the L2 norm ("l2") or the largest absolute value ("max").

    The tensor is [batch, channels, ...]. The result is a vector with one entry, or one `per` "sample" or
    "channel", in float32 unless the tensor is float64. It has no gradient.
    """
    return cast(
        "ArrayT",
        _core.magnitudes(tensor, number_of("kind", kind, KINDS), number_of("per", per, SCOPES), engine),
    )
