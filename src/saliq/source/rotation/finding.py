"""Finding how a model's residual stream can be rotated, and proving that nothing else changes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from saliq.core.errors import ModelError, SaliqError, first_line
from saliq.core.rotation import Rotation
from saliq.hf.experts import DOWN, Experts, is_experts
from saliq.hf.linears import oriented
from saliq.hf.origins import Origin
from saliq.source.model import Source
from saliq.source.rotation.residual import ResidualTrace, Roles
from saliq.source.rotation.trial import Inputs, Trial, rotated_mockup
from saliq.source.rotation.weights import Rotated, TensorRotation
from saliq.structure.fake_weights import FakeModel

TensorRotations = Mapping[str, TensorRotation]


def refusal(source: Source, reason: str) -> ModelError:
    return ModelError(f"--rotate cannot work for this {type(source.model).__name__}: {reason}.")


def _input_side(module: Any, width: int) -> tuple[str, int]:
    """The parameter that takes the module's input, and its axis that does."""
    if is_experts(module):
        return Experts.of(module).first, 1 if module.is_transposed else 2
    weight = module.weight
    is_transposed = oriented(module, weight) is not weight or weight.shape[1] != width
    return "weight", int(not is_transposed)


def _output_side(module: Any, width: int) -> dict[str, int]:
    if is_experts(module):
        return {DOWN: 2 if module.is_transposed else 1, f"{DOWN}_bias": -1}
    weight = module.weight
    is_transposed = oriented(module, weight) is not weight or len(weight) != width
    return {"weight": int(is_transposed or isinstance(module, nn.Embedding)), "bias": -1}


def _turns(source: Source, roles: Roles, width: int) -> dict[str, TensorRotation]:
    """By the parameters' names."""
    module = source.model.get_submodule
    found = [(name, TensorRotation("layer")) for name in roles.vectors]
    for name, gain in roles.readers.items():
        parameter, axis = _input_side(module(name), width)
        found.append((f"{name}.{parameter}", TensorRotation("layer", axis, gain)))
    for name in sorted(roles.writers):
        if getattr(module(name), "has_post_expert_norm", False):
            raise refusal(source, f"{name} has a norm after each expert")
        sides = _output_side(module(name), width).items()
        found += [
            (f"{name}.{parameter}", TensorRotation("layer", axis)) for parameter, axis in sides
        ]
    for name, gain in roles.norms.items():
        found += [
            (gain.weight, TensorRotation("gain", gain=gain)),
            (f"{name}.bias", TensorRotation("bias", gain=gain)),
        ]
    turns: dict[str, TensorRotation] = {}
    for name, turn in found:
        if name not in source.ties:
            continue  # A bias that the layer does not have.
        if len(source.ties[name]) > 1:
            raise refusal(source, f"{' and '.join(source.ties[name][:2])} cannot be untied")
        if turns.setdefault(name, turn) != turn:
            raise refusal(source, f"{name} both reads the residual stream and writes to it")
    return turns


def _proved_on(
    inputs: Inputs, source: Source, fake: FakeModel, trace: ResidualTrace, rotation: Rotation
) -> tuple[Roles, TensorRotations]:
    with trace.watching(is_text=inputs is None):
        plain = Trial.of(fake, source.blocks, inputs)
    roles = trace.roles()
    turns = _turns(source, roles, rotation.width)
    with rotated_mockup(fake, roles, turns, rotation):
        changed = plain.first_change(Trial.of(fake, source.blocks, inputs), rotation)
    if changed is None:
        return roles, turns
    if roles.post_norms:
        reason = f"the gains of {roles.post_norms[0]} act on the residual stream, not on a layer"
    elif not plain.has_head:
        reason = "it has no head, so its output would be rotated too"
    else:
        given = "text" if inputs is None else "a picture"
        reason = f"on {given}, the output of {changed} would change"
    raise refusal(source, reason)


def _proved_turns(
    source: Source, rotation: Rotation, picture: Callable[[], Inputs]
) -> TensorRotations:
    fake = FakeModel(source.model)
    with fake.active():
        try:
            trace = ResidualTrace(fake, source.blocks, rotation.width)
            roles, turns = _proved_on(None, source, fake, trace, rotation)
            if roles.unreached and (inputs := picture()) is not None:
                roles, turns = _proved_on(inputs, source, fake, trace, rotation)
        except SaliqError:
            raise
        except Exception as error:  # From the model's own code.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise refusal(source, f"a trial run failed ({cause})") from error
    if roles.unreached:
        reason = f"no trial run reaches {roles.unreached[0]}, which may touch the residual stream"
        raise refusal(source, reason)
    return turns


def _stored_axis(source: Source, origin: Origin, name: str, axis: int) -> int | None:
    """The axis of `origin`'s keys that loading makes into this `axis` of the tensor `name`."""
    if origin.converter is None:
        return axis
    stored = {key: source.checkpoint.tensors[key] for key in origin.keys}
    wanted = list(origin.shapes(stored, source.model)[name])
    width, wanted[axis] = wanted[axis], 2 * wanted[axis]
    shapes = [info.shape for info in stored.values()]
    axes = [a for a in range(min(map(len, shapes))) if all(s[a] == width for s in shapes)]
    for found in axes if len(axes) > 1 else ():
        wider = {
            key: replace(info, shape=(*info.shape[:found], 2 * width, *info.shape[found + 1 :]))
            for key, info in stored.items()
        }
        try:
            if list(origin.shapes(wider, source.model)[name]) == wanted:
                return found
        except ModelError:
            continue
    return axes[0] if len(axes) == 1 else None


def _by_key(source: Source, turns: TensorRotations) -> dict[str, TensorRotation]:
    stored: dict[str, TensorRotation] = {}
    for name, turn in turns.items():
        origin = source.origins[name]
        axis = _stored_axis(source, origin, name, turn.axis)
        gain = turn.gain and replace(turn.gain, weight=source.origins[turn.gain.weight].keys[0])
        converted = replace(turn, axis=axis or 0, gain=gain)
        is_clear = axis is not None and (turn.kind == "layer" or origin.converter is None)
        if not is_clear or any(stored.setdefault(k, converted) != converted for k in origin.keys):
            raise refusal(source, f"{name} is stored merged or reordered")
    for name, origin in source.origins.items():
        if name not in turns and origin.keys[0] in stored:
            raise refusal(source, f"{name} is stored merged with a tensor that is rotated")
    return stored


def rotated(
    source: Source, width: int, seed: int, packed: Collection[str], picture: Callable[[], Inputs]
) -> Source:
    """`source` must be untied. The weights named in `packed` are read as float32.

    `picture` gives the model's inputs for one, or `None`. It is asked if text leaves parts unused.
    """
    rotation = Rotation(width, seed)
    turns = _by_key(source, _proved_turns(source, rotation, picture))
    weights = Rotated(source.checkpoint, rotation, turns, source.stored_keys(packed))
    if weights.remote is None:  # Otherwise every shard would be fetched for this.
        weights.read(key for key, turn in turns.items() if turn.kind == "bias")
    return source.rotated_as(weights, seed)
