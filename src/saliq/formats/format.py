"""What a format owns: its layout, its limits, its entry in `config.json`, and who loads it how."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from saliq.core.errors import SettingsError
from saliq.formats.layout import Layout
from saliq.formats.vllm_names import is_embeddings
from saliq.schemes import WIDTHS
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import GgmlScheme
from saliq.schemes.named import name_of

Entry = Mapping[str, Any]  # a `quantization_config`
Sizes = Mapping[str, tuple[int, int]]  # outputs and inputs, by layer
Schemes = Mapping[str, Scheme]
Names = Collection[str]
# Bits, and whether there are no zero points, where the entry decides that.
Grid = tuple[int, bool | None]


@dataclass(frozen=True, kw_only=True)
class InTransformers:
    """What stock transformers 5 does with a format. `make test-consumers` checks it."""

    packages: tuple[str, ...] = ()  # that it needs beside itself
    refusal: str | None = None
    needs_gpu: bool = False
    group_sizes: tuple[int, ...] | None = None  # if its kernels do not take all
    cpu_output_tile: int = 1
    ignores_row_zeros: bool = False  # those of per-channel layers, on a CPU
    has_one_width: bool = False
    packs_blocks_alike: bool = False  # It replaces the same layers in each block, and no others.
    keeps_layers: bool = False  # It changes a layer's tensors, and can unpack them while loading.
    skips_float32_modules: bool = False  # those that a model asks to have in that type
    loads_conv1d: bool = False
    loads_experts: bool = False
    lists_batched_experts: bool = False  # It wants them apart, and otherwise in their stacks.
    loads_head: bool = False
    expects_divisors: bool = False  # as `activation_scales` has them
    has_saliq_loader: bool = False  # `import saliq.transformers` takes the format over.


@dataclass(frozen=True, kw_only=True)
class InVllm:
    """What vLLM 0.32 does with a format. `make test-consumers` checks it."""

    loads: bool = False
    required_keys: tuple[tuple[str, ...], ...] = ()  # each in all its spellings
    wants_zero_point: bool = False
    symmetric_widths: tuple[int, ...] | None = None  # if it reads no other schemes
    matches_joined_names: bool = False  # for widths: `qkv_proj`, and not `q_proj`
    needs_head_listed: bool = False
    needs_expert_groups: bool = False
    splits_expert_groups: bool = True  # over GPUs
    packs_all_odd_experts: bool = False  # even float ones, where their width fills no tile
    stops_at_float_only: bool = False  # where it would otherwise misread such a layer
    stops_at_split_experts: bool = False  # likewise, for a model that needs them joined


@dataclass(frozen=True)
class Dialect:
    """Another tool's way to declare a format, for which engines have other loaders."""

    name: str
    notes: Mapping[str, str]  # by engine
    refused_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    """What an entry says. Where it leaves the group size out, that is `None`."""

    format: "Format"
    entry: Entry
    group_size: int | None
    symmetric: bool
    widths: Mapping[int, bool]  # each, with whether it is symmetric
    skipped: tuple[str, ...] = ()
    layout: Layout | None = None  # if not the one that the format writes
    # The widths that it has both with zero points and without.
    mixed_widths: frozenset[int] = frozenset()
    # Where tensors cannot tell the schemes: each, with the entry's words for its layers.
    groups: tuple[tuple[Scheme, tuple[str, ...]], ...] = ()
    group_sizes: tuple[int, ...] = ()  # if it has several, of which the tensors tell each layer's
    dialect: Dialect | None = None
    has_fp8_cache: bool = False


@dataclass
class Rounding:
    """What storing does to steps and zero points. Errors are the most a weight moves, in steps."""

    step_error: float = 0.0
    offset_error: float = 0.0
    zeros_of_0: int = 0


class Format:
    """A format of packed layers has a `layout`. One that the engines load has an entry too."""

    name: str
    layout: Layout | None = None
    widths: tuple[int, ...] = WIDTHS
    is_float: bool = False
    has_group_sizes: bool = False  # several, in one model
    has_group_index: bool = False  # for reordered inputs
    has_cache_scales: bool = False
    packs_embeddings: bool = False
    sets_experts_apart: bool = False  # They may lack zero points where other layers have them.
    prefers_symmetric: bool = False

    suffix: str | None = None  # if its weights are one file
    has_entry: bool = False
    entry_file: str | None = None  # where its own library looks for the entry
    names_head: bool = False  # The entry names a packed head, in place of saying `lm_head`.
    states_symmetry: bool = False  # The entry says whether the tensors hold zero points.

    transformers = InTransformers()
    vllm = InVllm()
    runner: tuple[str, str] | None = None  # another program that runs it, and the command
    dialect: Dialect | None = None  # if it has no entry to tell one
    partial_block_note: str | None = None  # for blocks in which not all is a packed nn.Linear
    unchecked_note: str | None = None  # for a result that saliq does not read back

    # What it can hold.

    def holds(self, scheme: Scheme) -> bool:
        return scheme.is_plain

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        """Why a layer of this size cannot be stored, if it cannot."""
        return self.layout.obstacle(outputs, inputs, scheme) if self.layout else None

    def check_layers(self, layers: Sizes, schemes: Schemes) -> list[str]:
        """Refuses, or returns what the format's usual readers will not like."""
        if other := next((own for own in schemes.values() if not self.holds(own)), None):
            own_format = "mlx" if isinstance(other, Affine) else "compressed-tensors"
            own_format = "gguf" if isinstance(other, GgmlScheme) else own_format
            raise SettingsError(
                f"The format {self.name} cannot hold {name_of(other)}. "
                f"{own_format} does, and dense holds its weights' values."
            )
        if any(own.is_reordered for own in schemes.values()) and not self.has_group_index:
            raise SettingsError(
                f"The format {self.name} cannot hold reordered inputs (act-order). "
                "gptq and dense do."
            )
        if len({own.group_size for own in schemes.values()}) > 1 and not self.has_group_sizes:
            raise SettingsError(
                f"The format {self.name} has one group size for all layers, and these have "
                "several. compressed-tensors holds them."
            )
        if not self.packs_embeddings and any(map(is_embeddings, layers)):
            raise SettingsError(
                f"The format {self.name} cannot hold packed embeddings. "
                "compressed-tensors and mlx do, and dense holds their values."
            )
        for layer, size in layers.items():
            if obstacle := self.obstacle(*size, schemes[layer]):
                raise SettingsError(f"The format {self.name} cannot hold {layer}: {obstacle}.")
        return self.scheme_notes(set(schemes.values()))

    def scheme_notes(self, schemes: Collection[Scheme]) -> list[str]:
        return []

    def stored_schemes(self, layers: Sizes, schemes: Schemes) -> dict[str, Scheme]:
        """Those in which the same weights are written."""
        return dict(schemes)

    def stored_steps(self, steps: Tensor) -> Tensor:
        return self.layout.stored_steps(steps) if self.layout else steps

    def has_offsets(self, scheme: Scheme) -> bool:
        """Whether zero points are stored multiplied by their steps."""
        return False

    def rounding_notes(self, rounding: Rounding) -> list[str]:
        return []

    def losses(self, rounding: Rounding) -> list[str]:
        if not rounding.step_error:
            return []
        return [
            "Steps are rounded to float16, which moves weights by up to "
            f"{rounding.step_error:.2g} of a step. Codes and zero points are kept."
        ]

    def file_name(self, scheme: Scheme, mix: str | None = None) -> str:
        """Within a folder, for a format with a `suffix`."""
        return f"model{self.suffix}"

    # Its entry, and how the engines match names against it.

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        """`packed` and `floats` are the full names of the model's linears, in any spellings.

        `named` need a mention of their own: any with another scheme, and a packed head.
        """
        raise NotImplementedError

    def covers(self, other: "Format") -> bool:
        """Whether an entry that declares this format is true of tensors in the `other`."""
        return other is self

    def declared_schemes(self, declared: Declared, names: Names) -> dict[str, list[Scheme]]:
        """Those of its `groups` that each of `names` may have. The engines take the first."""
        raise NotImplementedError

    def is_reordered(self, entry: Entry) -> bool:
        return False

    def floats_in_transformers(self, declared: Declared, names: Names) -> set[str]:
        """Those of `names` that it builds as float layers."""
        raise NotImplementedError

    def floats_in_vllm(self, declared: Declared, names: Names, packed: Names) -> set[str]:
        """Likewise. `packed` are all the layers that are stored so."""
        raise NotImplementedError

    def usual_grid(self, entry: Entry) -> Grid:
        return entry.get("bits", 0), None

    def named_grids(self, entry: Entry, names: Names) -> dict[str, Grid]:
        """Of those `names` that the entry singles out. The first match counts."""
        return {}

    def experts_grid(self, entry: Entry) -> Grid:
        """The one that transformers gives all experts."""
        return self.usual_grid(entry)
