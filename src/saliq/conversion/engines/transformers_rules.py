"""Stock transformers 5, with gptqmodel for AWQ and GPTQ, or with compressed-tensors."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from saliq.conversion.engines import scheme_rules
from saliq.conversion.engines.rules import EngineCheck, Finding, Rule, damage, odd_files, some
from saliq.conversion.tensors import effective_divisors, expected_divisors
from saliq.core.names import CONFIG_FILE, STOP_KEY
from saliq.formats.compressed_tensors import UNPACK_KEY
from saliq.formats.registry import COMPRESSED_TENSORS, DENSE, GPTQ
from saliq.formats.vllm_names import leaf
from saliq.hf.batched_experts import batched_experts, expert_lists
from saliq.hf.linears import is_linear
from saliq.hf.model_quirks import kept_in_float32
from saliq.schemes import PER_CHANNEL
from saliq.schemes.integer import IntegerScheme

_OUR_LOADER = "import saliq.transformers  # before from_pretrained"
_GPU_GROUP_SIZE = 16


def _entry(check: EngineCheck) -> Iterator[Finding]:
    entry, file = check.entry, check.packed.location.entry_file
    size = check.packed.scheme.group_size
    if not entry or not file or file.name != CONFIG_FILE:
        yield Finding(
            f"{CONFIG_FILE} has no quantization_config, so the packed layers get random weights.",
            check.convert(),
        )
    elif "quant_method" not in entry:
        yield Finding("The quantization_config has no quant_method.", check.convert())
    elif (
        entry.keys().isdisjoint(("group_size", "config_groups"))
        and size != IntegerScheme.group_size
    ):
        problem = (
            f"The quantization_config has no group_size, so it takes {IntegerScheme.group_size}."
        )
        yield Finding(problem, check.convert())
    if check.format is COMPRESSED_TENSORS and check.format.is_reordered(entry):
        yield Finding("compressed-tensors no longer reads reordered inputs.", check.convert(GPTQ))
    if check.is_legacy_falcon:
        yield Finding("It does not know Falcon's legacy configuration.", check.convert())


def _kernels(check: EngineCheck) -> Iterator[Finding]:
    support, layers, scheme = check.format.transformers, check.packed.layers, check.packed.scheme
    if support.refusal:
        yield Finding(support.refusal, check.convert())
    elif support.needs_gpu:
        problem = f"gptqmodel runs {check.format.name} only on a GPU."
        yield Finding(problem, check.convert(), fatal=False)
    if support.group_sizes is None:
        return
    size, fix = scheme.group_size, check.convert(COMPRESSED_TENSORS)
    if size not in support.group_sizes:
        yield Finding(f"gptqmodel has no kernel for the group size {size}.", fix)
    elif size == _GPU_GROUP_SIZE:
        yield Finding(f"gptqmodel runs the group size {size} only on a GPU.", fix, fatal=False)
    elif odd := [n for n in check.layer_map.packed if layers[n][0] % support.cpu_output_tile]:
        problem = f"gptqmodel runs the odd number of outputs of {some(odd)} only on a GPU."
        yield Finding(problem, fix, fatal=False, needs_gpu=True)
    if support.ignores_row_zeros and size == PER_CHANNEL and not scheme.symmetric:
        problem = "On a CPU, gptqmodel ignores the zero points of per-channel GPTQ, silently."
        yield Finding(problem, check.convert(check.default_format))


def _widths(check: EngineCheck) -> Iterator[Finding]:
    packed = check.packed
    stored = {module: packed.schemes[layer] for layer, module in check.layer_map.packed.items()}
    grids = {(scheme.bits, scheme.group_size) for scheme in packed.schemes.values()}
    if check.format.transformers.has_one_width and len(grids) > 1:
        problem = "It gives every GPTQ layer one width and group size, whatever `dynamic` says."
        yield Finding(problem, check.convert(check.default_format))
    elif check.entry.get(UNPACK_KEY) and len(set(stored.values())) > 1:
        yield Finding(f"With `{UNPACK_KEY}`, it gives every layer one width.", check.convert(DENSE))
    else:
        yield from check.wrong_grids(stored)


def _without_packing(check: EngineCheck) -> str:
    """The fix where no other library's packed layers will do."""
    return _OUR_LOADER if check.format.transformers.has_saliq_loader else check.convert(DENSE)


def _experts(check: EngineCheck) -> Iterator[Finding]:
    if not (experts := check.layer_map.experts):
        return
    if not check.format.transformers.loads_experts or check.layer_map.stacked:
        problem = f"It loads none of these packed experts: {some(experts)}."
        yield Finding(problem, _without_packing(check))
    elif len(schemes := {check.packed.schemes[layer] for layer in experts}) > 1:
        yield Finding("It gives all experts one width.", check.convert(DENSE))
    elif fault := scheme_rules.experts_in_transformers(scheme := schemes.pop()):
        yield Finding(fault, check.convert(DENSE))
    elif not scheme.symmetric:
        problem = f"It reads no zero points for experts, such as {some(experts)}."
        yield Finding(problem, check.quantize())
    elif check.entry and check.format.experts_grid(check.entry) != (scheme.bits, True):
        yield Finding("It takes the wrong config group for that of the experts.", check.convert())
    else:
        yield Finding("It unpacks experts to float while loading.", fatal=False)
        if scheme.inputs:
            yield Finding("It leaves the inputs of experts unrounded.", fatal=False)


def _batched_experts(check: EngineCheck) -> Iterator[Finding]:
    if (model := check.layer_map.model) is None:
        return
    if check.format.transformers.lists_batched_experts:
        if stacked := batched_experts(model):
            problem = f"It wants these experts stored one by one: {some(stacked)}."
            yield Finding(problem, check.convert(DENSE))
    elif listed := expert_lists(model):
        problem = f"It loads these experts one by one only as compressed-tensors: {some(listed)}."
        yield Finding(problem, check.convert(COMPRESSED_TENSORS))


def _conversions(check: EngineCheck) -> Iterator[Finding]:
    if check.format.transformers.loads_experts and (keys := check.layer_map.converted):
        problem = f"It takes every weight that it merges for packed, but {some(keys)} is float."
        yield Finding(problem, check.convert(DENSE))


def _initializers(check: EngineCheck) -> Iterator[Finding]:
    keeps_layers = check.format.transformers.keeps_layers
    if keeps_layers and check.entry.get(UNPACK_KEY):
        return
    if layers := check.layer_map.unloadable(keeps_layers):
        problem = f"The model's initializer reads the float weight of {some(layers)}, and fails."
        is_curable = keeps_layers and check.layer_map.can_unpack(check.packed.schemes)
        yield Finding(problem, check.convert() if is_curable else _without_packing(check))


def _layer_kinds(check: EngineCheck) -> Iterator[Finding]:
    layer_map, support = check.layer_map, check.format.transformers
    if layer_map.transposed and not support.loads_conv1d:
        problem = f"It replaces only nn.Linear, not the Conv1D of {some(layer_map.transposed)}."
        yield Finding(problem, _without_packing(check))
    if layer_map.has_packed_head and not support.loads_head:
        problem = f"It never takes the output head for packed, but {layer_map.head} is."
        yield Finding(problem, check.convert(COMPRESSED_TENSORS))


def _linears(check: EngineCheck) -> set[str]:
    """The modules that its loader for this format may replace."""
    layer_map = check.layer_map
    if layer_map.model is None:
        return {*layer_map.packed, *layer_map.floats}
    modules = layer_map.model.named_modules()
    if check.format.transformers.packs_blocks_alike:
        blocks = {name.partition(".0.")[0] for name in layer_map.packed.values() if ".0." in name}
        inside = tuple(f"{block}." for block in blocks) or ("",)
        return {name for name, module in modules if is_linear(module) and name.startswith(inside)}
    return {name for name, module in modules if isinstance(module, nn.Linear)}


def _float_layers(check: EngineCheck) -> Iterator[Finding]:
    if not check.entry:
        return
    support, declared = check.format.transformers, check.declared
    linears, packed = _linears(check), set(check.layer_map.packed.values())
    if not support.loads_head:
        linears -= {check.layer_map.head}
    if support.skips_float32_modules and check.layer_map.model is not None:
        declared = replace(
            declared, skipped=declared.skipped + kept_in_float32(check.layer_map.model)
        )
    floats, skipped = linears - packed, check.format.floats_in_transformers(declared, linears)
    if support.packs_blocks_alike:
        kinds = set(map(leaf, packed))
        if uneven := {name for name in floats - skipped if leaf(name) in kinds}:
            problem = f"It packs the same layers in every GPTQ block, but {some(uneven)} is float."
            yield Finding(problem, check.convert(check.default_format))
            floats -= uneven
    yield from check.skip_list(packed, floats, skipped)


def _activation_scales(check: EngineCheck) -> Iterator[Finding]:
    expected = set()
    if check.format.transformers.expects_divisors:
        expected = set(expected_divisors(check.packed))
    if missing := expected - check.packed.checkpoint.tensors.keys():
        yield Finding(
            f"It divides by uninitialised memory, and says nothing, for lack of {some(missing)}.",
            check.convert(),
        )
    if ignored := effective_divisors(check.packed).keys() - expected:
        yield Finding(f"It ignores {some(ignored)}.", check.convert(DENSE))


def needless_stop(check: EngineCheck) -> Iterator[Finding]:
    """For a checkpoint that breaks none of the `RULES`."""
    if STOP_KEY in check.config_file.keys() - check.packed.location.config.keys():
        yield Finding(f"It stops at `{STOP_KEY}` in {CONFIG_FILE}.", check.convert())


RULES: tuple[Rule, ...] = (
    damage,
    odd_files,
    _entry,
    _kernels,
    _widths,
    scheme_rules.in_transformers,
    _layer_kinds,
    _experts,
    _batched_experts,
    _conversions,
    _initializers,
    _float_layers,
    _activation_scales,
)
