"""Every private name of torch that normkit uses. Each has a test, which shows when a release of torch changes it.

A name that any call of a norm may need is bound once, through `find`, with a stand-in. Any other is looked up inside a
function, and the part of normkit that calls that function first asks `fallback.why_off` whether it may.
"""

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normkit import stand_ins
from normkit.private import find

# Layers

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
    ConvolutionBase = nn.modules.conv._ConvNd
    InstanceNormBase = nn.modules.instancenorm._InstanceNorm
    NormBase = nn.modules.batchnorm._NormBase
    TransposedConvolutionBase = nn.modules.conv._ConvTransposeNd
else:  # whatever they are called
    BatchNormBase, InstanceNormBase = nn.BatchNorm2d.__base__, nn.InstanceNorm2d.__base__
    ConvolutionBase, TransposedConvolutionBase = nn.Conv2d.__base__, nn.ConvTranspose2d.__base__
    NormBase = BatchNormBase.__base__

WEIGHT_NORM_LOADER = "_weight_norm_compat_hook"  # the name of the hook by which it reads older state dicts


def parametrized_norms() -> tuple[Any, ...]:
    """The classes of torch's weight norm and spectral norm."""
    return tuple(find(f"torch.nn.utils.parametrizations:{name}", ()) for name in ("_WeightNorm", "_SpectralNorm"))


tree_leaves = find("torch.utils._pytree:tree_leaves", stand_ins.tree_leaves)
tree_map = find("torch.utils._pytree:tree_map", stand_ins.tree_map)
tree_map_only = find("torch.utils._pytree:tree_map_only", stand_ins.tree_map_only)

# A table that cannot be found counts as holding a hook.
_HOOK_KINDS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_GLOBAL_HOOKS = _GLOBAL_FORWARD, _GLOBAL_FORWARD_PRE, _GLOBAL_BACKWARD, _GLOBAL_BACKWARD_PRE = [
    find(f"torch.nn.modules.module:_global_{kind}", {0: None}) for kind in _HOOK_KINDS
]
_GLOBAL_WITH_KWARGS = find("torch.nn.modules.module:_global_forward_hooks_with_kwargs", {})


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook, the module's own or a global one, sees its calls."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _GLOBAL_FORWARD
        or _GLOBAL_FORWARD_PRE
        or _GLOBAL_BACKWARD
        or _GLOBAL_BACKWARD_PRE
    )


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts that `has_hooks` looks at."""
    return [*[getattr(module, f"_{kind}") for kind in _HOOK_KINDS], *_GLOBAL_HOOKS]


# `nn.Module` looks these two methods up on the instance. The first runs the hooks and the forward.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"
COMPILED_CALL = "_compiled_call_impl"  # if it is set, a call goes there instead, past all hooks

_MODULE_CALL = find("torch.nn:Module._wrapped_call_impl", None), find(f"torch.nn:Module.{CALL}", None)
_KNOWS_CALLS = all(_MODULE_CALL) and find(f"torch.nn:Module.{COMPILED_CALL}", True) is None


# Whether a frame's code is that of `nn.Module.__call__`, whose `self` is the module.
is_module_call = functools.partial(operator.is_, getattr(_MODULE_CALL[0], "__code__", None))


def only_runs_forward(module: nn.Module, call: Any) -> bool:
    """Whether `call`, a bound `__call__`, would do nothing but run the module's `forward`."""
    return (
        not is_dynamo_compiling()
        and _KNOWS_CALLS
        and (call.__func__, type(module)._call_impl) == _MODULE_CALL  # tracers and profilers patch these
        and module._compiled_call_impl is None
        and not has_hooks(module)
        and not _is_tracing()
    )


def hides_keywords_from_a_hook(module: nn.Module) -> bool:
    """Whether one of the forward hooks is given only the positional arguments."""
    has_own = len(module._forward_hooks) > len(module._forward_hooks_with_kwargs)
    return has_own or len(_GLOBAL_FORWARD) > len(_GLOBAL_WITH_KWARGS)


def unbatched_rank(instance_norm: Any) -> int:
    """The rank of input that is one sample without a batch axis. 0 for a layer that `swap` made, which takes none."""
    return 0 if "takes_only_batches" in instance_norm.__dict__ else instance_norm._get_no_batch_dim()


def is_compiled_in_place(module: nn.Module) -> bool:
    """True, too, where that cannot be told."""
    return getattr(module, COMPILED_CALL, True) is not None


def calls_forward_alone(module: Any) -> bool:
    """Whether nothing stands between a call and the class's forward: no hook, patch, compiler or own `__call__`."""
    return (
        type(module).__call__ is _MODULE_CALL[0]
        and module._compiled_call_impl is None
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, which takes a tenth of a small call's time when it goes through `nn.Module`."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def affine_of(module: nn.Module) -> tuple[Any, Any]:
    """Likewise for the weight and the bias."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:  # a parametrization or a wrapper has moved one
        return module.weight, module.bias


def buffer(module: nn.Module, name: str) -> Any:
    """Likewise for a buffer."""
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name)


# Who is watching

tracing_state = find("torch._C:_get_tracing_state", lambda: torch.jit.is_tracing() or None)  # that, and cheaper
count_function_modes = find("torch._C:_len_torch_function_stack", lambda: 1)
function_modes = find("torch.overrides:_get_current_function_mode_stack", list)  # from the outside in
_is_tracing = find("torch._C:_is_tracing", torch.jit.is_tracing)
_count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
_is_in_functorch = find("torch._C:_are_functorch_transforms_active", stand_ins.is_in_functorch)


def _holder(module: str, variable: str, stand_in: Any) -> Any:
    """The module, for a variable of it that must be read anew each time."""
    return stand_in if find(f"{module}:{variable}", None) is None else sys.modules[module]


_compiler = _holder("torch.compiler", "_is_exporting_flag", None)
_forward_ad = _holder("torch.autograd.forward_ad", "_current_level", stand_ins.ForwardLevel())
_dispatch = _holder(
    "torch.utils._python_dispatch", "_is_in_torch_dispatch_mode", SimpleNamespace(_is_in_torch_dispatch_mode=True)
)


def is_exported() -> bool:
    """Recording a graph that has to run without normkit. In torch 2.11, the public test is true when compiling too."""
    is_exporting = torch.compiler.is_exporting() if _compiler is None else _compiler._is_exporting_flag
    return is_exporting or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Inside torch.func or forward-mode AD, where a custom autograd function gives wrong nested derivatives."""
    return bool(_is_in_functorch()) or _forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether operators go into a graph or through a transform. A dispatch mode alone only watches them run."""
    return torch.compiler.is_compiling() or _is_tracing() or is_transformed()


def is_watched() -> bool:
    """Whether anything records or transforms operators. It would not see a kernel write through a pointer."""
    return (
        is_dynamo_compiling()
        or _count_dispatch_modes() > 0
        or _dispatch._is_in_torch_dispatch_mode
        or _is_tracing()
        or _is_in_functorch()
        or _forward_ad._current_level >= 0
    )


def circumstances() -> list[tuple[Any, ...]]:
    """Builtins, with their arguments, whose answers change when gradients, autocast or any watcher is turned on."""
    return [
        (torch.is_grad_enabled,),
        (is_any_autocast_enabled,),
        (count_function_modes,),
        (_count_dispatch_modes,),
        (_is_tracing,),
        (_is_in_functorch,),
        (vars(_dispatch).get, "_is_in_torch_dispatch_mode"),
        (vars(_forward_ad).get, "_current_level"),
    ]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Suspends dispatch modes and torch function modes."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(count_function_modes())]
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """This thread's operators go to its `__torch_dispatch__`. torch's own modes also set flags of the process."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Keeps this thread's operators out of torch's profiler."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


without_torch_function = find("torch._C:DisableTorchFunction", None)


def remove_function_mode(mode: Any) -> None:
    """Wherever it is on the stack."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(count_function_modes())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def only_sets_device(mode: Any) -> bool:
    """Whether it is the mode of `with torch.device(...)` or `torch.set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def has_say_in_functions(kind: Any) -> bool:
    """Whether this class of tensor would now be asked to compute torch's functions itself."""
    overrides = kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    return overrides and torch._C._is_torch_function_enabled()


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


# It gives None unless the caller runs inside `torch.compile`, between two of its graphs.
dynamo_callback = find("torch._C:_dynamo.eval_frame.get_eval_frame_callback", lambda: None)


def never_compile_alone(function: Any) -> Any:
    """Dynamo may still trace through it, but will not begin a graph there."""
    with contextlib.suppress(AttributeError):  # then the parts that rely on this are off
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_compile_alone
def is_inside_compile() -> bool:
    """Inside `torch.compile`, even in a piece that it has left to Python."""
    return is_dynamo_compiling() or dynamo_callback() is not None


def never_compile(function: Any) -> Any:
    """Dynamo begins no graph in it, nor in what it calls. torch's own decorator for this would import Dynamo."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True
    function._torchdynamo_disable_msg = "this part of normkit runs in Python"
    return function


def is_tracing_a_region() -> bool:
    """Whether Dynamo is now inside a graph within its graph, such as the region of a checkpoint. Or it may be."""
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", None)
    is_root = find("torch._dynamo.output_graph:OutputGraph.is_root_tracer", None)
    return translator is None or is_root is None or not is_root(translator().output)


# Operators


_has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key", stand_ins.has_kernel)


def has_kernel(operator: str, tensor: Tensor) -> bool:
    """Whether torch's operator has a kernel for this kind of tensor."""
    is_fake = isinstance(tensor, FAKE_TYPES) or tensor.is_meta
    key = "Meta" if is_fake else {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}.get(tensor.device.type)
    return _has_kernel(f"aten::{operator}", key or "PrivateUse1")


@functools.cache
def fused_weight_norm() -> tuple[Any, Any]:
    """`(v, g, dim) → g·v/‖v‖, ‖v‖` and `(dw, v, g, ‖v‖, dim) → dv, dg`, or None for one that is gone.

    They take contiguous tensors of one dtype, and the first or the last axis.
    """
    backward = find("torch:ops.aten._weight_norm_interface_backward.default", None)
    return find("torch:_weight_norm_interface", None), backward


# Tensors

# What compilers trace with.
FAKE_TYPES = (
    find("torch._subclasses.fake_tensor:FakeTensor", stand_ins.NoTensor),
    find("torch._subclasses.functional_tensor:FunctionalTensor", stand_ins.NoTensor),
)

assertion = find("torch:_assert", None)  # what model libraries call in place of `assert`
has_storage = find("torch._C:_has_storage", stand_ins.has_storage)
is_lazy_zero = find("torch:Tensor._is_zerotensor", lambda _: False)  # a zero gradient has a size, but no memory
_assert_async = find("torch:_assert_async", None)


def behind_expansion(tensor: Any) -> Any:
    """The parameter for which one of torch's `ExpandedWeight`s collects per-sample gradients. Others are unchanged."""
    return tensor.orig_weight if type(tensor).__name__ == "ExpandedWeight" else tensor


def assert_when_run(condition: Tensor, message: str) -> None:
    """A check of a value that can be part of a graph."""
    if _assert_async is not None and not is_transformed():
        _assert_async(condition, message)


def version_of(tensor: Tensor) -> int:
    """The count of its changes in place."""
    return tensor._version


def suggested_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def likeness_to(tensor: Tensor) -> Callable[[Any], bool]:
    """A quick test that an object is a tensor of the same class, kind, device, dtype, shape and strides."""
    guards = find("torch._C:_dynamo.guards.TensorGuards", stand_ins.TensorGuards)
    return guards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def quick_allocator(device_type: str) -> Callable[..., Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device, in under half the time. It takes only tuples."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


def kernel_launcher() -> Callable[..., None]:
    """Inductor's way to start a Triton kernel: `(function, *grid, warps, shared bytes, types, arguments, stream)`."""
    return torch._C._StaticCudaLauncher._launch_kernel


class TensorLayout(NamedTuple):
    """Where compiled code finds, without a call, what DLPack does not tell it."""

    handle_word: int  # of a Python tensor: its C++ tensor, which is one pointer to the implementation
    keys_word: int  # of the implementation: its set of dispatch keys
    lazy_keys: int  # those of a tensor whose memory does not hold its values: a negated view, or a zero gradient


def tensor_layout() -> TensorLayout:
    """Found by looking for known values, and so never a guess."""

    def word_with(value: int, address: int, words: int) -> int:
        memory = (ctypes.c_uint64 * words).from_address(address)
        return next(word for word in range(words) if memory[word] == value)

    with unwatched():
        plain = torch.empty(1, device="cpu")
        lazy = plain._neg_view(), torch._efficientzerotensor(1, device="cpu")
        keys, negated, zero = (torch._C._dispatch_keys(tensor).raw_repr() for tensor in (plain, *lazy))
        handle_word = word_with(plain._cdata, id(plain), Tensor.__basicsize__ // 8)
        return TensorLayout(handle_word, word_with(negated, lazy[0]._cdata, 24), (negated | zero) & ~keys)


def c_library() -> ctypes.CDLL:
    """Holds torch's stable C functions."""
    # Windows finds it by name. Elsewhere a lookup in the extension module goes on to the libraries that it links.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def c_wrapper() -> Any:
    """The C++ function that makes a Python tensor of a C++ one. torch 2.14 has a stable name for it, but 2.11 none."""
    if sys.platform == "win32":
        return ctypes.CDLL("torch_python.dll")["?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"]
    return c_library()["_Z16THPVariable_WrapRKN2at10TensorBaseE"]


# Autocast


_is_any_autocast_enabled = find("torch._C:_is_any_autocast_enabled", stand_ins.is_any_autocast_enabled)


def is_autocast_enabled_even_on_mps() -> bool:
    return _is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


# torch's own check leaves out MPS. Where there is none, it serves alone, since every call of a norm asks.
is_any_autocast_enabled = is_autocast_enabled_even_on_mps if torch.backends.mps.is_built() else _is_any_autocast_enabled


def has_autocast_rule(operator: str, device_type: str) -> bool:
    return _has_kernel(f"aten::{operator}", f"Autocast{device_type.upper()}")


# Autograd

# A number of its own for each, and −1 outside any.
current_backward_pass = find("torch._C:_current_graph_task_id", stand_ins.current_backward_pass)
is_graph_retained = find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
is_multithreading_enabled = find("torch._C:_is_multithreading_enabled", lambda: True)


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def will_run(node: Any) -> bool:
    """Whether the current backward pass reaches this node."""
    return current_backward_pass() != -1 and torch._C._will_engine_execute_node(node)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends preparing for torch.func."""
    if find("torch.autograd:Function._backward_cls", None) is None:
        return function.apply
    function._backward_cls.apply = function.backward  # or the node looks up `backward` and `vjp` on each call
    return super(torch.autograd.Function, function).apply


# Activation checkpointing


def open_checkpoints() -> list[Any]:
    """From the inside out: each non-reentrant checkpoint's state, or a weak reference to it if it is being repeated."""
    autograd, hooks = torch._C._autograd, []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top can be read
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(*pair)
    functions = [inspect.unwrap(pack) for pack, _ in hooks if inspect.isfunction(pack)]
    held = [value for function in functions for value in inspect.getclosurevars(function).nonlocals.values()]
    state = sys.modules["torch.utils.checkpoint"]._CheckpointFrame
    return [value for value in held if isinstance(value() if type(value) is weakref.ref else value, state)]


def repeat_checkpoints_within(context: Callable[[], Any]) -> None:
    """Makes the non-reentrant checkpoints that are open enter `context()` when backward repeats them."""
    for state in open_checkpoints():
        if type(state) is not weakref.ref and context not in vars(state).setdefault("normkit_contexts", []):
            state.normkit_contexts.append(context)
            state.recompute_fn = context()(state.recompute_fn)  # as a decorator, it is made anew for each call


def is_inside_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled()


def current_autograd_node() -> Any:
    return torch._C._current_autograd_node()


# Dynamo's graphs

# Where the functions that a graph calls are defined, if they are torch's or Python's own.
OPERATOR_MODULES = frozenset(
    ("_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C", "torch._C._nn", "torch._C._linalg")
)


def storage_key(tensor: Tensor) -> int:
    """The same for all views of one storage, even a fake one without an address."""
    return tensor.untyped_storage()._cdata


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def is_mutating_operator(target: Any) -> bool:
    """Whether it is one of `torch.ops`, and writes into an argument under any of its schemas."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in target._schemas.values())
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def is_checkpoint(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_contexts(region: torch.fx.GraphModule) -> Any:
    """The `context_fn` that the checkpoint of this region was given, if any."""
    return region.meta.get("_checkpoint_context_fn")


def compile_with_inductor(module: torch.fx.GraphModule, example_inputs: Any, mode: str | None) -> Any:
    compiler = find("torch:_TorchCompileInductorWrapper", None)
    return module.forward if compiler is None else compiler(mode, None, None)(module, example_inputs)


# Saved tensors


_top_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: (None, None))


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _top_saved_tensor_hooks(True)


def allows_saved_tensor_hooks() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def saved_on(node: Any, name: str) -> Any:
    """What one of torch's own autograd nodes saved under this name, or None."""
    return getattr(node, f"_saved_{name}", None)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def unsafe_view(tensor: Tensor, shape: Any) -> Tensor:
    """A view that autograd takes for a new tensor. Nothing may use `tensor` afterwards."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def seal(tensor: Tensor) -> None:
    """Marks its memory copy-on-write, with no other owner. Taking a pointer to write through ends that, for free."""
    with contextlib.suppress(RuntimeError):  # memory that torch does not own cannot be marked
        tensor.detach()._lazy_clone()


def is_sealed(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def gradient_hooks_of(tensor: Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Hooks under a key of our own. torch numbers its hooks afresh in each process, so a new one can displace a pickled one.


def set_hooks_around(
    module: nn.Module, key: int, before: Callable[..., None], after: Callable[..., None], with_kwargs: bool = False
) -> None:
    """`after` runs even if the forward raises an `Exception`. `with_kwargs` is for `before`."""
    if with_kwargs:
        module._forward_pre_hooks_with_kwargs[key] = True
    module._forward_pre_hooks[key], module._forward_hooks[key] = before, after
    module._forward_hooks_always_called[key] = True


def remove_hooks_around(module: nn.Module, key: int) -> bool:
    """Tells whether they were there."""
    module._forward_hooks.pop(key, None)
    module._forward_hooks_always_called.pop(key, None)
    module._forward_pre_hooks_with_kwargs.pop(key, None)
    return module._forward_pre_hooks.pop(key, None) is not None


def without_hooks(state: dict[str, Any], keys: Container[int]) -> dict[str, Any]:
    """A module's state for pickling, with tables of hooks that lack those keys."""
    tables = {name: table for name, table in state.items() if name.startswith("_forward_") and isinstance(table, dict)}
    return state | {
        name: type(table)((key, hook) for key, hook in table.items() if key not in keys)
        for name, table in tables.items()
    }


def is_sharding_unit(module: nn.Module) -> bool:
    """Whether calling it makes FSDP gather parameters."""
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__)
