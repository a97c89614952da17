"""Local Response Norm, which fuses with nothing."""

import torch.nn.functional as F
from torch.fx import Node

from normkit import functional
from normkit.analysis.graph.nodes import example, is_tensor


def retarget(node: Node) -> None:
    if node.target is F.local_response_norm and node.args and is_tensor(node.args[0]):
        x, y = example(node.args[0]), example(node)
        if x.is_cpu and x.is_floating_point() and x.is_contiguous() and y.is_contiguous():
            node.target = functional.local_response_norm
