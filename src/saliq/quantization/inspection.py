"""Describing a model's folder from its headers, without reading any weights."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from saliq.checkpoint.config import read_stored_config
from saliq.checkpoint.hub.remote import RemoteCheckpoint, folder_to_stream
from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.vila import find_vila
from saliq.checkpoint.weight_files import may_be_weights
from saliq.checkpoint.weights import Weights
from saliq.conversion.destination import RECORD_FILE, read_record
from saliq.conversion.engines import examine
from saliq.conversion.layer_map import make_layer_map
from saliq.conversion.locating import Location, locate
from saliq.conversion.packed import PackedCheckpoint, open_located
from saliq.core.devices import resolve_device
from saliq.core.errors import ModelError, SettingsError
from saliq.core.names import CONFIG_FILE, REPORT_FILE, UNFINISHED_FOLDER
from saliq.formats.config_fields import UnknownFormatError
from saliq.formats.quant_config import ENTRY_KEY
from saliq.hf.auto_classes import listens
from saliq.hf.config import context_length
from saliq.hf.tokenizer import read_tokenizer
from saliq.quantization import vila
from saliq.quantization.choices.ladder import Ladder
from saliq.quantization.memory import budget, disk, fitting
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.memory.footprint import Footprint, Tokens
from saliq.quantization.opening import open_source
from saliq.quantization.output import Output, damaged_files
from saliq.quantization.plan.forecast import stored_layers
from saliq.quantization.plan.layers import Plan
from saliq.quantization.report import read_report
from saliq.quantization.resume.journal import Journal
from saliq.quantization.speech import clip_positions
from saliq.recipe.fit import Fit
from saliq.recipe.settings import Recipe
from saliq.schemes.base import Scheme
from saliq.schemes.named import name_of
from saliq.source import four_bits
from saliq.source.fp8 import is_fp8, quantization_entry
from saliq.source.from_config import UnfetchedWeights
from saliq.source.model import Source

PathLike = str | os.PathLike[str]
SCHEMA_VERSION = 1


def _layouts(plan: Plan) -> list[dict[str, Any]]:
    """Each distinct set of scale groups, with the number of blocks that have it."""
    counts = Counter(
        tuple((group.consumers, group.producer_name) for group in groups)
        for groups in plan.structure.groups
    )
    return [
        {
            "blocks": count,
            "groups": [{"linears": list(names), "scaled_through": by} for names, by in layout],
        }
        for layout, count in counts.items()
    ]


def _schemes(schemes: Collection[Scheme]) -> dict[str, Any]:
    """The layers in each, and whether all are integers with one group size."""
    has_sizes = len({scheme.group_size for scheme in schemes if scheme.is_plain}) > 1
    names = (
        name_of(s) + (f" (group size {s.group_size})" if has_sizes and s.is_plain else "")
        for s in schemes
    )
    is_plain = not has_sizes and all(scheme.is_plain for scheme in schemes)
    return {"schemes": dict(Counter(names).most_common()), "is_plain": is_plain}


def _memory(footprint: Footprint, allowed: budget.Budget) -> tuple[Chunking, dict[str, Any]]:
    device = footprint.device
    chunking = fitting.fit(footprint, allowed, Chunking.fastest(device), is_resuming=False)
    peak = footprint.peak(chunking)
    return chunking, {
        "device": str(device),
        "memory_bytes": peak.device or peak.host,
        "host_memory_bytes": peak.host,
        "smallest_budget": asdict(fitting.smallest_budget(footprint)),
    }


def _choices(source: Source, recipe: Recipe, fit: Fit) -> dict[str, Any]:
    """Whatever the recipe's own widths are."""
    kept = ("effort", "samples", "seq_len", "skip", "rotate")
    try:
        ladder = Ladder(source, Recipe(**{name: getattr(recipe, name) for name in kept}), fit)
    except SettingsError as refusal:
        if fit != Fit():
            raise
        return {"engine": fit.engine, "refusal": str(refusal)}
    return {
        "engine": fit.engine,
        "context": ladder.context,
        "cache_bytes": ladder.cache_bytes,
        "rungs": [asdict(choice) | {"flags": choice.flags} for choice in ladder.rungs],
        "chosen": None if fit.memory is None else ladder.described(ladder.best(may_measure=True)),
    }


def _source(
    source: Source, plan: Plan, recipe: Recipe, device: torch.device, max_memory: budget.MaxMemory
) -> dict[str, Any]:
    seq_len = min(recipe.seq_len, context_length(source.config) or recipe.seq_len)
    seq_len = clip_positions(source, plan) if listens(source.config) else seq_len
    tokens = Tokens(recipe.rows_used * seq_len, seq_len)
    # A run holds one, and it can take as much memory as a small model's block.
    with contextlib.suppress(ModelError):
        _ = read_tokenizer(source.folder, source.trust_remote_code, source.side_files)
    footprint = Footprint(source, plan, tokens, device)
    allowed = budget.Budget.of(budget.read_limits(max_memory, device), device)
    if max_memory:
        fitting.check(footprint, allowed)
    if not fitting.can_fit(footprint, allowed.planned):
        footprint = footprint.in_one_pass()
    chunking, memory = _memory(footprint, allowed)
    needs = disk.estimate(source, plan, footprint, chunking)
    return {
        "kind": "source",
        **source.describe(),
        "bytes": sum(info.bytes for info in source.checkpoint.tensors.values()),
        "bits": plan.scheme.bits,
        "head_bits": plan.head and plan.head.bits,
        "embedding_bits": None if plan.mix else plan.embeddings and plan.embeddings.bits,
        "group_size": plan.scheme.group_size,
        **_schemes([scheme for _, _, scheme in stored_layers(source, plan)]),
        "format": plan.format,
        "packed_layers": sum(1 for _ in stored_layers(source, plan)),
        "float_layers": dict(plan.floats),
        "layouts": _layouts(plan),
        **memory,
        "output_bytes": needs.output,
        "disk_bytes": needs.output + needs.scratch,
        "notes": plan.notes,
    }


def _quantized(location: Location) -> dict[str, Any]:
    """What can be said of any quantized folder. `engines` is `None` if it was not checked."""
    root, is_whole = location.root, location.file is None
    return {
        "kind": "quantized",
        "model_type": location.config.get("model_type"),
        "quantization_config": location.entry,
        "format": None,
        "size": None,
        "engines": None,
        "report": read_report(root) if is_whole and (root / REPORT_FILE).is_file() else None,
        "conversion": read_record(root) if is_whole and (root / RECORD_FILE).is_file() else None,
    }


def _packed(packed: PackedCheckpoint, trust_remote_code: bool) -> dict[str, Any]:
    layer_map = make_layer_map(packed, trust_remote_code)
    engines = {
        engine: {"loads": not any(f.fatal for f in found), "findings": [*map(asdict, found)]}
        for engine, found in examine(packed, layer_map).items()
    }
    return _quantized(packed.location) | {
        "format": packed.format.name,
        "bits": packed.scheme.bits,
        "group_size": packed.scheme.group_size,
        "symmetric": packed.scheme.symmetric,
        "symmetric_experts": bool(packed.declared and packed.declared.mixed_widths),
        "widths": {str(bits): layers for bits, layers in packed.widths.items()},
        **_schemes(packed.schemes.values()),
        "reordered": packed.scheme.is_reordered,
        "dialect": dialect.name
        if packed.declared and (dialect := packed.declared.dialect)
        else None,
        "shards": len(packed.checkpoint.files),
        "size": packed.size(),
        "float_layers": sorted(layer_map.floats),
        "engines": engines,
    }


def if_quantized(location: Location, trust_remote_code: bool) -> dict[str, Any] | None:
    is_ours = any((location.root / name).is_file() for name in (REPORT_FILE, RECORD_FILE))
    if is_fp8({ENTRY_KEY: location.entry}) and not is_ours:  # That is a source like any other.
        return None
    try:
        packed = open_located(location, strict=False)
    except UnknownFormatError as error:
        shards = len(location.open_checkpoint().files)
        return _quantized(location) | {"shards": shards, "unchecked": str(error)}
    if packed is None and location.file is not None:
        raise ModelError(f"{location.file} holds no packed layers. Give the model's folder.")
    return _packed(packed, trust_remote_code) if packed else None


def _is_a_source(location: Location, recipe: Recipe) -> bool:
    """Experts in INT4 are also a model that runs, unless settings ask for a plan."""
    kind = four_bits.declared_kind({ENTRY_KEY: location.entry}, location.folder)
    if kind is None or location.file or (kind.CAN_BE_RUN and recipe == Recipe()):
        return False
    return four_bits.packs_only_experts(kind, location.open_checkpoint())


def _unfinished(folder: Path) -> dict[str, Any] | None:
    journal = Journal(Output(folder).work)
    if not folder.is_dir() or (folder / CONFIG_FILE).exists() or not (header := journal.header()):
        return None
    finished = journal.count_finished()
    return {"kind": "unfinished", "finished_blocks": finished, "recipe": header.identity["recipe"]}


def _without_weights(path: PathLike, revision: str | None) -> Path | None:
    """The folder of a float model whose weights are not on this machine."""
    given = Path(path).expanduser()
    if given.is_file() or given.suffix.lower() == ".gguf":
        return None
    if given.is_dir() and not (given / CONFIG_FILE).is_file():
        return None
    folder = model_folder(path, with_weights=False, revision=revision)
    names = [file.name for file in folder.iterdir()]
    has_weights = any(may_be_weights(name) or name.endswith(".gguf") for name in names)
    is_damaged = given.is_dir() and any("index" in n or n.startswith("saliq-") for n in names)
    stored = read_stored_config(folder)
    is_plain = not quantization_entry(stored) and "llm_cfg" not in stored
    return folder if is_plain and not (has_weights or is_damaged) else None


def inspect(
    path: PathLike,
    recipe: Recipe,
    trust_remote_code: bool,
    adapter: PathLike | None = None,
    model: PathLike | None = None,
    *,
    device: str | None = None,
    max_memory: budget.MaxMemory = None,
    stream_source: bool = False,
    revision: str | None = None,
    fit: Fit | None = None,
) -> dict[str, Any]:
    """`model` is the folder that `path` belongs to, if that is a file of weights."""
    version = {"schema_version": SCHEMA_VERSION}
    if unfinished := _unfinished(Path(path).expanduser()):
        return version | unfinished
    chosen = resolve_device(None if device == "all" else device)

    def of_source(folder: Path, weights: Weights | None) -> dict[str, Any]:
        source, plan = open_source(folder, recipe, trust_remote_code, adapter, weights)
        choices = _choices(source, recipe, fit or Fit())
        return _source(source, plan, recipe, chosen, max_memory) | {"choices": choices}

    if stream_source:
        folder = folder_to_stream(path, revision)
        return version | of_source(
            folder, RemoteCheckpoint(str(path), folder, Path(UNFINISHED_FOLDER))
        )
    if not (model or adapter or recipe.rotate) and (bare := _without_weights(path, revision)):
        found = of_source(bare, UnfetchedWeights(bare, trust_remote_code))
        note = f"No weights were read. All this is from {CONFIG_FILE} alone."
        return version | found | {"notes": [note, *found["notes"]]}
    location = locate(path, model, revision)
    if location.file is None and (damage := damaged_files(location.root)):
        raise ModelError(" ".join(damage[:3]))
    layout = find_vila(location.root)
    result = None if _is_a_source(location, recipe) else if_quantized(location, trust_remote_code)
    found = result or of_source(layout.llm if layout else location.folder, None)
    return version | found | ({"vision": vila.describe(layout)} if layout else {})
