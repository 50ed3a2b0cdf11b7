from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

from convgrad._arrays.lazy import Lazy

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
    allow_winograd: bool
    deterministic: bool | None
    benchmark: bool | None
    engine: _Engine | None

class _ParameterOptions(_Options, total=False):
    per_sample: bool
    compact: bool

class _ImageOptions(_Options, total=False):
    residual: Any
    relu_output: Any

class _BackwardOptions(_ImageOptions, _ParameterOptions, total=False): ...

class _NormOptions(TypedDict, total=False):
    out: Any
    workspace_limit: int | None
    engine: _Engine | None

class _FusedOptions(_NormOptions, total=False):
    activation: str | tuple[str, float] | None
    residual: Any

class _GroupBackwardOptions(_FusedOptions, total=False):
    bias: Any

class _NormBackwardOptions(_GroupBackwardOptions, total=False):
    output: Any

version: str

class PerformanceWarning(RuntimeWarning): ...
class InvalidValueError(ValueError, RuntimeError): ...
class InvalidTypeError(TypeError, RuntimeError): ...
class UnsupportedError(ValueError): ...
class LazyBase: ...

@overload
def conv(
    input: _Array | Lazy[_Array] | partial[_Array],
    weight: _Array | Lazy[_Array],
    bias: _Array | None = None,
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    norm: None = None,
    **options: Unpack[_ImageOptions],
) -> _Array: ...
@overload
def conv(
    input: _Array | Lazy[_Array] | partial[_Array],
    weight: _Array | Lazy[_Array],
    bias: _Array | None = None,
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    norm: Callable[..., Any],
    **options: Unpack[_ImageOptions],
) -> tuple[_Array, Any]: ...
@overload
def conv_input(
    input_size: Sequence[int],
    weight: _Array | Lazy[_Array],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    norm: None = None,
    **options: Unpack[_ImageOptions],
) -> _Array: ...
@overload
def conv_input(
    input_size: Sequence[int],
    weight: _Array | Lazy[_Array],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    norm: Callable[..., Any],
    **options: Unpack[_ImageOptions],
) -> tuple[_Array, Any]: ...
def conv_weight(
    input: _Array | Lazy[_Array],
    weight_size: Sequence[int],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_ParameterOptions],
) -> _Array: ...
def conv_weight_norms(
    input: _Array | Lazy[_Array],
    weight_size: Sequence[int],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    **options: Unpack[_Options],
) -> _Array: ...
def conv_bias(
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    *,
    batched: bool | None = None,
    **options: Unpack[_ParameterOptions],
) -> _Array: ...
@overload
def conv_backward(
    input: _Array | Lazy[_Array],
    weight: _Array | Lazy[_Array],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    mask: Sequence[bool] = (True, True, True),
    norm: None = None,
    **options: Unpack[_BackwardOptions],
) -> tuple[_Array | Any, _Array | Any, _Array | Any]: ...
@overload
def conv_backward(
    input: _Array | Lazy[_Array],
    weight: _Array | Lazy[_Array],
    grad_output: _Array | Lazy[_Array] | partial[_Array],
    stride: _Axes = 1,
    padding: _Padding = 0,
    dilation: _Axes = 1,
    groups: int = 1,
    *,
    mask: Sequence[bool] = (True, True, True),
    norm: Callable[..., Any],
    **options: Unpack[_BackwardOptions],
) -> tuple[tuple[_Array | Any, _Array | Any, _Array | Any], Any]: ...
def batch_norm(
    input: _Array,
    running_mean: _Array | None,
    running_var: _Array | None,
    weight: _Array | None = None,
    bias: _Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **options: Unpack[_FusedOptions],
) -> tuple[_Array, _Array, _Array]: ...
def batch_norm_backward(
    grad_output: _Array | Lazy[_Array],
    input: _Array | None,
    weight: _Array | None,
    mean: _Array | None,
    invstd: _Array | None,
    *,
    training: bool,
    mask: Sequence[bool] = (True, True, True),
    **options: Unpack[_NormBackwardOptions],
) -> tuple[_Array | Any, ...]: ...
def batch_norm_statistics(input: _Array, **options: Unpack[_NormOptions]) -> tuple[_Array, _Array]: ...
def batch_norm_apply(
    input: _Array,
    mean: _Array,
    invstd: _Array,
    weight: _Array | None = None,
    bias: _Array | None = None,
    *,
    scratch: _Array | None = None,
    **options: Unpack[_FusedOptions],
) -> _Array: ...
def batch_norm_backward_sums(
    grad_output: _Array | Lazy[_Array],
    input: _Array | None,
    weight: _Array | None,
    mean: _Array | None,
    invstd: _Array | None,
    **options: Unpack[_NormBackwardOptions],
) -> tuple[_Array, _Array]: ...
def batch_norm_backward_apply(
    grad_output: _Array | Lazy[_Array],
    input: _Array | None,
    weight: _Array | None,
    mean: _Array | None,
    invstd: _Array | None,
    grad_weight: _Array,
    grad_bias: _Array,
    count: float | None = None,
    *,
    scratch: _Array | None = None,
    **options: Unpack[_NormBackwardOptions],
) -> _Array | Any: ...
def group_norm(
    input: _Array,
    num_groups: int,
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    **options: Unpack[_FusedOptions],
) -> tuple[_Array, _Array, _Array]: ...
def group_norm_backward(
    grad_output: _Array | Lazy[_Array],
    input: _Array | None,
    weight: _Array | None,
    mean: _Array,
    invstd: _Array | None,
    *,
    mask: Sequence[bool] = (True, True, True),
    per_sample: bool = False,
    **options: Unpack[_GroupBackwardOptions],
) -> tuple[_Array | Any, ...]: ...
def plan(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> list[tuple[str, str, int]]: ...
def use_torch(functions: dict[str, object], /) -> None: ...
def are_plain(*tensors: object) -> bool: ...
def call_key(*arguments: object) -> tuple[object, ...] | None: ...
def parse_geometry(
    spatial: int, stride: object, padding: object, dilation: object, groups: object, output_padding: object, /
) -> tuple[Any, ...]: ...
def output_size(
    geometry: object, input_size: object, weight_size: object, bias_size: object, grad_output_size: object, /
) -> tuple[int, ...]: ...
def plan_conv(
    geometry: object, gpu: int, allows_cudnn: bool, operands: object, results: object, /
) -> list[tuple[str, str, int]]: ...
def plan_with(maker: Callable[..., object], function: Callable[[], object], /) -> Any: ...
def run_conv(geometry: object, recipe: object, input: object, weight: object, bias: object, /) -> Any: ...
def run_conv_backward(
    geometry: object, recipes: object, grad_output: object, input: object, weight: object, /
) -> tuple[Any, ...]: ...
def run_conv_cat(
    geometry: object,
    recipe: object,
    input: object,
    weight: object,
    bias: object,
    other: object,
    leads: bool,
    /,
) -> Any: ...
def run_conv_norm(*arguments: object) -> tuple[Any, Any]: ...
def run_conv_norm_backward(*arguments: object) -> tuple[Any, Any]: ...
def eager_conv(
    routines: dict[object, Any],
    build: Callable[..., object],
    geometry: object,
    rules: object,
    input: object,
    weight: object,
    bias: object,
    /,
) -> Any: ...
def run_norm(
    recipes: object,
    kind: object,
    input: object,
    weight: object,
    bias: object,
    residual: object,
    running_mean: object,
    running_var: object,
    batches: object,
    momentum: object,
    eps: object,
    /,
) -> Any: ...
def eager_norm(
    routines: dict[object, Any],
    build: Callable[..., object],
    kind: object,
    input: object,
    weight: object,
    bias: object,
    residual: object,
    running_mean: object,
    running_var: object,
    batches: object,
    momentum: object,
    eps: object,
    /,
) -> Any: ...
def run_norm_backward(
    recipes: object,
    kind: object,
    grad_output: object,
    input: object,
    weight: object,
    bias: object,
    residual: object,
    statistics: object,
    /,
) -> tuple[Any, ...]: ...
def check_factors(lazy: LazyBase, batched: bool, value_edits: tuple[Any, ...], /) -> None: ...
def pack(tensor: Any, codes: Any, storage: int, seed: Any, added_seed: Any, /) -> None: ...
def unpack(codes: Any, storage: int, out: Any, /) -> None: ...
def unpack_relu(codes: Any, storage: int, mask: Any, scale: Any, shift: Any, out: Any, /) -> None: ...
def magnitudes(tensor: Any, kind: int, scope: int, engine: str | None, /) -> Any: ...
def packed_bytes(storage: int, elements: int, /) -> int: ...
def strides(array: Any, /) -> tuple[int, ...]: ...
def save_mask(output: Any, codes: Any, ceiling: float, /) -> None: ...
def apply_mask(grad_output: Any, codes: Any, slope: float, out: Any, /) -> None: ...
def materialize(lazy: LazyBase, batched: bool, /) -> Any: ...
def override(name: str, value: str | None, /) -> None: ...
def engine_probe(engine: _Engine, gpu: int = -1, /) -> str | None: ...
def query(name: str, gpu: int = 0, /) -> str: ...
