"""The kernels that the ops launch. `fallbacks` has each in plain torch, under the same name."""

from minivllm.kernels.cuda import (
    attention,
    convolution,
    elementwise,
    encoder_attention,
    linear,
    linear_attention,
    lora,
    routing,
    rowwise,
    sampling,
)


class Kernels:
    """The self-check sets an instance's attribute to watch a kernel, or to replace it."""

    embed = staticmethod(rowwise.embed)
    normalize = staticmethod(rowwise.normalize)
    multiply = staticmethod(linear.multiply)
    add_adapters = staticmethod(lora.add_adapters)
    activate = staticmethod(elementwise.activate)
    soft_cap = staticmethod(elementwise.soft_cap)
    route = staticmethod(routing.route)
    weighted_sum = staticmethod(elementwise.weighted_sum)
    attention = staticmethod(attention.attend)
    encoder_attention = staticmethod(encoder_attention.attend)
    causal_conv = staticmethod(convolution.convolve)
    linear_attention = staticmethod(linear_attention.attend)
    sample = staticmethod(sampling.sample_tokens)


KERNELS = [name for name in vars(Kernels) if not name.startswith("_")]
GRAPHS = "graphs"  # the one other thing that can fail the self-check
