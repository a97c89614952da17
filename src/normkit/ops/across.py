"""The norms across channels: Local Response Norm (x), and ChannelNorm on planar input (x, weight, bias)."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit.kernels.shapes import ChannelShape
from normkit.ops import checks
from normkit.ops.backend import kernels
from normkit.ops.family import Family, Outputs, Tensors
from normkit.ops.library import register
from normkit.ops.rowwise import ROWWISE
from normkit.reference import across as reference
from normkit.reference.across import AcrossChannels, LocalResponse
from normkit.reference.layout import channels_first, channels_last
from normkit.reference.rowwise import Rowwise


class _LocalResponse(Family):
    """torch's function is itself a composition, and overflows in float16, so `native` is the formula."""

    name = "local_response"
    options_type = LocalResponse

    def check(self, options: LocalResponse, x: Any) -> None:
        checks.channels_first("input", x, least_dims=3)
        checks.number("alpha", options.alpha)
        checks.number("beta", options.beta, -math.inf)
        checks.number("k", options.k)

    def reference(self, options: LocalResponse, x: Tensor) -> Outputs:
        return reference.local_response(options, x)

    def plan(self, backend: str, options: LocalResponse, x: Tensor) -> Any:
        return kernels(backend, "local_response").LocalResponsePlan(options, x)

    def allocate(self, options: LocalResponse, x: Tensor) -> Outputs:
        return ChannelShape(x).fresh(x, x.dtype), x.new_empty(0)

    def allocate_gradients(self, *tensors: Any) -> Tensors:
        return ChannelShape(tensors[0]).fresh_gradients(tensors, like_input=(0,))


class _ChannelNorm(Family):
    name = "channel_norm"
    options_type = AcrossChannels

    def check(self, options: AcrossChannels, x: Any, weight: Any, bias: Any) -> None:
        checks.channelwise(x, options.eps, weight=weight, bias=bias)

    def reference(self, options: AcrossChannels, *tensors: Any) -> Outputs:
        return reference.channel_norm(options, *tensors)

    def native(self, options: AcrossChannels, x: Tensor, weight: Any, bias: Any) -> Outputs:
        y, _ = ROWWISE.native(Rowwise((x.shape[1],), options.eps, True), channels_last(x), weight, bias, None)
        return (channels_first(y).contiguous(),)

    def plan(self, backend: str, options: AcrossChannels, *tensors: Any) -> Any:
        return kernels(backend, "channel_norm").ChannelNormPlan(options, *tensors)

    def allocate(self, options: AcrossChannels, x: Tensor, *_: Any) -> Outputs:
        return x.new_empty(x.shape), x.new_empty((3, x.numel() // x.shape[1]), dtype=torch.float32)


LOCAL_RESPONSE, CHANNEL_NORM = _LocalResponse(), _ChannelNorm()
register(LOCAL_RESPONSE)
register(CHANNEL_NORM)
