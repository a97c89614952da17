"""The inputs that `normkit doctor` feeds a model: read from files, or generated in a given shape."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.lab import limits
from normkit.lab.files import load_tensor
from normkit.state import Example, with_gradients_if_needed

Source = tuple[int, ...] | Path


@dataclasses.dataclass(frozen=True)
class Batch:
    """The arguments of one call, and where they came from."""

    flag: str
    sources: Sequence[Source]
    tensors: list[Tensor]

    @staticmethod
    def of(flag: str, sources: Sequence[Source], tokens: int | None) -> "Batch":
        if tokens is not None:
            limits.check_count("tokens", tokens, limits.TOKENS)
        generator = torch.Generator().manual_seed(0)

        def tensor(source: Source) -> Tensor:
            if isinstance(source, Path):
                loaded = load_tensor(source)
                are_compact_tokens = loaded.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64)
                return loaded.long() if are_compact_tokens else loaded
            limits.check_shape(flag, source, limits.INPUT_VALUES)
            if tokens is not None:
                return torch.randint(tokens, source, generator=generator)
            return torch.randn(source, generator=generator)

        return Batch(flag, sources, [tensor(source) for source in sources])

    def suited_to(self, model: nn.Module) -> tuple[Tensor, ...]:
        like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
        return tuple(x.to(like.device, like.dtype if x.is_floating_point() else x.dtype) for x in self.tensors)

    def __str__(self) -> str:
        return " ".join(
            f"{self.flag} {source} ({str(x.dtype).removeprefix('torch.')}, shape {tuple(x.shape)})"
            if isinstance(source, Path)
            else f"{self.flag} {','.join(map(str, source))}"
            for source, x in zip(self.sources, self.tensors, strict=True)
        )


@contextlib.contextmanager
def blame_inputs(model: nn.Module, batches: Iterable[Batch], keywords: Mapping[str, Tensor]) -> Iterator[None]:
    """If the block fails and the model cannot even run on one of the batches, the error names that batch."""
    try:
        yield
    except Exception:
        for batch in batches:
            try:
                with_gradients_if_needed(functools.partial(Example.of(batch.suited_to(model), keywords).run, model))
            except Exception as error:  # the user's own model may raise anything
                raise ArgumentError(f"the model cannot run on {batch}: {type(error).__name__}: {error}") from error
        raise
