"""Every private name of PyTorch's that convgrad uses, each with the reason. A new release may change them."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial, update_wrapper
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, Self, TypeVar

import torch
from torch import _C, Tensor, nn
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from convgrad import _core
from convgrad._arrays.torch import LIBRARY

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# ---- What is at work. PyTorch has no public way to ask. ----

dispatch_modes = _C._len_torch_dispatch_stack
in_function_mode = _C._is_torch_function_mode_enabled
in_functorch = _C._are_functorch_transforms_active
below_transforms = _C._DisableFuncTorch
is_legacy_batched = _C._functorch.is_legacy_batchedtensor  # as with is_grads_batched


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def in_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def caches_parametrizations() -> bool:
    return bool(parametrize._cache_enabled)


NATIVE = _C._VariableFunctions  # what torch's functions were before any patch


# ---- For the extension. These cost the host a fraction of what the public ones, which they replace, do. ----

_guards: Any = _C._dynamo.guards
_FUNCTIONS = {
    "increment_version": torch.autograd.graph.increment_version,
    "grad_enabled": torch.is_grad_enabled,
    "autocast_enabled": torch.is_autocast_enabled,
    "autocast_dtype": torch.get_autocast_dtype,
    "dispatch_modes": dispatch_modes,
    "transforms": in_functorch,
    "tracing": _C._is_tracing,
    "dual_level": partial(getattr, forward_ad, "_current_level"),
    "empty_on_cpu": _guards._empty_strided_cpu,
}
if torch.version.cuda:
    _FUNCTIONS |= {
        "empty_on_current_gpu": _guards._empty_strided_cuda,
        "current_gpu": _C._cuda_getDevice,
        "take_block": _C._cuda_cudaCachingAllocator_raw_alloc,
        "return_block": _C._cuda_cudaCachingAllocator_raw_delete,
    }
_core.use_torch(_FUNCTIONS)
LIBRARY.precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
LIBRARY.deterministic, LIBRARY.benchmark = _C._get_cudnn_deterministic, _C._get_cudnn_benchmark
LIBRARY.enabled = _C._get_cudnn_enabled

# ---- Autograd ----

# An operator's own autograd kernel passes a call on under this. register_autograd would cost a second trip
# through the dispatcher, refuse an operator that writes to its arguments, and drop tangents.
below_autograd = _C._AutoDispatchBelowAutograd

# Which gradients the running backward pass wants. ctx.needs_input_grad tells only which ones exist.
will_execute = _C._will_engine_execute_node
wants_every_gradient = torch.autograd.Variable._execution_engine.is_checkpoint_valid

# To notice writes to what a rule is shown or the queue holds, and to keep hooks from a gradient that is put
# off.
version_of: Callable[[Tensor], int] = attrgetter("_version")
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")


def _memory_of(value: Any) -> int | None:
    """What tells its storage from others, if it is a plain tensor or parameter."""
    is_plain = type(value) in (Tensor, nn.Parameter) and _C._has_storage(value)
    return _C._storage_address(value) if is_plain else None  # type: ignore[attr-defined]


def has_memory(tensor: Tensor) -> bool:
    return _memory_of(tensor) is not None


def frames_of_threads() -> Iterable[FrameType]:
    return sys._current_frames().values()


def _given_to_backward() -> list[Any]:
    """Only the frame of the caller's call tells, which on a GPU is another thread's."""
    code = torch.autograd.graph._engine_run_backward.__code__
    frames = (frame for top in frames_of_threads() for frame, _ in traceback.walk_stack(top))
    return flatten([frame.f_locals.get("args") for frame in frames if frame.f_code is code])


@lru_cache(maxsize=8)
def _given_memory(backward_pass: int) -> set[int | None]:
    return set(map(_memory_of, _given_to_backward())) - {None}


# Where Opacus adds up the uses of a parameter in one backward pass.
CURRENT_GRAD_SAMPLE = "_current_grad_sample"

# Every convolution with a graph passes through one of these. A traced TorchScript function calls the second,
# and the rest are the backends, which a program may call itself.
CONVOLUTION_OPERATORS = (
    "aten::convolution",
    "aten::_convolution",
    "aten::cudnn_convolution",
    "aten::cudnn_convolution_transpose",
    "aten::mkldnn_convolution",
    "aten::_nnpack_spatial_convolution",
    "aten::_conv_depthwise2d",
    "aten::conv_depthwise3d",
    "aten::_slow_conv2d_forward",
    "aten::slow_conv3d_forward",
    "aten::slow_conv_dilated2d",
    "aten::slow_conv_dilated3d",
    "aten::slow_conv_transpose2d",
    "aten::slow_conv_transpose3d",
    "aten::conv_tbc",
)


def lies_in(part: Tensor, whole: Tensor) -> bool:
    """Whether it starts within the other's memory. Unrelated parameters may share one flat buffer."""
    part, whole = torch.func.debug_unwrap(part), torch.func.debug_unwrap(whole)
    if part is whole or not (memory := _memory_of(part)) or memory != _memory_of(whole):
        return part is whole
    last = sum((size - 1) * stride for size, stride in zip(whole.shape, whole.stride(), strict=True))
    return bool(0 <= part.storage_offset() - whole.storage_offset() <= last)


def backward_pass() -> int:
    """A number for the running one."""
    return _C._current_graph_task_id()


def is_given_gradient(grad: Tensor) -> bool:
    """Whether its memory is that of a gradient which the caller gave to the running backward pass."""
    return _memory_of(grad) in _given_memory(backward_pass())


def base_of(tensor: Tensor) -> Tensor:
    """Itself, unless it is a view."""
    return tensor if tensor._base is None else tensor._base


def has_no_history(tensor: Tensor) -> bool:
    """Whether it is a leaf, or a view of one."""
    return base_of(tensor).grad_fn is None


record_event = _C._profiler._RecordFunctionFast  # the public record_function is an operator call of its own


def hide_from_compiler(function: Callable[..., Any]) -> None:
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def shortened(function: type[torch.autograd.Function], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that PyTorch puts around that and around `backward`.

    The autograd engine then calls the `backward` given here, and compiled autograd the function's own.
    """
    hide_from_compiler(backward)  # which would trace it when a compiled step calls backward()
    function._backward_cls.apply = backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


# ---- torch.compile ----


def constant(function: FunctionT) -> FunctionT:
    """torch.compiler.assume_constant_result, without its import of the compiler, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def in_traced_subgraph() -> bool:
    """Whether the compiler is within the likes of a checkpoint, where it can enter no torch function mode."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


def wrap_calls(operator: Any, wrapper: Callable[..., Any]) -> None:
    """A call of it from Python becomes `wrapper(dispatch, ...)`. This changes a new operator's hash."""
    hide_from_compiler(wrapper)
    operator._op = update_wrapper(partial(wrapper, operator._op), operator._op)


def mark_static(tensor: Tensor) -> None:
    """Lets a compiled program write to it within a CUDA graph, as to a buffer."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.mark_static_address(tensor, guard=False)


def run_untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Has the compiler follow a function by running it. It cannot trace an autograd function with a `jvp`."""
    return torch._dynamo.nonstrict_trace(function)(*arguments)


def compile_with_inductor(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any],
    cacheable: dict[str, str],
    last_passes: Sequence[Callable[[Any], Any]],
) -> Callable[..., Any]:
    """As the default backend does. A graph that calls other functions than PyTorch's is cached only if those
    are named, each with a version. `last_passes` extend the user's own last pass over the graph of both
    directions, and over that of each."""
    from torch._inductor import compile, config, list_mode_options

    known = config.unsafe_marked_cacheable_functions | cacheable
    settings = list_mode_options(mode or "default") | {"unsafe_marked_cacheable_functions": known}
    settings |= {name.replace("-", "_"): each for name, each in options.items()}
    for name, extend in zip(
        ("joint_custom_post_pass", "post_grad_custom_post_pass"), last_passes, strict=True
    ):
        settings[name] = extend(settings.get(name, getattr(config, name)))
    return compile(module, list(inputs), settings)  # type: ignore[no-any-return]


def draws_as_eager_mode(options: dict[str, Any]) -> bool:
    """Whether Inductor is told to leave random numbers to PyTorch's kernels."""
    from torch._inductor import config

    return bool(options.get("fallback_random", options.get("fallback-random", config.fallback_random)))


def graph_pass_base() -> Any:
    """Inductor's caches serve a graph pass only if it is of this class."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


# The entries of a node's `meta` that describe its own arguments.
OPERAND_NOTES = ("eager_input_vals", "tensor_meta")

# A view that does not declare itself one.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

# A change of type, before and after Inductor's decompositions.
CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def operator_of(node: torch.fx.Node) -> Any:
    """One that writes to its arguments stands in a wrapper, which takes them all by keyword."""
    is_wrapped = getattr(node.target, "__name__", "").startswith("auto_functionalized")
    return node.args[0] if is_wrapped else node.target


def parameter_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


def arguments_of(node: Any) -> dict[str, Any]:
    """All those of an operator's call, in order."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def check_node_of(tensor: Tensor, check: Any, constant: Any) -> object:
    """While compiling, calls `check(node, constant)` with the tensor's node in the graph so far."""
    torch._dynamo.comptime.comptime(_check_node_of)
    return tensor, check, constant  # or the compiler would drop them before that


def _check_node_of(context: Any) -> None:
    check, constant = (context.get_local(name).as_python_constant() for name in ("check", "constant"))
    check(context.get_local("tensor").as_proxy().node, constant)


def forget_dispatch(name: str) -> None:
    """After a kernel has been registered for it. The compiler's dispatcher remembers its choices."""
    getattr(torch.ops.aten, name.removeprefix("aten::")).default._dispatch_cache.clear()


def forget_compiled_code() -> None:
    """torch.compiler.reset would also drop the CUDA graphs and import the compiler."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def node_being_traced() -> torch.fx.Node | None:
    """The one that the compiler is running on fake tensors, if any."""
    utilities: Any = sys.modules.get("torch._dynamo.utils")
    return None if utilities is None else utilities.get_current_node()


def receiver_of(code: CodeType) -> str | None:
    """A method's name for `self`."""
    is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
    name = code.co_varnames[0] if code.co_argcount else None
    return name if is_method or name == "self" else None


def traced_callers() -> list[object]:
    """The `self` of each method that the compiler is within, the innermost last."""
    root: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    callers, frame = [], root.output.current_tx
    while frame is not root and frame is not None:
        callers.append(getattr(frame.symbolic_locals.get(receiver_of(frame.f_code)), "value", None))
        frame = frame.parent
    return [root.f_locals.get(receiver_of(root.f_code)), *reversed(callers)]


def guard_input(tensor: Tensor, holds: Callable[[Tensor], bool]) -> None:
    """While compiling, has the graph serve only those calls for whose tensor in that one's place it holds.
    The tensor's own guards would be skipped while its module is unchanged."""

    def add(builder: Any, guard: Any) -> None:
        code = [f"{holds.__name__}({builder.arg_ref(guard)})"]
        names = torch._dynamo.guards._get_closure_vars() | {holds.__name__: holds}
        builder.add_python_lambda_leaf_guard_to_root(code, code, names)

    for each in torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.graphargs:
        if each.example is tensor and each.source is not None:
            torch._dynamo.guards.install_guard(each.source.make_guard(add))


def when_traced(call: Callable[[], None]) -> None:
    """While compiling, has it called once the whole graph has been traced."""
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    output.add_graph_finalizer(lambda _: call())


def hold_while_compiling(value: object) -> None:
    """Keeps it alive until the frame that is being traced has been compiled and has its guards."""
    if (context := torch._guards.CompileContext.try_get()) is not None:
        vars(context).setdefault("convgrad_held", []).append(value)


def real_input(node: torch.fx.Node) -> object:
    """What an input of that graph stands for. None for other nodes. A checkpoint's graph has inputs of its
    own, with the examples of the outermost graph's. A strict export keeps parameters as attributes."""
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    if node.op != "placeholder":
        return output.nn_modules.get(str(node.target)) if node.op == "get_attr" else None
    outermost = output.root_tracer.graph
    inputs = (each.meta for each in outermost.find_nodes(op="placeholder") if "grapharg" in each.meta)
    own = example_of(node)
    return next((each["grapharg"].example for each in inputs if each.get("example_value") is own), None)


def given_for(node: torch.fx.Node) -> list[torch.fx.Node]:
    """For an input of a checkpoint's graph, the outermost graph's node that has its example."""
    outermost = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.root_tracer.graph
    own = example_of(node)
    if node.op != "placeholder" or node.graph is outermost or own is None:
        return []
    return [each for each in outermost.nodes if example_of(each) is own][:1]


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def share_memory(one: torch.fx.Node, other: torch.fx.Node) -> bool:
    examples = [example_of(one), example_of(other)]
    return all(isinstance(each, Tensor) for each in examples) and _C._is_alias_of(*examples)  # type: ignore[attr-defined]


def is_in_aot_trace(tensor: Tensor) -> bool:
    """Whether a compiler is tracing both passes, which is_compiling() does not tell in PyTorch 2.11."""
    return type(tensor) is torch._subclasses.functional_tensor.FunctionalTensor


def is_plain_fake(value: object) -> bool:
    """Whether it is what the compiler traces in the place of a tensor of no subclass."""
    return type(value) is FakeTensor


def traced_value(number: Any) -> Any:
    """That of a symbolic number in the call that is being traced, with no guard. None if it depends on
    data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def are_same_sizes(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """In every call that the graph serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return len(one) == len(other) and statically_known_true(sym_eq(tuple(one), tuple(other)))


flatten, flatten_with_structure, map_leaves = tree_leaves, tree_flatten, tree_map
copy_all, add_all, divide_all = (
    torch._foreach_copy_,
    torch._foreach_add,
    torch._foreach_div_,
)  # in few launches


@cache
def _drop_copies_to_self() -> None:
    """Where a program restores what an operator has written, PyTorch 2.11's Inductor is left with a copy of
    the tensor to itself. It takes that as leave to write in place, and so loses the restoring."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunction, KeywordArg, register_graph_pattern

    def drop(match: Any, tensor: Any) -> None:
        match.output_node().replace_all_uses_with(tensor)
        match.erase_nodes()

    tensor = KeywordArg("tensor")
    pattern = CallFunction(torch.ops.aten.copy_.default, tensor, tensor)
    register_graph_pattern(pattern, pass_dict=pass_patterns[-1])(drop)


def declare_to_inductor(operators: list[Any]) -> None:
    """It does this itself when it first meets one. But PyTorch 2.11's then spells out all that the arguments
    are computed from, which deep in a network does not end in useful time. Those that are declared leave the
    list."""
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering is None or "torch._inductor.graph" not in sys.modules:
        return
    while operators:
        if (operator := operators.pop()) not in lowering.lowerings:
            tag = torch._library.utils.get_layout_constraint_tag(operator, with_default=True)
            lowering.make_fallback(operator, layout_constraint=lowering.tag_to_layout_constraint(tag))


def finish_earlier_reads(operator: Any) -> None:
    """Inductor puts pointwise work off until its result is needed. It learns what an operator writes only
    after it has placed the call, so an earlier read would see the new value. Just before that it asks for the
    results' shapes, and this then tells it."""
    if "torch._inductor.fx_passes.post_grad" in sys.modules:
        _drop_copies_to_self()
    state = sys.modules.get("torch._inductor.virtualized")
    lowering: Any = state and state.V.graph
    node = getattr(lowering, "current_node", None)
    if node is None or node.target is not operator:
        return
    for parameter, value in zip(operator._schema.arguments, arguments_of(node).values(), strict=True):
        # A value without a name has no memory yet, so its earlier readers compute it for themselves.
        if parameter.is_write and value is not None and (name := lowering.env[value].maybe_get_name()):
            lowering.mark_buffer_mutated(name)


# ---- Modes ----

DispatchMode = TorchDispatchMode  # the documented way to see every operator
without_overrides = _C.DisableTorchFunction  # which would see each read of a tensor's attributes


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


@contextmanager
def without_modes(hidden: type, *beneath: TorchFunctionMode) -> Iterator[None]:
    """Turns off those of a class, and puts others beneath the rest. `with mode:` would put one above the
    user's, which have to see a call first."""

    def restack(modes: list[Any]) -> None:
        for _ in range(_C._len_torch_function_stack()):
            _C._pop_torch_function_stack()
        for each in modes:
            _C._push_on_torch_function_stack(each)

    before = function_modes()
    restack([*beneath, *[each for each in before if not isinstance(each, hidden)]])
    try:
        yield
    finally:
        restack(before)


def checkpoint_in_force() -> object:
    """What tells one non-reentrant checkpoint's forward pass from another's, or None outside of any."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def in_autograd_function() -> bool:
    """Whether a custom function's forward pass is running, as a reentrant checkpoint's is."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# ---- Modules. convgrad's are subclasses of PyTorch's, and use what their parents' forward passes do. ----

ConvBase = _ConvNd
ConvTransposeBase = _ConvTransposeNd
BatchNormBase = _BatchNorm
InstanceNormBase = _InstanceNorm
NORM_BASES = (_BatchNorm, _InstanceNorm, nn.GroupNorm)
CONV_FORWARD, INSTANCE_FORWARD, CHECK_RANK = "_conv_forward", "_apply_instance_norm", "_check_input_dim"
# Entries of vars(module).
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"


class KeepsBuffers(nn.Module):
    """Its own buffers keep their values through `to_empty` and a move to the meta device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            new = getattr(self, name)
            setattr(self, name, old if new.is_meta else new.copy_(old))
        return self


class WatchesTensors(nn.Module):
    """PyTorch has no hook for a move or a cast, and those for loading would be pickled."""

    def _while_tensors_change(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        with self._while_tensors_change():
            return super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        with self._while_tensors_change():
            super()._load_from_state_dict(*arguments, **keywords)


def shared_with_shallow_copies(module: nn.Module) -> object:
    """Something that a weak reference can follow, and that lives as long as the module's tensors. None if the
    module has no state yet."""
    return vars(module).get("_non_persistent_buffers_set")


def padding_of_mode(module: _ConvNd) -> Any:
    return module._reversed_padding_repeated_twice


def output_padding(module: _ConvTransposeNd, *arguments: Any) -> list[int]:
    return module._output_padding(*arguments)


def check_rank(module: _BatchNorm | _InstanceNorm, input: Tensor) -> None:
    module._check_input_dim(input)  # type: ignore[no-untyped-call]


def has_node_hooks(module: nn.Module) -> bool:
    """Those of register_backward_hook, which see and edit the weight's gradient too."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


# ---- Wrappers that reduce gradients in the backward pass, and so must be known to the queue ----


def is_sharded(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return,no-untyped-call]


def accept_on_cpu(kind: type[nn.SyncBatchNorm]) -> None:
    """DDP refuses every SyncBatchNorm on a CPU, since PyTorch's needs a GPU. This exempts one class."""
    check = DistributedDataParallel._passing_sync_batchnorm_handle

    def check_others(wrapper: DistributedDataParallel, model: nn.Module) -> None:
        for each in model.modules():
            if isinstance(each, nn.SyncBatchNorm) and not isinstance(each, kind):
                check(wrapper, each)  # type: ignore[no-untyped-call]

    DistributedDataParallel._passing_sync_batchnorm_handle = check_others  # type: ignore[method-assign]


# ---- The benchmark ----


def pause_gpu(cycles: int) -> None:
    """Lets the host run ahead. No public call keeps a stream busy without using the card's memory."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
