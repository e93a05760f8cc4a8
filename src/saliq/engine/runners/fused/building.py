"""Building a model's fast path, and trying it against the model's own forward pass.

It is kept for as long as the model stays as it is.
"""

import copy
import inspect
import logging
import os
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from saliq import kernels
from saliq.core import torch_compat
from saliq.core.errors import first_line
from saliq.engine.cache.layout import KVLayout
from saliq.engine.cache.manager import CacheSettings, KVCache, PageTable
from saliq.engine.cache.transfer import Prefilled, can_copy, copy_in
from saliq.engine.runners.capabilities import logits_agree
from saliq.engine.runners.eager_sequence import EagerSequence
from saliq.engine.runners.fused import attention
from saliq.engine.runners.fused.checks import UnsuitedError, is_close
from saliq.engine.runners.fused.fused_model import (
    FusedForward,
    Recorder,
    shallow_copy,
    show_hidden_states,
)
from saliq.engine.runners.fused.fusing import Fuser, has_delta_rule
from saliq.engine.runners.fused.latent import has_latents, keep_latents
from saliq.engine.runners.fused.mixtures import fuse_mixtures
from saliq.engine.runners.fused.modules import FloatLinear, FusedDeltaRule, int8_head
from saliq.engine.runners.fused.passes import Inputs, Shape, Span, flattened
from saliq.engine.runners.fused.path import FastPath, cache_in
from saliq.engine.runners.fused.routing import Routes
from saliq.hf import internals
from saliq.kernels import input_rounding
from saliq.kernels.fused_ops import AttentionSpec, FusedOps, fused_ops_for
from saliq.layers.linear import PackedLinear, PackedModule

logger = logging.getLogger(__name__)

SWITCH = "SALIQ_FAST"

_ATTRIBUTE = "_saliq_speed"

_HOOKED = "it has hooks, or a forward that was replaced"
_NO_INTERFACE = "it does not use transformers' interface for attention and positions"
_PROMPT, _STEPS = 4, 3
# Far enough apart to rotate every query and key well, and below any model's special lengths.
_POSITIONS = (0, 5, 11, 18, 19, 20, 21)


@dataclass(frozen=True)
class _Choice:
    fingerprint: list[Any]
    path: FastPath | None
    obstacle: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model chooses anew."""
        return _Choice, ([], None, None)


_lock = threading.RLock()


def fast_path(model: Any) -> FastPath | None:
    return _choose(model).path


def obstacle_to_speed(model: Any) -> str | None:
    """Why `model` has no fast path, to follow a colon."""
    return _choose(model).obstacle


def forget(model: nn.Module) -> None:
    vars(model).pop(_ATTRIBUTE, None)


def _choose(model: Any) -> _Choice:
    if not isinstance(model, PreTrainedModel):
        model = getattr(model, "llm", model)  # VILA's tower has no part in decoding.
    if obstacle := _passing_obstacle(model):
        return _Choice([], None, obstacle)
    with _lock:
        choice = vars(model).get(_ATTRIBUTE)
        if choice is None or choice.fingerprint != _fingerprint(model):
            del choice
            forget(model)
            path, obstacle = _attempt(model)
            choice = vars(model)[_ATTRIBUTE] = _Choice(_fingerprint(model), path, obstacle)
        return choice


def _passing_obstacle(model: Any) -> str | None:
    """What the user has asked for, and so gets no notice of."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if torch.is_autocast_enabled("cuda" if model.device.type == "cuda" else "cpu"):
        return "autocast is on"
    modules = list(model.modules())
    for module in modules:
        attributes = vars(module)
        if module.training:
            return "it is in training mode"
        if internals.dispatch_hooks(module) or attributes.get("offloaded"):
            return "it is spread over several devices"
        if type(module).__module__.startswith("peft."):
            return "it has an adapter that is not merged"
        if "forward" in attributes or torch_compat.is_compiled(module):
            return _HOOKED
    return _HOOKED if internals.have_hooks(modules) else None


def _fingerprint(model: Any) -> list[Any]:
    """Changes with anything that a fused model or a graph holds on to."""
    found: list[Any] = []
    for module in model.modules():
        found += id(module), type(module)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                found += tensor.data_ptr(), tensor.dtype
        bias = module._parameters.get("bias")  # Merged layers have a copy.
        if bias is not None:
            found.append(torch_compat.version_of(bias))
    head = model.get_output_embeddings()
    if (
        type(head) is nn.Linear and not head.weight.is_meta
    ):  # So has the head, whose rows get edited.
        found.append(head.weight.detach()[:, 0].float().cpu().numpy().tobytes())
    return found


def _attempt(model: Any) -> tuple[FastPath | None, str | None]:
    device = model.device
    # On a CPU the loss is small, so a model that is merely unusual goes without a notice.
    level = logging.WARNING if device.type == "cuda" else logging.INFO
    try:
        ops = fused_ops_for(device, model.dtype)
        if ops is None:
            return None, "there are no kernels for this device, or no C compiler"
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return build(model, ops), None
    except torch.OutOfMemoryError:
        raise
    except UnsuitedError as error:
        obstacle = str(error)
    except Exception as error:  # Models and compilers each refuse in their own way.
        logger.debug("The fast path failed.", exc_info=True)
        obstacle = f"it could not be built ({first_line(error)})"
    logger.log(level, "This model decodes without the fast path: %s.", obstacle)
    return None, obstacle


def build(model: Any, ops: FusedOps) -> FastPath:
    """Raises `UnsuitedError`, or whatever the model or a compiler does."""
    if not has_delta_rule(model):
        return _build(model, ops, pages_states=False)
    try:
        return _build(model, ops, pages_states=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.debug("The delta rule failed.", exc_info=True)
        reason = first_line(error)
    path = _build(model, ops, pages_states=False)
    logger.warning("This model's recurrent layers keep their own, slower code: %s.", reason)
    return path


def _build(model: Any, ops: FusedOps, pages_states: bool) -> FastPath:
    config = model.config.get_text_config()
    taken = inspect.signature(model.forward).parameters
    has_interface = internals.has_attention_interface(model)
    if not (has_interface and "position_ids" in taken and "logits_to_keep" in taken):
        raise UnsuitedError(_NO_INTERFACE)
    if getattr(config, "attention_chunk_size", None):
        raise UnsuitedError("it attends in chunks")
    # Merged weights outlive this, and may be trained through.
    with torch.inference_mode(False), torch.no_grad(), kernels.exact():
        with input_rounding.switched_off():
            trial = _Trial(model, config.vocab_size, pages_states)
            if not _counts_from_zero(model, trial.tokens):
                raise UnsuitedError("it numbers its positions in a way of its own")
            # PyTorch's attention cannot cap scores, and older transformers then leaves that out.
            caps_scores = internals.attention_of(config) != "sdpa"
            fused_model = shallow_copy(model, attention.NAME)
            keep_latents(fused_model, trial.layout)
            forward = FusedForward(fused_model, ops, trial.layout, caps_scores, trial.after_prompt)
            path = FastPath(forward, _fuse(model, forward, trial))
            show_hidden_states(fused_model)
            # A graph would keep the routes that the trial imposes, and its unrounded inputs.
            is_eager = trial.is_routed or _rounds_inputs(model)
            tried = FastPath(forward, path.fused, is_eager=True) if is_eager else path
            trial.check(tried, fused_model)
        if is_eager:
            trial.decode_once(path)
    return path


def _rounds_inputs(model: nn.Module) -> bool:
    return any(isinstance(one, PackedModule) and one.rounds_inputs for one in model.modules())


def _counts_from_zero(model: Any, tokens: list[int]) -> bool:
    """The engine gives text its positions, without asking the model's code for `generate`."""
    positions = EagerSequence(shallow_copy(model), tokens).next_inputs().get("position_ids")
    if positions is None:
        return False
    return bool((positions.cpu() == torch.arange(len(tokens), device="cpu")).all())


class _Trial:
    """A few tokens through the model's own code: a prompt, and then some more."""

    def __init__(self, model: Any, vocabulary: int, pages_states: bool) -> None:
        spacing = min(vocabulary, 2000) // 16
        self.tokens = [spacing * (at + 2) + 1 for at in range(_PROMPT + _STEPS)]
        self._model = model
        self._routes = Routes()
        # Some models keep state between calls, and the caller may be in the middle of one.
        fused_model = shallow_copy(model)
        prompt = self._through(fused_model, 0, _PROMPT)
        name, cache = cache_in(prompt)
        if (layout := KVLayout.of(cache, has_latents(model), pages_states)) is None:
            raise UnsuitedError("its cache is not of keys, values and recurrent states")
        if not can_copy(layout, cache, _PROMPT):
            raise UnsuitedError("its layers do not all cache every token")
        self.kv_cache = KVCache(layout, CacheSettings(reuses=False))
        self.layout, self.after_prompt = layout, (name, copy.deepcopy(cache))
        self._logits = {_PROMPT - 1: prompt.logits[0, -1].float()}
        # Taking them at once also shows that a later prompt can go on from a cache.
        count = 1 if layout.has_states else _STEPS
        for start in range(_PROMPT, len(self.tokens), count):
            logits = self._through(fused_model, start, start + count, **{name: cache}).logits
            self._logits.update(enumerate(logits[0].float(), start))
        self._last_key = cache.layers[min(layout.layers)].keys[0, :, -1]

    @property
    def is_routed(self) -> bool:
        return not self._routes.is_empty

    def _through(self, fused_model: nn.Module, start: int, stop: int, **cache: Any) -> Any:
        given = torch.tensor([[self.tokens], [_POSITIONS]], device=self._model.device)
        tokens, positions = given[..., start:stop].contiguous()
        mask = given.new_ones(1, stop)
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        with self._routes.recording(fused_model, range(start, stop)):
            return fused_model(**inputs, **cache, use_cache=True, return_dict=True)

    def new_table(self, has_prompt: bool) -> PageTable:
        table = self.kv_cache.open(self.tokens, None)
        if table is None or not self.kv_cache.extend(table, len(self.tokens)):
            raise torch.OutOfMemoryError
        if has_prompt:
            source = Prefilled(copy.deepcopy(self.after_prompt[1]), 0, _POSITIONS[_PROMPT])
            copy_in(self.kv_cache, table, source, _PROMPT)
        return table

    def span(self, table: PageTable, start: int, stop: int) -> Span:
        return Span(table, start, self.tokens[start:stop], positions=_POSITIONS[start:stop])

    def key(self, table: PageTable, column: int, heads: AttentionSpec) -> Tensor:
        return self.kv_cache.pool.layer(table.page(0, heads.kv_group), heads)[0][:, column]

    def decode_once(self, path: FastPath) -> None:
        """A path knows only after a pass whether it has graphs."""
        path.run(self.kv_cache, [self.span(self.new_table(has_prompt=True), _PROMPT, _PROMPT + 1)])

    def check(self, path: FastPath, fused_model: nn.Module) -> None:
        """One sequence is prefilled here if it can be. A second, by the model, joins it."""
        layout = self.layout
        first, second = self.new_table(layout.has_opaque_states), self.new_table(has_prompt=True)
        steps = [] if layout.has_opaque_states else [[self.span(first, 0, _PROMPT)]]
        for at in range(_PROMPT, _PROMPT + _STEPS):
            joined = [self.span(second, at - 1, at)] if at > _PROMPT else []
            steps.append([*joined, self.span(first, at, at + 1)])
        found: list[tuple[int, Tensor]] = []
        for spans in steps:
            places = [range(one.column, one.column + len(one.tokens)) for one in spans]
            with self._routes.imposed(fused_model, [*chain(*places)], layout.dtype):
                logits = path.run(self.kv_cache, spans, is_trial=True)
            found += zip((some[-1] for some in places), logits, strict=True)
        agrees = all(logits_agree(row, self._logits[at], layout.dtype) for at, row in found)
        # A wrong position can be slight in the logits, but not in the first layer's key.
        if 0 in layout.layers:
            key = self.key(first, len(self.tokens) - 1, layout.layers[0])
            agrees = agrees and is_close(key, self._last_key)
        if not agrees:
            raise UnsuitedError("a trial gave other logits than its own forward pass")


def _fuse(model: nn.Module, forward: FusedForward, trial: _Trial) -> Counter[str]:
    """The pass that is recorded is the trial's prompt, or if it cannot be, the token after it."""
    layout = trial.layout
    table = trial.new_table(layout.has_opaque_states)
    start, stop = (_PROMPT, _PROMPT + 1) if layout.has_opaque_states else (0, _PROMPT)
    spans, recorder = [trial.span(table, start, stop)], Recorder()
    shape = Shape.of(spans, is_fp8=False)._replace(is_recurrent=bool(layout.recurrent))
    inputs = Inputs.within(torch.tensor(flattened(spans, shape), device=layout.device), shape)
    current = forward.begun(inputs)
    current.unobserved = recorder.looking_away
    try:
        with recorder.watching(forward.fused_model):
            logits = forward.within(current, inputs, forward.state_buffers(1))
    except (KeyError, TypeError) as error:
        if current.seen:
            raise
        # Attention code of its own has met a name that it does not know, or missed its mask.
        raise UnsuitedError(_NO_INTERFACE) from error
    used = {(one.kv_group, one.place) for one in current.seen.values()}
    if used != {(one.kv_group, one.place) for one in layout.layers.values()} or len(logits) != 1:
        raise UnsuitedError(_NO_INTERFACE)
    originals = dict(zip(forward.fused_model.modules(), model.modules(), strict=True))
    last_key = partial(trial.key, table, stop - 1)
    fuser = Fuser(forward.ops, layout, last_key, recorder.calls, current.seen, originals)
    with current.running():
        fuser.fuse()
    stand_ins = (one.spec for one in fuser.fused.values() if isinstance(one, FusedDeltaRule))
    if Counter(stand_ins) != Counter(layout.recurrent.values()):
        raise UnsuitedError("they do not give what the kernel for the delta rule does")
    module = forward.fused_model.get_output_embeddings()
    if isinstance(head := fuser.fused.get(module), FloatLinear):
        # Only where both the weights and the arithmetic are coarser than the copy.
        is_packed = any(isinstance(one, PackedLinear) for one in model.modules())
        if is_packed and head.weight.dtype == torch.bfloat16 and (quicker := int8_head(head)):
            fuser.fused[module] = vars(module)["forward"] = quicker
        head.narrow()
    counts = Counter(type(stand_in).__name__ for stand_in in fuser.fused.values())
    return counts + fuse_mixtures(forward.ops, layout.dtype, layout.device, recorder.calls)
