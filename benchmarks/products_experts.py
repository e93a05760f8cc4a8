"""Microseconds on a GPU for a whole layer of experts: from the router to the weighted sum.

python benchmarks/products_experts.py --tokens 1 16 256 2048

Tokens choose their experts at random. Timing is as in products_peers.py, in bfloat16. Marlin and
Humming need the `vllm` package, and have its kernels for routing and sorting.
"""

import argparse
import json
from functools import partial

import torch
from products import COPIES, ceilings, in_turns, print_row, random_weight
from products_peers import attempt, block_microseconds
from torch.nn import functional

from saliq import kernels
from saliq.engine.runners.fused.mixtures import FusedExperts
from saliq.formats import awq_gemm, bitstream
from saliq.kernels.fused_ops import fused_ops_for

# Experts, those that a token chooses, and the hidden and intermediate sizes.
LAYERS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral-8x7B": (8, 2, 4096, 14336)}
GROUP, DTYPE, CUDA = 128, torch.bfloat16, torch.device("cuda", 0)


def by_saliq(router, chosen, gate_and_up, down):
    ops = fused_ops_for(CUDA, DTYPE)
    first, second = (
        kernels.stack([kernels.prepare(w, CUDA) for w in each]) for each in (gate_and_up, down)
    )
    experts = FusedExperts(ops, ops.mixture, first, 0, second)

    def layer(x):
        shares, choices = ops.mixture.route(ops.mixture.score(x, router), chosen, True, DTYPE)
        return experts(x, choices, shares)

    return layer


def by_pytorch(router, chosen, *weights):
    first, second = (torch.stack([w.dequantize().to(DTYPE) for w in each]) for each in weights)
    later = torch.arange(1, len(router) + 1, device=CUDA)

    def layer(x):
        scores, choices = functional.linear(x, router).float().topk(chosen)
        experts, order = choices.flatten().sort()
        ends = torch.searchsorted(experts, later, out_int32=True)
        gate, up = torch._grouped_mm(x[order // chosen], first.mT, ends).chunk(2, 1)
        outputs = torch._grouped_mm(functional.silu(gate) * up, second.mT, ends)
        by_token = outputs[order.argsort()].unflatten(0, choices.shape)
        return (scores.softmax(1).to(DTYPE)[:, None] @ by_token)[:, 0]

    return layer


def by_marlin(router, chosen, *weights):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def packed(weight):
        inputs, outputs = weight.in_features, weight.out_features
        steps, zeros = weight.steps.T.to(DTYPE).contiguous(), weight.zeros.T.int().contiguous()
        words, no_order = bitstream.pack(weight.codes, 4).T.contiguous(), zeros.new_empty(0)
        return (
            ops.gptq_marlin_repack(words, no_order, inputs, outputs, 4),
            marlin_utils.marlin_permute_scales(steps, inputs, outputs, GROUP),
            marlin_utils.marlin_zero_points(zeros, len(zeros), outputs, 4),
        )

    (w1, s1, z1), (w2, s2, z2) = (
        map(torch.stack, zip(*map(packed, each), strict=True)) for each in weights
    )
    workspace = marlin_utils.marlin_make_workspace_new(CUDA, 4)

    def layer(x):
        shares, choices, _ = fused_topk(x, functional.linear(x, router), chosen, True)
        given = w1, w2, None, None, s1, s2, shares, choices, scalar_types.uint4.id
        return fused_marlin_moe(x, *given, w1_zeros=z1, w2_zeros=z2, workspace=workspace)

    return layer


def by_humming(router, chosen, *weights):
    """In the steps that vLLM takes around it."""
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    def product(each):
        config = {"quant_method": "awq", "bits": 4, "group_size": GROUP}
        shape = each[0].out_features, each[0].in_features
        own = HummingLayer(*shape, config, num_experts=len(each), torch_dtype=DTYPE).cuda()
        encoded = [*map(awq_gemm.encode, each)]
        own.load_from_tensors(
            {key: torch.stack([one[key] for one in encoded]) for key in encoded[0]}
        )
        own.transform()
        tuning = get_heuristics_config(layer_config=own.humming_config, gemm_type=GemmType.INDEXED)
        how = {"compute_config": '{"gemm_type": "indexed"}', "tuning_config": json.dumps(tuning)}
        return partial(own, **how), tuning

    (first, tuning), (second, _) = map(product, weights)

    def layer(x):
        shares, choices, _ = fused_topk(x, functional.linear(x, router), chosen, True)
        pairs = choices.numel()
        height = next(c["block_shape"][0] for least, most, c in tuning if least < pairs <= most)
        ids = moe_align_block_size(choices, height, len(router), ignore_invalid_experts=True)
        routes = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), ids, strict=True))
        both = first(x, top_k=chosen, valid_shape_m=pairs, **routes).view(pairs, -1)
        torch.ops._C.silu_and_mul(gated := both.new_empty(pairs, both.shape[1] // 2), both)
        outputs = second(gated, top_k=1, valid_shape_m=pairs, **routes)
        return moe_fused_mul_sum(outputs.view(*choices.shape, -1), shares)

    return layer


TOOLS = {
    "saliq": by_saliq,
    "Marlin": by_marlin,
    "Humming": by_humming,
    "PyTorch bfloat16": by_pytorch,
}


def random_layer(experts, chosen, hidden, intermediate):
    router = (torch.randn(experts, hidden, device=CUDA) / hidden**0.5).to(DTYPE)
    shapes = (hidden, 2 * intermediate), (intermediate, hidden)
    return router, chosen, *([random_weight(*s, GROUP) for _ in range(experts)] for s in shapes)


def floor(tokens, experts, chosen, hidden, intermediate, bandwidth, rate):
    used, weights = experts * (1 - (1 - chosen / experts) ** tokens), 3 * hidden * intermediate
    return max(used * weights * (0.5 + 3 / GROUP) / bandwidth, 2 * tokens * chosen * weights / rate)


def checked_timer(layers, inputs, expected, separator):
    # A token that is torn between two experts may go either way.
    errors = (layers[0](inputs[0]) - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.median() < 0.03:
        raise ValueError(f"Its relative error is {errors.median():.3g}.")
    (timer := partial(block_microseconds, 4 * layers, inputs, separator))()
    return timer


def microseconds(made, tokens, hidden):
    inputs = [torch.randn(tokens, hidden, device=CUDA).to(DTYPE) for _ in range(4 * COPIES)]
    expected = made["PyTorch bfloat16"][0](inputs[0]).float()
    separator = torch.zeros(1, device=CUDA).neg_
    checks = (partial(checked_timer, own, inputs, expected, separator) for own in made.values())
    timers = [attempt(check, {}, "") or (lambda: torch.nan) for check in checks]
    nothing = partial(block_microseconds, [lambda x: None] * len(inputs), inputs, separator)
    alone, *times = in_turns([nothing, *timers], 0.05)
    return [(time - alone) / 4 for time in times]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 2048])
    parser.add_argument("--layer", choices=LAYERS, default="Qwen3-30B-A3B")
    options = parser.parse_args(arguments)
    sizes, limits, made = LAYERS[options.layer], ceilings(), {}
    layers = [random_layer(*sizes) for _ in range(COPIES)]
    for name, make in TOOLS.items():
        if own := attempt(lambda make=make: [make(*layer) for layer in layers], {}, name):
            made[name] = own
    columns = [
        [*microseconds(made, n, sizes[2]), floor(n, *sizes, *limits)] for n in options.tokens
    ]
    print_row("Tokens", options.tokens)
    print_row("---", ["---"] * len(options.tokens))
    for name, times in zip((*made, "The floor"), zip(*columns, strict=True), strict=True):
        print_row(name, [f"{time:.1f}" for time in times])


if __name__ == "__main__":
    main()
