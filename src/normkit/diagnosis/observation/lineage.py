"""Following tensors from the model's input through torch's functions."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from normkit.diagnosis.observation.records import Lineage


class Lineages:
    """A result takes after its largest operands, so that a picture which is conditioned on a text is still a picture.

    Parameters and constants have no lineage.
    """

    def __init__(self) -> None:
        self._known = WeakTensorKeyDictionary()

    def of(self, tensor: Tensor) -> Lineage | None:
        return self._known.get(tensor)

    def set(self, tensor: Tensor, lineage: Lineage) -> None:
        self._known[tensor] = lineage

    def main_operands(self, operands: Iterable[Tensor]) -> list[Tensor]:
        known = [operand for operand in operands if operand in self._known]
        most = max((operand.numel() for operand in known), default=0)
        return [operand for operand in known if operand.numel() == most]

    def pass_on(self, operands: Sequence[Tensor], result: Tensor) -> None:
        if not operands or result.is_nested:
            return
        lineages = [self._known[operand] for operand in operands]
        in_place = [self._known[operand] for operand in operands if _has_same_axes(operand, result)]
        self._known[result] = Lineage(
            max(lineage.padding for lineage in lineages),
            frozenset().union(*(lineage.padded_positions for lineage in lineages)),
            any(lineage.is_normalized for lineage in lineages),
            tuple(dict.fromkeys(dropout for lineage in lineages for dropout in lineage.dropouts)),
            in_place[0].features_from if in_place else None,
        )


def _has_same_axes(first: Tensor, second: Tensor) -> bool:
    """The strides tell a square tensor from its transpose."""
    is_strided = not (first.is_sparse or first.is_sparse_csr or second.is_sparse or second.is_sparse_csr)
    return is_strided and not first.is_nested and first.shape == second.shape and first.stride() == second.stride()
