"""torch's private names: that they are all in one module, and still do what normkit relies on."""

import ast
import contextlib
import ctypes
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils._expanded_weights import ExpandedWeight
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit
from normkit import internals, private
from tests.support import run_python

PACKAGE = Path(normkit.__file__).parent


def is_private(dotted):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))


def test_no_other_module_names_one():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "internals.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [".".join(filter(None, (getattr(node, "module", None), alias.name))) for alias in node.names]
            for name in filter(re.compile(r"(torch|nn|F|dist|forward_ad)(\.\w+)+").fullmatch, names):
                assert not is_private(name), f"{path}: {name}"


def test_each_has_a_test():
    tree = ast.parse((PACKAGE / "internals.py").read_text())
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"}
    targets = [target for node in tree.body if isinstance(node, ast.Assign) for target in ast.walk(node.targets[0])]
    names |= {target.id for target in targets if isinstance(target, ast.Name) and target.id[0] != "_"}
    assert names - set(re.findall(r"internals\.(\w+)", Path(__file__).read_text())) == set()


def test_importing_needs_none_of_the_checkpoints_state():
    code = "import torch.utils.checkpoint as c; del c._CheckpointFrame; import normkit; print(normkit.__version__)"
    assert run_python(code).strip() == normkit.__version__


def test_the_parts_of_torchs_weight_norms():
    layer = nn.utils.parametrizations.spectral_norm(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    assert tuple(map(type, layer.parametrizations.weight)) == internals.parametrized_norms()
    assert [each.hook.__name__ for each in layer._load_state_dict_pre_hooks.values()] == [internals.WEIGHT_NORM_LOADER]


def test_dynamo_is_seen_once_it_is_imported():
    torch.compile(abs, backend="eager")
    assert internals.is_dynamo_imported()


def test_base_classes():
    assert issubclass(nn.SyncBatchNorm, internals.BatchNormBase)
    assert (
        issubclass(nn.InstanceNorm1d, internals.InstanceNormBase)
        and internals.unbatched_rank(nn.InstanceNorm2d(1)) == 3
    )
    assert issubclass(internals.BatchNormBase, internals.NormBase)
    assert issubclass(nn.ConvTranspose1d, internals.TransposedConvolutionBase)
    assert issubclass(internals.TransposedConvolutionBase, internals.ConvolutionBase)


def test_trees():
    tree = {"a": [1, (2.0,)]}
    assert internals.tree_leaves(internals.tree_map(str, internals.tree_map_only(int, lambda n: -n, tree))) == [
        "-1",
        "2.0",
    ]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks(kind, is_global):
    module = nn.ReLU()
    register = (
        getattr(nn.modules.module, f"register_module_{kind}_hook")
        if is_global
        else getattr(module, f"register_{kind}_hook")
    )
    with register(lambda *_: None):
        assert internals.has_hooks(module) and internals.hides_keywords_from_a_hook(module) == (kind == "forward")
    assert not internals.has_hooks(module)
    with module.register_forward_hook(print, with_kwargs=True):
        assert not internals.hides_keywords_from_a_hook(module)


def test_a_call_that_only_runs_forward(monkeypatch):
    module = nn.ReLU()
    assert internals.only_runs_forward(module, module.__call__)
    with module.register_forward_pre_hook(print):
        assert not internals.only_runs_forward(module, module.__call__)
    for name in ("__call__", "_call_impl"):
        with monkeypatch.context() as patch:
            patch.setattr(nn.Module, name, lambda *_: None)
            assert not internals.only_runs_forward(module, module.__call__)


def test_fields_of_a_module():
    norm = nn.BatchNorm1d(2)
    assert internals.affine_of(norm)[0] is internals.parameter(norm, "weight") is norm.weight
    assert internals.buffer(norm, "running_var") is norm.running_var
    nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())
    assert torch.equal(internals.affine_of(norm)[0], internals.parameter(norm, "weight")) and norm.weight[0] < 1
    assert not internals.is_compiled_in_place(norm)
    norm.compile()
    assert internals.is_compiled_in_place(norm)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_watchers():
    seen = []

    def look(x):
        seen.append((internals.is_watched(), internals.is_transformed(), internals.tracing_state() is not None))
        return x + 1

    x = torch.ones(2)
    look(x), torch.vmap(look)(x), torch.jit.trace(look, x, check_trace=False)
    with forward_ad.dual_level():
        look(x)
    with FlopCounterMode(display=False):
        look(x)
    assert seen == [(0, 0, 0), (1, 1, 0), (1, 0, 1), (1, 1, 0), (1, 0, 0)]
    with torch._subclasses.FakeTensorMode():
        assert isinstance(torch.ones(1), internals.FAKE_TYPES)
        with internals.unwatched():
            assert type(torch.ones(1)) is torch.Tensor


def test_the_parts_of_a_modules_call():
    norm = nn.ReLU()
    assert internals.calls_forward_alone(norm) and getattr(norm, internals.REPLICATE)() is not norm
    vars(norm)[internals.CALL] = lambda: "call"
    assert norm() == "call"
    vars(norm)[internals.COMPILED_CALL] = lambda: "compiled"
    assert norm() == "compiled" and not internals.calls_forward_alone(norm)


def test_a_function_that_dynamo_leaves_to_python():
    probe = internals.dynamo_callback
    look = internals.never_compile_alone(lambda: (torch.compiler.is_dynamo_compiling(), probe() is not None))
    assert look() == (False, False) and torch.compile(look, backend="eager")() == (False, True)


def test_function_modes_and_the_profiler():
    with torch.device("meta"):
        assert internals.count_function_modes() == 1 and all(
            map(internals.only_sets_device, internals.function_modes())
        )
        with internals.unwatched():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
    kinds = torch.Tensor, nn.Parameter, type("Own", (torch.Tensor,), {})
    assert [internals.has_say_in_functions(kind) for kind in kinds] == [False, False, True]
    with torch.profiler.profile() as profile:
        with internals.unprofiled():
            x = torch.ones(1)
        x.neg()
    assert [event.name for event in profile.events()] == ["aten::neg"]


def test_tensors():
    x, weight = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), nn.Parameter(torch.ones(2))
    assert internals.suggested_memory_format(x[:, :2]) == torch.channels_last
    assert internals.version_of(x) + 1 == internals.version_of(x.add_(1))
    assert internals.is_lazy_zero(torch._efficientzerotensor(2)) and not internals.is_lazy_zero(x)
    assert internals.has_storage(x) and not torch.vmap(lambda t: torch.tensor(internals.has_storage(t)))(x).any()
    assert internals.behind_expansion(ExpandedWeight(weight, 2, "sum")) is internals.behind_expansion(weight) is weight
    with pytest.raises(AssertionError, match="the message"):
        internals.assertion(False, "the message")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_when_run(torch.tensor(False), "the message")


def test_likeness_and_quick_allocation():
    x = internals.quick_allocator("cpu")((3, 2), (1, 3), torch.float16)
    assert (x.shape, x.stride(), x.dtype) == ((3, 2), (1, 3), torch.float16) and internals.quick_allocator("cuda")
    is_alike, zeros = internals.likeness_to(x), torch._efficientzerotensor(2, 3, dtype=x.dtype).t()
    unlike = None, x[:2], x.contiguous(), x.bfloat16(), x.to("meta"), x._neg_view(), zeros, nn.Parameter(x, False)
    assert is_alike(x.clone()) and not any(map(is_alike, unlike))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for GPUs")
def test_the_kernel_launcher_takes_its_arguments():
    assert internals.kernel_launcher()(0, 0, 1, 1, 4, 0, "Oif", (0, 1, 2.0), 0) is None  # an empty grid starts nothing


def test_the_c_functions_take_a_pointer_to_the_implementation():
    view, offset = torch.ones(5, 3)[2], ctypes.c_int64()
    layout: internals.TensorLayout = internals.tensor_layout()
    handle = ctypes.c_void_p.from_address(id(view) + 8 * layout.handle_word)
    lazy = view._neg_view(), torch._efficientzerotensor(2)[1:]
    for tensor in (view, nn.Parameter(view), view.bfloat16(), torch.inference_mode()(torch.ones)(1), *lazy):
        keys = ctypes.c_uint64.from_address(tensor._cdata + 8 * layout.keys_word).value
        assert bool(keys & layout.lazy_keys) == any(tensor is one for one in lazy)
    assert internals.c_library().aoti_torch_get_storage_offset(ctypes.byref(handle), ctypes.byref(offset)) == 0
    assert offset.value == 6
    wrap = ctypes.cast(internals.c_wrapper(), ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p))
    assert wrap(ctypes.byref(handle)) is view


def test_autocast():
    assert internals.has_autocast_rule("layer_norm", "cuda") and not internals.has_autocast_rule("relu", "cpu")
    assert not internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled() and internals.is_autocast_enabled_even_on_mps()
    torch.set_autocast_enabled("mps", True)
    is_seen = internals.is_autocast_enabled_even_on_mps()
    torch.set_autocast_enabled("mps", False)
    assert is_seen and not internals.is_autocast_enabled_even_on_mps()


def test_constants_and_regions_under_dynamo():
    is_in_region = private.constant_when_compiled(lambda: internals.is_tracing_a_region())

    def add(x):
        return x + is_in_region() + 10 * internals.is_recorded()

    both = torch.compile(lambda x: (add(x), checkpoint(add, x, use_reentrant=False)), fullgraph=True, backend="eager")
    assert both(torch.zeros(())) == (10, 11) and not internals.is_recorded()


def test_operators():
    v, g = torch.tensor([[3.0, 4.0]]), torch.tensor([[10.0]])
    assert internals.has_kernel("native_batch_norm", v) and not internals.has_kernel("batch_norm_stats", v)
    weight, lengths = internals.fused_weight_norm()[0](v, g, 0)
    assert weight.tolist() == [[6, 8]] and lengths.tolist() == [[5]]
    assert internals.fused_weight_norm()[1](v, v, g, lengths, 0)[1].tolist() == [[5]]


def test_autograd():
    seen = []

    class Looks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            seen.append(internals.is_inside_autograd_function())
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            reaches = internals.will_run(other.grad_fn)
            seen.append((internals.is_graph_retained(), reaches, internals.current_autograd_node() is ctx))
            assert internals.current_backward_pass() >= 0
            return dy, dy

    x, leaf = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    other = leaf * 2
    y = internals.direct_apply(Looks)(x, other)
    torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, leaf)
    assert seen == [True, (True, False, True), (False, True, True)]
    assert internals.current_backward_pass() == -1 and not internals.is_inside_autograd_function()
    with internals.below_autograd():
        assert not (x * 2).requires_grad
    with torch.autograd.set_multithreading_enabled(False):
        assert not internals.is_multithreading_enabled()


def test_checkpoints():
    seen = []

    def region(x):
        seen.append([type(state) is weakref.ref for state in internals.open_checkpoints()])
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [[False], [True]] and internals.open_checkpoints() == []


def test_dynamos_graphs():
    seen = []

    def contexts():
        return contextlib.nullcontext(), contextlib.nullcontext()

    def function(x):
        y = checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)
        return torch.linalg.vector_norm(nn.functional.gelu(nn.functional.relu(y + 1)))

    def backend(module, example_inputs):
        seen.append(module)
        return lambda x: (x,)

    torch.compile(function, backend=backend)(torch.ones(2, requires_grad=True))
    region, *calls = [node for node in seen[0].graph.nodes if node.op == "call_function"]
    assert internals.is_checkpoint(region) and not any(map(internals.is_checkpoint, calls))
    assert internals.checkpoint_contexts(seen[0].get_submodule(region.args[0].target)) is contexts
    assert {node.target.__module__ for node in calls} <= internals.OPERATOR_MODULES
    unused = seen[0].graph.call_function(torch.zeros, (1,))
    seen[0].graph.erase_node(unused)
    assert internals.is_erased(unused) and not internals.is_erased(region)

    x, aten = torch.empty(4, device="meta"), torch.ops.aten
    assert internals.storage_key(x) == internals.storage_key(x[1:]) != internals.storage_key(x.clone())
    assert all(map(internals.is_mutating_operator, (aten.add_, aten.add.out)))
    assert not any(map(internals.is_mutating_operator, (aten.add.Tensor, torch.add)))
    assert torch.compile(lambda x: x.t(), backend=lambda *a: internals.compile_with_inductor(*a, None))(torch.eye(1))


def test_a_checkpoint_is_repeated_within_a_context():
    events = []

    @contextlib.contextmanager
    def context():
        events.append("entered")
        yield

    def region(x):
        for _ in range(2):
            internals.repeat_checkpoints_within(context)
        events.append("ran")
        return x.sin()

    y = checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False)
    for _ in range(2):
        y.backward(retain_graph=True)
    assert events == ["ran", "entered", "ran", "entered", "ran"]


def test_suspending_and_removing_a_function_mode():
    with torch.device("meta"), internals.without_torch_function():
        assert torch.ones(1).is_cpu
    first, second = torch.overrides.BaseTorchFunctionMode().__enter__(), torch.overrides.BaseTorchFunctionMode()
    with second:
        internals.remove_function_mode(first)
        assert internals.function_modes() == [second]


def test_saved_tensors():
    pair, seen = (torch.Tensor.detach, torch.Tensor.clone), []
    with torch.autograd.graph.saved_tensors_hooks(*pair):
        assert internals.saved_tensor_hooks() == pair
    with torch.autograd.graph.disable_saved_tensors_hooks("no"):
        assert not internals.allows_saved_tensor_hooks()
    assert internals.saved_tensor_hooks() is None and internals.allows_saved_tensor_hooks()

    y = torch.ones(4, requires_grad=True).exp()
    assert torch.equal(internals.saved_on(y.grad_fn, "result"), y) and internals.saved_on(y.grad_fn, "input") is None
    square = internals.unsafe_view(y, [2, 2])
    assert internals.base_of(y[1:]) is y and internals.base_of(square) is square and square.data_ptr() == y.data_ptr()
    square.register_hook(lambda _: internals.after_this_backward_pass(lambda: seen.append("end")))
    y.register_hook(lambda _: seen.append("later node"))
    square.sum().backward()
    assert seen == ["later node", "end"]


def test_hooks_around_a_module():
    seen, module = [], nn.Linear(2, 2)
    internals.set_hooks_around(module, -1, lambda *_: seen.append("before"), lambda *_: seen.append("after"))
    with pytest.raises(RuntimeError):
        module(torch.ones(3))
    assert seen == ["before", "after"]
    assert internals.remove_hooks_around(module, -1) and not internals.remove_hooks_around(module, -1)
    assert not internals.has_hooks(module)


def test_hook_tables_hold_every_hook():
    layer, every = nn.Identity(), nn.modules.module
    kinds = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"
    for register in (*[getattr(layer, f"register_{kind}") for kind in kinds], every.register_module_forward_pre_hook):
        assert not any(internals.hook_tables(layer))
        with register(print):
            assert any(internals.hook_tables(layer))


def test_circumstances_change_with_each_watcher():
    def answers():
        return [function(*arguments) for function, *arguments in internals.circumstances()]

    usual, seen = answers(), []
    for context in (torch.no_grad(), torch.autocast("cpu"), forward_ad.dual_level(), FlopCounterMode(display=False)):
        with context:
            seen.append(answers())
    torch.vmap(lambda x: seen.append(answers()) or x)(torch.ones(1))
    assert len(seen) == 5 and usual not in seen and answers() == usual


def test_compiling_is_not_exporting():
    class Model(nn.Module):
        def forward(self, x):
            return x + internals.is_exported()

    x = torch.zeros(1)
    assert torch.compile(Model(), fullgraph=True, backend="eager")(x) == 0
    assert all(torch.export.export(Model(), (x,), strict=strict).module()(x) == 1 for strict in (False, True))


def test_a_mode_of_this_thread_alone_sees_operators():
    class Names(list):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.append(operator.__name__)
            return operator(*args, **kwargs or {})

    x = torch.ones(2)
    with internals.dispatching_to(names := Names()):
        x.neg()
    assert names == ["neg.default"] and not internals.is_watched()


def test_a_seal_breaks_when_a_pointer_is_taken_to_write_through():
    x = torch.ones(4)
    address = x.data_ptr()
    internals.seal(x)
    assert (x + 1).sum() == 8 and internals.is_sealed(x)
    assert x.data_ptr() == address and not internals.is_sealed(x)


def test_the_hooks_on_a_gradient_can_be_taken_off():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(torch.neg)
    internals.gradient_hooks_of(x).clear()
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1, 1]


def test_no_graph_begins_beneath_a_function_that_is_never_compiled():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    outer = internals.never_compile(lambda x: inner(x))
    assert torch.compile(lambda x: outer(x), backend="eager")(torch.zeros(())) == 0


def test_the_frame_of_a_modules_call_is_known():
    assert internals.is_module_call(nn.Module.__call__.__code__) and not internals.is_module_call(is_private.__code__)


def test_a_piece_that_dynamo_leaves_to_python_is_inside_compile():
    @internals.never_compile_alone
    def ask():
        torch._dynamo.graph_break()
        return internals.is_inside_compile()

    assert torch.compile(lambda x: x + ask(), backend="eager")(torch.zeros(())) == 1 and not ask()


def test_a_state_without_some_hooks():
    module = nn.Identity()
    internals.set_hooks_around(module, -5, print, print, with_kwargs=True)
    state = internals.without_hooks(vars(module), [-5])
    assert state == vars(nn.Identity()) != vars(module)


def test_the_units_of_fsdp_are_known_by_their_classes():
    from torch.distributed import fsdp

    for kind in (fsdp.FSDPModule, fsdp.FullyShardedDataParallel):
        assert internals.is_sharding_unit(object.__new__(type("Unit", (kind, nn.Module), {})))
    assert not internals.is_sharding_unit(nn.Identity())
