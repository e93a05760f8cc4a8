"""Opening what a run reads: its source, as the recipe changes it, and its calibration rows."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from saliq.calibration import Calibration, prepare
from saliq.calibration.embedded import KINDS
from saliq.checkpoint.hub.remote import RemoteCheckpoint
from saliq.checkpoint.side_files.kinds import VILA_PARTS, is_document
from saliq.checkpoint.side_files.left_behind import left_behind
from saliq.checkpoint.weights import Weights
from saliq.core.errors import SettingsError
from saliq.core.names import CONFIG_FILE
from saliq.core.watch import Watch
from saliq.formats.registry import MLX
from saliq.hf.auto_classes import is_encoder_decoder, listens
from saliq.hf.config import context_length
from saliq.hf.tokenizer import read_tokenizer
from saliq.quantization import own_text, speech
from saliq.quantization.choices.ladder import Ladder
from saliq.quantization.plan import widths
from saliq.quantization.plan.drafts import with_drafts
from saliq.quantization.plan.embeddings import ready_for_embeddings, with_embeddings
from saliq.quantization.plan.format import with_format
from saliq.quantization.plan.layers import Plan, make_plan
from saliq.quantization.plan.mix import with_usual_types
from saliq.quantization.plan.rotation import ready_to_rotate, with_rotation
from saliq.quantization.plan.tensor_parallel import degrees_note, plan_for_degree
from saliq.quantization.plan.tower import with_tower
from saliq.quantization.run import Run
from saliq.quantization.vila import open_root
from saliq.recipe.settings import Recipe
from saliq.source.model import Source
from saliq.vision.rows import Showing
from saliq.vision.viewers import can_see


def _require_one_stack(source: Source, option: str) -> None:
    if is_encoder_decoder(source.config):
        raise SettingsError(
            f"{option} is for a model with one stack of blocks, and "
            f"{type(source.model).__name__} is an encoder-decoder. Leave it out."
        )


def open_source(
    folder: Path,
    recipe: Recipe,
    trust_remote_code: bool,
    adapter: str | os.PathLike[str] | None = None,
    checkpoint: Weights | None = None,
    oversized: Collection[str] = (),
) -> tuple[Source, Plan]:
    """`oversized` are the keys of tensors that float16 steps cannot span."""
    source = Source(folder, trust_remote_code, adapter, checkpoint)
    if recipe.needs_fisher_pass and not recipe.mix:
        _require_one_stack(
            source, f"--effort {recipe.effort}" if recipe.target_bits is None else "--target-bits"
        )
    if recipe.rotate:
        _require_one_stack(source, "--rotate")
        source = ready_to_rotate(source, recipe)
    if recipe.embedding_bits:
        _require_one_stack(source, "--embedding-bits")
        source, recipe = ready_for_embeddings(source, recipe)
    degree = recipe.tensor_parallel
    if degree is None or (degree == 1 and recipe.group_size is None):
        plan = make_plan(source, recipe, oversized)
    else:
        source, plan = plan_for_degree(source, recipe, degree, oversized)
    if recipe.embedding_bits:
        plan = with_embeddings(source, plan, recipe.embedding_bits, oversized)
    if recipe.tower_bits:
        plan = with_tower(source, plan, recipe, oversized)
    if recipe.pack_drafts:
        plan = with_drafts(source, plan)
    if recipe.rotate:
        source, plan = with_rotation(source, plan, recipe)
    if plan.mix:
        plan = with_usual_types(source, plan)
    if plan.effort.is_for_engines:
        plan = with_format(source, plan, recipe)
    if plan.effort.tunes_steps and recipe.scheme:
        note = f"Only integers' steps can be tuned, so here --effort {recipe.effort} is as best."
        plan = replace(
            plan, effort=replace(plan.effort, tunes_steps=False), notes=[*plan.notes, note]
        )
    degrees = [] if plan.format == MLX.name or plan.mix else [degrees_note(source, plan)]
    return source, replace(plan, notes=[*source.notes, *plan.notes, *degrees])


def open_run(run: Run, folder: Path, fetched: Path) -> None:
    """Of the leader, while the other ranks open the source too. Remote shards go to `fetched`."""
    # Opening reads the config and the headers, and only then is it known which files matter.
    adapters = [Path(run.adapter).expanduser()] if run.adapter else []
    before = Watch.inside(folder, *(folder / part for part in VILA_PARTS), *adapters)
    run.vila = open_root(folder, run.recipe.vision, run.trust_remote_code)
    model = run.vila.llm if run.vila else folder
    remote = RemoteCheckpoint(str(run.model), model, fetched) if run.stream_source else None
    if run.fit is not None:
        run.recipe = _fitted(run, Source(model, run.trust_remote_code, run.adapter, remote))
    opener = partial(
        open_source, model.absolute(), run.recipe, run.trust_remote_code, run.adapter, remote
    )
    run.open_source = run.world.broadcast(opener)
    run.source, run.plan = run.open_source()
    used = [*files_read(run.source), *(run.vila.files_read if run.vila else ())]
    run.watch = before.narrowed(to_watch(used, run.work))
    folders = [folder, *([run.source.adapter.folder] if run.source.adapter else [])]
    run.left_behind = [
        text for place in dict.fromkeys(folders) for text in left_behind(place, used)
    ]
    widths.check_target(run.plan, run.recipe)
    run.calibration = _calibration(run, folder)


def _fitted(run: Run, source: Source) -> Recipe:
    assert run.fit is not None
    source = ready_to_rotate(source, run.recipe) if run.recipe.rotate else source
    ladder = Ladder(source, run.recipe, run.fit, run.vila.size if run.vila else 0)
    choice = ladder.best(may_measure=not run.stream_source)
    run.progress.note(ladder.described(choice))
    recipe = ladder.recipe_for(choice)
    return replace(recipe, fixed_mix=run.stream_source and recipe.mix is not None)


def files_read(source: Source) -> list[Path]:
    return [*source.checkpoint.files, source.folder / CONFIG_FILE, *source.side_files.values()]


def to_watch(files: Iterable[Path], work: Path) -> list[Path]:
    """A card may be edited meanwhile, and fetched shards come and go in the folder `work`."""
    return [
        file
        for file in files
        if not (is_document(file.name) or file.absolute().is_relative_to(work.absolute()))
    ]


def tokenizer_for(run: Run) -> PreTrainedTokenizerBase | None:
    if run.tokenizer is not None:
        return run.tokenizer
    return read_tokenizer(run.source.folder, run.trust_remote_code, run.source.side_files)


def _calibration(run: Run, folder: Path) -> Calibration:
    """`folder` is the one that was given, which for VILA holds more than the source.

    Rows that the model is to write are blank, so that a run can be planned before it has them.
    """
    if listens(run.source.config):
        return speech.untranscribed(run)
    recipe, notes, trust = run.recipe, [], run.trust_remote_code
    context = context_length(run.source.config)
    seq_len = min(recipe.seq_len, context or recipe.seq_len)
    if seq_len < recipe.seq_len:
        notes.append(f"Rows are limited to the model's context of {seq_len} tokens.")
    if not recipe.rows_used and run.calib is not None:
        notes.append("Plain rounding learns nothing from --calib.")
    samples = recipe.rows_used
    is_own = own_text.is_asked(run)
    if is_own and samples:
        _require_one_stack(run.source, "--calib self")
        own_text.check_possible(run)
        notes += own_text.notes()
    showing, is_plain = None, not is_encoder_decoder(run.source.config)
    if run.calib is not None and not is_own and is_plain and can_see(folder, trust):
        showing = Showing(folder, trust, seq_len, context, run.template_options or {})
    calibration = prepare(
        None if is_own else run.calib,
        tokenizer_for(run),
        # A row of each kind shows which beginnings the held-out rows must avoid.
        samples=min(samples, len(KINDS)) if is_own else samples,
        seq_len=seq_len,
        seed=recipe.seed,
        vocab_size=run.source.config.get_text_config().vocab_size,
        column=run.calib_column,
        template_options=run.template_options,
        show=showing,
    )
    if is_own and samples:
        return Calibration([[0] * seq_len] * samples, calibration.held_out, own_text.ORIGIN, notes)
    return replace(calibration, notes=notes + calibration.notes)
