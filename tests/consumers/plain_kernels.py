"""Plain multiplications, where vLLM's CPU build lacks a kernel that its GPU build has.

It has one for 4-bit linears, which is used. Its experts' kernel needs AMX and rounds inputs to 8
bits. vLLM's own configs and loaders still decide what every parameter holds: these only read the
parameters, in the layouts that vLLM allocates.
"""

import sys

import torch
from torch.nn import functional
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Method
from vllm.platforms import PlatformEnum

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words, bits):
    """Along the last axis, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    stream = (octets[..., None] >> torch.arange(8, dtype=torch.uint8)) & 1
    fields = stream.flatten(-2).unflatten(-1, (-1, bits))
    return (fields << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.int16)


def expand(codes, scales, zeros, bits):
    """`codes` are `[..., out, in]`, and the others `[..., out, groups]`."""
    zeros = 1 << (bits - 1) if zeros is None else zeros[..., : codes.shape[-2], :, None]
    grouped = codes.unflatten(-1, (scales.shape[-1], -1))
    return ((grouped - zeros) * scales[..., None].float()).flatten(-2).to(scales.dtype)


class PlainLinear(MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        words, scales, zeros = self._get_weight_params(layer)
        bits = self.config.weight_type.size_bits
        words, scales = (t.data.T if t.output_dim else t.data for t in (words, scales))
        if self.config.zero_points:
            zeros = unpack(zeros.data if zeros.output_dim else zeros.data.T, bits).T
        else:
            zeros = None
        self.weight = expand(unpack(words, bits), scales, zeros, bits)

    def apply_weights(self, layer, x, bias=None):
        return functional.linear(x, self.weight, bias)


def awq_stack(method, part):
    def columns(words):
        return unpack(words, 4).unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2).mT

    return expand(columns(part("qweight")), part("scales").mT, columns(part("qzeros")), 4)


def gptq_stack(method, part):
    bits = method.quant_config.weight_bits
    return expand(unpack(part("qweight").mT, bits), part("scales").mT, None, bits)


def fallback_stack(method, part):
    bits = method.quant_config.weight_bits
    zeros = unpack(part("qzeros").mT, bits).mT if method.quant_config.has_zp else None
    return expand(unpack(part("qweight"), bits), part("scales"), zeros, bits)


def compressed_stack(method, part):
    bits = method.num_bits
    zeros = None if method.symmetric else unpack(part("weight_zero_point").mT, bits).mT
    return expand(unpack(part("weight_packed"), bits), part("weight_scale"), zeros, bits)


def activate(layer, projected):
    name = layer.activation.value
    if name == "swigluoai":
        gate, up = projected[..., ::2].clamp(max=7), projected[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    function = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "relu2": lambda x: x.relu().square(),
    }[name.removesuffix("_no_mul")]
    if name.endswith("_no_mul"):
        return function(projected)
    gate, up = projected.chunk(2, -1)
    return function(gate) * up


def run_experts(method, layer, x, topk_weights, topk_ids, **_):
    def project(stack, inputs, expert):
        biases = getattr(layer, f"{stack}_bias", None)
        bias = None if biases is None else biases[expert]
        return functional.linear(inputs, method.stacks[stack][expert], bias)

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique():
        tokens, slots = torch.where(topk_ids == expert)
        shares, is_on_input = topk_weights[tokens, slots, None], layer.apply_router_weight_on_input
        inputs = (x[tokens] * shares).to(x.dtype) if is_on_input else x[tokens]
        outputs = project("w2", activate(layer, project("w13", inputs, expert)), expert)
        total.index_add_(0, tokens, outputs.float() if is_on_input else outputs * shares)
    return total.to(x.dtype)


def make_plain(method_class, read_stack):
    def process_weights_after_loading(method, layer):
        def parts_of(stack):
            return lambda part: getattr(layer, f"{stack}_{part}").data

        method.stacks = {stack: read_stack(method, parts_of(stack)) for stack in ("w13", "w2")}

    def select_backend(*_, **__):
        return WNA16MoEBackend.MARLIN, None

    sys.modules[method_class.__module__].select_wna16_moe_backend = select_backend
    method_class.process_weights_after_loading = process_weights_after_loading
    method_class.get_fused_moe_quant_config = lambda method, layer: None
    method_class.is_monolithic = False
    method_class.apply = run_experts


def look_up(ids, words, scales, _hidden, bits):
    return expand(unpack(words[ids], bits), scales[ids], None, bits)


def register():
    compressed_tensors_embedding._dequant_gather_triton = look_up
    register_linear_kernel(PlainLinear, PlatformEnum.CPU)  # Behind vLLM's own.
    auto_gptq.verify_marlin_supported = lambda **_: None  # On a CPU it passes only 4 bits.
    make_plain(AutoAWQMoEMethod, awq_stack)
    make_plain(AutoGPTQMoEMethod, gptq_stack)
    make_plain(MoeWNA16Method, fallback_stack)
    make_plain(compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod, compressed_stack)
    # A GPU has other kernels for the shapes that Marlin declines.
    compressed_tensors_moe_wna16.check_moe_marlin_supports_config = lambda *_, **__: True
