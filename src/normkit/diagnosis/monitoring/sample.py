"""Observing the forward pass of one training step, without changing a bit of it.

Most modules are watched as they run. Some compute in another way under hooks or a function mode, and so with other
rounding: compiled ones, fused ones, and torch's attention in eval. Those run once more, without gradients, to be seen.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit import internals
from normkit.acceleration.interception import interceptor_of
from normkit.analysis.functions import is_torchs
from normkit.analysis.recognize import Found
from normkit.analysis.watcher import NormCall
from normkit.diagnosis.observation.functions import FunctionWatch
from normkit.diagnosis.observation.recorder import Recorder
from normkit.diagnosis.observation.records import Examination, NormVisit
from normkit.internals import is_inside_compile, never_compile, never_compile_alone
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.layers.containers import PostNorm, Sequential
from normkit.recomputation import is_recomputing
from normkit.state import Example, is_compiled_wrapper, uncompiled, untouched, unwrapped

_TORCHS_ATTENTION = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def _minds_being_watched(module: nn.Module) -> bool:
    is_compiled = is_compiled_wrapper(module) or internals.is_compiled_in_place(module)
    fuses = interceptor_of(module) is not None or isinstance(module, (Sequential, PostNorm))
    has_fast_path = any(isinstance(part, _TORCHS_ATTENTION) and not part.training for part in module.children())
    return is_compiled or fuses or has_fast_path or bool(getattr(module, "tail_names", ()))


def _communicates(module: nn.Module) -> bool:
    """Whether its forward does, so that other ranks would have to run it once more too."""
    syncs = isinstance(module, (nn.SyncBatchNorm, SyncBatchNorm)) and torch.distributed.is_initialized()
    return syncs or any(internals.is_sharding_unit(child) or _communicates(child) for child in module.children())


def _take_off_users_hooks(module: nn.Module) -> None:
    """One that collects features for a loss must not see a second run. torch's own compute weights, as in pruning."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if not is_torchs(hook)]:
            del hooks[key]


class _Onlooker(FunctionWatch):
    """Unlike doctor's watcher, it leaves every call as it is."""

    only_looks = True

    def __init__(self, recorder: Recorder, safely: Callable[..., None]) -> None:
        super().__init__(recorder)
        self._safely = safely

    @never_compile_alone
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_inside_compile():
            return function(*args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)

    def on_norm(self, call: NormCall) -> None:
        self._safely(super().on_norm, call)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        result, call = function(*args, **kwargs), self._recorder.current_call
        if call is not None and not internals.is_transformed() and not is_recomputing():
            self._safely(self.see, call, function, args, kwargs, result)
        return result


class Sample:
    """One step's. `hooks` are the key and the pair of hooks that lead to `before` and `after`."""

    def __init__(self, model: nn.Module, norms: list[Found], hooks: tuple[int, Any, Any]) -> None:
        self.examination = Examination([NormVisit(found, model.training) for found in norms])
        self.entered: set[nn.Module] = set()
        self.running: nn.Module | None = None  # the entrance that is being watched
        self.failure: Exception | None = None
        self._recorder, self._hooks = Recorder(self.examination, with_quantiles=False), hooks
        self._names = {module: name for name, module in model.named_modules()}
        self._repeated: set[nn.Module] = set()  # in place of being watched, each time that they are called
        self._watching = contextlib.ExitStack()

    @never_compile
    def enter(self, entrance: nn.Module, args: Any, kwargs: Any, is_compiled: bool) -> None:
        self.entered.add(entrance)
        if not is_compiled and not any(map(_minds_being_watched, entrance.modules())):
            self._watching.enter_context(self._everything_in(entrance))
        elif not _communicates(unwrapped(entrance)):
            self._safely(self._repeat, entrance, args, kwargs)
            return
        elif is_compiled or _minds_being_watched(entrance):
            return
        else:
            self._watching.enter_context(self._hooked(list(self._reachable_in(entrance))))
        self.running = entrance
        self.before(entrance, args, kwargs)

    @never_compile
    def leave(self, output: Any = None) -> None:
        self._watching.close()
        with internals.unwatched():
            self._safely(self._recorder.see_result, output)
        self.running = None

    @never_compile
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in self._repeated:
            self._safely(self._recorder.before, self._names.get(module, ""), module, args, kwargs)
        elif not is_recomputing():
            self._safely(self._repeat, module, args, kwargs)

    @never_compile
    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if module not in self._repeated:
            self._safely(self._recorder.after, module, args, output)

    def _safely(self, observe: Callable[..., None], *args: Any) -> None:
        """A run of many hours must not end because a measurement has failed, as for lack of memory."""
        if self.failure is None:
            try:
                observe(*args)
            except Exception as error:
                self.failure = error.with_traceback(None)

    def _reachable_in(self, module: nn.Module) -> Iterator[nn.Module]:
        """The largest parts that can be repeated on this rank alone, and the modules around them."""
        for child in module.children():
            is_container = type(child).forward is nn.Module.forward
            if not is_container and not _communicates(child):
                self._repeated.add(child)
                yield child
            elif is_container or not _minds_being_watched(child):
                yield from (child, *self._reachable_in(child))

    @contextlib.contextmanager
    def _hooked(self, modules: list[nn.Module]) -> Iterator[None]:
        key, before, after = self._hooks
        with contextlib.ExitStack() as stack:
            for module in modules:
                is_plain = ".parametrizations." not in f".{self._names.get(module)}."
                if is_plain and key not in module._forward_pre_hooks and not isinstance(module, torch.jit.ScriptModule):
                    stack.callback(internals.remove_hooks_around, module, key)
                    internals.set_hooks_around(module, key, before, after, with_kwargs=True)
            yield

    @contextlib.contextmanager
    def _everything_in(self, module: nn.Module) -> Iterator[None]:
        with self._hooked([*module.modules()][1:]):
            onlooker = _Onlooker(self._recorder, self._safely).__enter__()
            try:
                yield
            finally:
                internals.remove_function_mode(onlooker)  # save_memory's may lie on top of it

    def _repeat(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """The module's own hooks have run, or are about to. So it is only its forward that runs."""
        module, example = unwrapped(module), Example(args, kwargs)

        def forward(*args: Any, **kwargs: Any) -> None:
            self._recorder.before(self._names.get(module, ""), module, args, kwargs)
            self._recorder.after(module, args, output := module.forward(*args, **kwargs))
            if self.running is None:
                with internals.unwatched():
                    self._recorder.see_result(output)

        with internals.unwatched(), torch.no_grad(), uncompiled(), untouched(module):
            for part in module.modules():  # `untouched` puts the hooks back
                _take_off_users_hooks(part)
            with self._everything_in(module):
                example.run(forward)


def autocast_of(args: Any, kwargs: Any) -> tuple[str, torch.dtype, bool]:
    """The arguments of `torch.autocast` that are in force for a call."""
    kind = next((x.device.type for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), "cpu")
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
