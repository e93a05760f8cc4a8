"""`--rotate`: what a job adds to the rotation of a model."""

from dataclasses import replace
from typing import Any

import torch

from saliq.checkpoint.vila import find_vila
from saliq.core.errors import ModelError, SettingsError
from saliq.core.files import format_bytes
from saliq.quantization.plan.layers import Plan
from saliq.recipe.settings import Recipe
from saliq.source.model import Source
from saliq.source.rotation.drafts import rotatable_drafts
from saliq.source.rotation.finding import refusal, rotated
from saliq.source.rotation.untying import untied
from saliq.vision.drawn import drawn_picture
from saliq.vision.viewers import can_see, open_viewer

_PICTURE_SIZE = (224, 56)  # Processors that enlarge a picture and tile it cut a strip into few.


def ready_to_rotate(source: Source, recipe: Recipe) -> Source:
    """With a head of its own, since that takes up the last norm's gains."""
    if "modules.json" in source.side_files:
        raise refusal(source, "sentence-transformers reads its hidden states, which would change")
    if (vila := find_vila(source.folder.parent)) and vila.llm.samefile(source.folder):
        raise refusal(source, "the projector of a VILA checkpoint would no longer fit")
    parted = untied(source)
    freed = [n for n, tied in source.ties.items() if n != tied[0] and parted.ties[n] == [n]]
    if cost := sum(parted.checkpoint.tensors[key].bytes for key in parted.stored_keys(freed)):
        until = "until --head-bits packs it" if recipe.head_bits else "to the result"
        note = f"--rotate unties the head, which adds {format_bytes(cost)} {until}."
        parted.notes = [*source.notes, note]
    return parted


def _picture(source: Source) -> dict[str, Any] | None:
    if not can_see(source.folder, source.trust_remote_code):
        return None
    try:
        viewer = open_viewer(source.folder, source.trust_remote_code)
        prompt = viewer.encode_raw([drawn_picture(0).resize(_PICTURE_SIZE), "Clouds."])
    except (ModelError, SettingsError) as error:
        reason = f"it must be tried on a picture, and that failed ({str(error).rstrip('.')})"
        raise refusal(source, reason) from error
    return prompt.inputs_on(torch.device("cpu"), torch.float32)


def with_rotation(source: Source, plan: Plan, recipe: Recipe) -> tuple[Source, Plan]:
    """`plan` holds as it is: no shape changes."""
    width = plan.structure.entries[0].hidden.shape[-1]
    layers = [*plan.packed, *([plan.head.name] if plan.head else [])]
    packed = [plan.parameter(layer) for layer in layers]
    result = rotated(source, width, recipe.seed, packed, lambda: _picture(source))
    notes = [
        "The residual stream is rotated, which left a trial's output as it was. Adapters and "
        "other drafts that use the original's hidden states do not fit the result."
    ]
    if not plan.effort.is_calibrated:
        notes.append("Plain rounding may well be worse with --rotate than without it.")
    stored = source.checkpoint.tensors
    if turned := {key for draft in rotatable_drafts(result) for key in draft.keys}:
        notes.append(f"{len(turned)} tensors of the model's own draft layers are rotated with it.")
    if stale := sorted(k for k in source.unloaded_keys() - turned if width in stored[k].shape):
        notes.append(
            f"Not rotated, and so useless now: {len(stale)} unloaded tensors, such as {stale[0]}."
        )
    return result, replace(plan, notes=[*plan.notes, *notes])
