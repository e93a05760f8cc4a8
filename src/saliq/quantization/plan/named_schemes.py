"""What `--scheme` asks of a model's layers, and of the other options."""

from collections.abc import Container, Mapping, Sequence

from saliq.core.errors import SettingsError
from saliq.formats.vllm_names import as_run
from saliq.hf.skeleton import Block
from saliq.recipe.settings import Recipe
from saliq.schemes import PER_CHANNEL
from saliq.schemes.base import Scheme
from saliq.schemes.named import SCHEMES, name_of
from saliq.source.tracing import Structure

# The products of 8-bit inputs read 16 bytes at a time.
_LEAST_MULTIPLE = 16


def input_multiple(scheme: Scheme) -> int:
    return _LEAST_MULTIPLE if scheme.group_size == PER_CHANNEL else scheme.group_size


def check_options(name: str, recipe: Recipe) -> None:
    """`name` is the scheme of all the layers that no pattern matches."""
    if recipe.mix:
        if recipe.group_size is not None or recipe.symmetric is not None:
            raise SettingsError(
                f"--scheme {name} has its own groups. Leave --group-size and --symmetric out."
            )
        return
    if recipe.group_size not in (None, size := SCHEMES[name].group_size):
        raise SettingsError(f"--scheme {name} has the group size {size}. Leave --group-size out.")
    if recipe.symmetric is False:
        raise SettingsError(f"--scheme {name} has no zero points. Leave --no-symmetric out.")


def _obstacle(outputs: int, inputs: int, scheme: Scheme) -> str | None:
    needs = (inputs, "inputs", input_multiple(scheme)), (outputs, "outputs", scheme.output_multiple)
    for count, what, multiple in needs:
        if count % multiple:
            return f"its {count} {what} are not a multiple of {name_of(scheme)}'s {multiple}"
    return None


def misfits(
    layers: Mapping[str, Mapping[str, tuple[int, int]]], schemes: Mapping[str, Scheme]
) -> dict[str, str]:
    """Those that must stay float, with the reason. `layers` has their weights' shapes."""
    found = {
        name: reason
        for name, weights in layers.items()
        for shape in weights.values()
        if (reason := _obstacle(*shape, schemes[name]))
    }
    fused = {as_run(name) for name in found}
    beside = (name for name in layers if name not in found and as_run(name) in fused)
    return found | dict.fromkeys(beside, "engines run it as one with a layer that stays float")


def check_groups(
    blocks: Sequence[Block],
    structure: Structure,
    schemes: Mapping[str, Scheme],
    experts: Container[str],
) -> None:
    """Linears that read one tensor are solved as one, and engines run them so."""
    for block, groups in zip(blocks, structure.groups, strict=True):
        for group in groups:
            linears = [path for path in map(block.path, group.consumers) if path not in experts]
            by_scheme = {schemes.get(path): path for path in linears}
            if len(by_scheme) > 1:
                first, second, *_ = by_scheme.values()
                raise SettingsError(
                    f"--scheme sets {first} apart from {second}, but layers that read one input "
                    "must have one scheme."
                )
