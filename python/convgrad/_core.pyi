from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack

from convgrad._lazy import Lazy

class _HasDtype(Protocol):  # tells an array from a Lazy
    @property
    def dtype(self) -> object: ...

_Array = TypeVar("_Array", bound=_HasDtype)
_Axes: TypeAlias = int | Sequence[int]
_Padding: TypeAlias = int | Sequence[int | tuple[int, int]] | Literal["same", "valid"]
_Engine: TypeAlias = Literal["reference", "cpu", "cuda", "cudnn"]

class _Options(TypedDict, total=False):
    transposed: bool
    output_padding: _Axes
    out: Any
    accumulate: bool
    dtype: Any
    workspace_limit: int | None
    allow_tf32: bool | None
    deterministic: bool | None
    benchmark: bool | None
    engine: _Engine | None

class _ParameterOptions(_Options, total=False):
    per_sample: bool
    compact: bool

version: str

class UnsupportedError(ValueError): ...
class LazyBase: ...

def conv(
    input: _Array | Lazy[_Array],
    weight: _Array,
    bias: _Array | None = None,
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_Options],
) -> _Array: ...
def conv_input(
    input_size: Sequence[int],
    weight: _Array,
    grad_output: _Array | Lazy[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_Options],
) -> _Array: ...
def conv_weight(
    input: _Array | Lazy[_Array],
    weight_size: Sequence[int],
    grad_output: _Array | Lazy[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_ParameterOptions],
) -> _Array: ...
def conv_weight_norms(
    input: _Array | Lazy[_Array],
    weight_size: Sequence[int],
    grad_output: _Array | Lazy[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_Options],
) -> _Array: ...
def conv_bias(
    grad_output: _Array | Lazy[_Array], *, batched: bool | None = None, **options: Unpack[_ParameterOptions]
) -> _Array: ...
def conv_backward(
    input: _Array | Lazy[_Array],
    weight: _Array,
    grad_output: _Array | Lazy[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    mask: Sequence[bool] = (True, True, True),
    **options: Unpack[_ParameterOptions],
) -> tuple[_Array | Any, _Array | Any, _Array | Any]: ...
def plan(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> list[tuple[str, str, int]]: ...
def check_factors(lazy: LazyBase, batched: bool, scale: object, shift: object, /) -> None: ...
def materialize(lazy: LazyBase, batched: bool, /) -> Any: ...
def override(name: str, value: str | None, /) -> None: ...
def engine_probe(engine: _Engine, gpu: int = -1, /) -> str | None: ...
