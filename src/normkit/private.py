"""Looking up torch's private names, any of which a release may take away.

A name either has a stand-in, or is listed under the parts of normkit that cannot do without it.
"""

import pkgutil
from typing import Any

_EAGER_CALLS = """
    torch.nn:Module._call_impl torch.nn:Module._wrapped_call_impl torch.nn:Module._compiled_call_impl
    torch._C:_len_torch_function_stack torch._C:_len_torch_dispatch_stack torch._C:_are_functorch_transforms_active
    torch.autograd.forward_ad:_current_level torch.utils._python_dispatch:_is_in_torch_dispatch_mode
"""
_KERNELS = """
    torch._C:_AutoDispatchBelowAutograd torch._C:_current_graph_task_id torch._C:_will_engine_execute_node
    torch:Tensor._is_zerotensor
"""
_FUNCTION_MODES = """
    torch._C:_len_torch_function_stack torch._C:_pop_torch_function_stack torch._C:_push_on_torch_function_stack
    torch.overrides:_get_current_function_mode_stack torch._C:_disabled_torch_function_impl
    torch._C:_is_torch_function_enabled torch.utils._python_dispatch:_disable_current_modes
"""
_DYNAMO_FRAMES = """
    torch._C:_dynamo.eval_frame.get_eval_frame_callback torch._C:_dynamo.eval_frame.set_code_exec_strategy
    torch._C:_dynamo.eval_frame._FrameExecStrategy torch._C:_dynamo.eval_frame._FrameAction
"""
_SAVED_TENSOR_HOOKS = """
    torch._C:_autograd._top_saved_tensors_default_hooks torch._C:_autograd._pop_saved_tensors_default_hooks
    torch._C:_autograd._push_saved_tensors_default_hooks
"""
_GRAPHS = "torch:Tensor._version torch:UntypedStorage._cdata torch._prims_common:suggest_memory_format"

NEEDED_BY = {
    "cpu": f"""
        {_KERNELS} {_FUNCTION_MODES} torch:Tensor._cdata torch:Tensor._neg_view torch:_efficientzerotensor
        torch._C:_dispatch_keys
    """,
    "triton": _KERNELS,
    "shortcuts": _EAGER_CALLS,
    "rules": f"{_FUNCTION_MODES} torch._C:_push_on_torch_dispatch_stack torch._C:_pop_torch_dispatch_stack",
    "replay": f"""
        {_SAVED_TENSOR_HOOKS} torch.utils.checkpoint:_CheckpointFrame torch._C:_current_autograd_node
        torch._C:_is_fwd_grad_enabled torch._C:_current_graph_task_id
    """,
    "accelerate": f"""
        {_EAGER_CALLS} {_FUNCTION_MODES} {_DYNAMO_FRAMES} {_GRAPHS} torch.nn:Module._replicate_for_data_parallel
        torch._C:_autograd._enable_record_function
    """,
    "compile": f"""
        {_GRAPHS} torch._subclasses.fake_tensor:FakeTensor torch._ops:OpOverload torch._ops:OpOverloadPacket
    """,
    "save_memory": f"""
        {_FUNCTION_MODES} {_DYNAMO_FRAMES} {_SAVED_TENSOR_HOOKS} torch.utils.checkpoint:_CheckpointFrame
        torch._C:DisableTorchFunction torch._C:_autograd._saved_tensors_hooks_is_enabled torch._C:_is_fwd_grad_enabled
        torch._C:_current_graph_task_id torch._C:_len_torch_dispatch_stack torch.autograd:Variable._execution_engine
        torch.utils._python_dispatch:_is_in_torch_dispatch_mode torch.nn:Module._compiled_call_impl
        torch:Tensor._version torch:Tensor._base torch:Tensor._lazy_clone torch._C:_is_cow_tensor
        torch:Tensor._backward_hooks
    """,
}

stood_in_for: list[str] = []  # the names whose stand-ins serve


def find(name: str, stand_in: Any) -> Any:
    """The object that "module:attribute" names, or else the stand-in."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        if name not in stood_in_for:
            stood_in_for.append(name)
        return stand_in


def require(part: str) -> None:
    """Raises `LookupError` unless this part of normkit has all the names that it needs."""
    for name in NEEDED_BY[part].split():
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            raise LookupError(f"this release of torch has no {name.replace(':', '.')}") from error


def constant_when_compiled(function: Any) -> Any:
    """Dynamo calls it while it traces, and keeps the result. torch's own decorator for this would import Dynamo."""
    function._dynamo_marked_constant = True
    return function
