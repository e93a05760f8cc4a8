"""Predicting a run's peak memory from shapes alone."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from saliq.calibration import Calibration
from saliq.calibration.media_rows import positions_of
from saliq.conversion.staging import SHARD_BYTES
from saliq.core.products import operand_dtype
from saliq.hf.auto_classes import is_encoder_decoder, listens
from saliq.hf.internals import attention_of
from saliq.hf.skeleton import vocabulary_tables
from saliq.quantization.blocks import head
from saliq.quantization.memory.block_shapes import (
    BlockShape,
    GroupShape,
    expert_weights,
    shape_of,
    stored_bytes,
)
from saliq.quantization.memory.budget import Memory, in_use
from saliq.quantization.memory.chunking import ROUNDING_COPIES, Chunking, expert_bytes
from saliq.quantization.memory.gradient_footprint import (
    USUAL_EXPERTS_PER_TOKEN,
    GradientFootprint,
    count_in,
)
from saliq.quantization.memory.paging import pinned_bytes
from saliq.quantization.plan import tower
from saliq.quantization.plan.layers import Plan
from saliq.schemes import WIDTHS
from saliq.solver.loud_tokens import SKETCH_WIDTH
from saliq.solver.replay import LANES
from saliq.solver.statistics import sums_input_drift
from saliq.source.model import Source
from saliq.structure import fake_weights

_HELD_OUT_TOKENS, _OF_ONE_KIND = 1792, 512
_COMPARING = 48 << 20  # beside the logits of both streams
_GRID_BITS = 0.3  # a weight, for steps and zero points
# Measured: what libraries add once they compute, and what malloc keeps of freed tensors.
_GPU_LIBRARIES = Memory(device=96 << 20, host=896 << 20)
_LANE_WORKSPACE = 33 << 20
_CPU_LIBRARIES = 48 << 20
_HEAP_OVERHEAD, _MOST_HEAP_OVERHEAD = 0.18, 384 << 20


@dataclass(frozen=True)
class Tokens:
    """Of one rank."""

    calibration: int
    longest_row: int
    held_out: int = _HELD_OUT_TOKENS
    scored_at_once: int = _OF_ONE_KIND
    pixel_values: int = 0  # of the row that has most

    @classmethod
    def of(cls, calibration: Calibration, ranks: int = 1) -> "Tokens":
        held_out = [row for rows in calibration.held_out.values() for row in rows]
        longest = max(map(positions_of, [*calibration.rows, *held_out]), default=1)
        own, held = (sum(map(positions_of, rows)) for rows in (calibration.rows, held_out))
        kinds = [sum(map(len, rows)) for rows in calibration.held_out.values()]
        pixels = max((row.pixel_values for row in calibration.media_rows), default=0)
        return cls(-(-own // ranks), longest, held, max(kinds, default=0), pixels)


class Footprint:
    def __init__(self, source: Source, plan: Plan, tokens: Tokens, device: torch.device) -> None:
        self._source = source
        self._plan = plan
        self._schemes = {plan.scheme, *plan.named.values()}
        self._is_paired = plan.effort.input_feedback
        self.tokens = tokens
        self.device = device
        self._operand = operand_dtype(device)
        # Some models carry several streams for each token.
        hidden = plan.structure.entries[0].hidden
        positions = hidden.shape[-2] if listens(source.config) else fake_weights.TOKENS
        self._hidden = hidden.numel() // positions
        self._config = source.config.get_text_config()
        self._forwards = 2 if self._is_paired else 1
        self._forward_tokens = self._forwards * tokens.calibration + 2 * tokens.held_out
        shapes = (shape_of(source, plan, b, self._hidden, self._operand) for b in source.blocks)
        self._blocks = list({repr(shape): shape for shape in shapes}.values())
        self.gradients = GradientFootprint(
            plan, self._blocks, self._config, self._hidden, tokens.calibration, tokens.longest_row
        )
        self._forward_tokens += self.gradients.block_gradient_tokens
        self._baseline = in_use(device)

    def in_one_pass(self) -> "Footprint":
        """Of the plan without any Fisher pass that it can do without. That may be this one."""
        plan = self._plan.in_one_pass()
        if plan.fisher_rows == self._plan.fisher_rows:
            return self
        return Footprint(self._source, plan, self.tokens, self.device)

    @property
    def stream_bytes(self) -> int:
        """Of all the hidden states between two blocks."""
        return 4 * self._forward_tokens * self._hidden

    def pinned_stream_bytes(self, chunking: Chunking) -> tuple[int, int]:
        """What the host may be asked to hold: hidden states that are needed next, and idle ones."""
        row = self.tokens.longest_row
        page = 4 * self._hidden * row * max(1, chunking.batch_tokens // row)
        streams = self.stream_bytes * pinned_bytes(page) // page
        # A second block leaves the embeddings idle, and its inputs briefly meet their successors.
        return (streams + 2 * page, streams) if len(self._source.blocks) > 1 else (streams, 0)

    @property
    def routed_bytes(self) -> int:
        """Of the inputs of a block's experts, while they are being joined."""
        if not self._plan.experts:
            return 0
        return 4 * (self._forwards + self._is_paired + 1) * self.tokens.calibration * self._hidden

    @functools.cached_property
    def must_wait_in_block(self) -> bool:
        """Listed experts set batches apart, so that no one of them can show the way."""
        return self._plan.has_listed_experts

    def most_chunks(self, chunking: Chunking) -> int:
        """Into how many the solver cuts a group."""
        counts = [1]
        for group in (group for block in self._blocks for group in block.groups):
            if outputs := sum(group.outputs):
                counts.append(-(-outputs // chunking.outputs_at_once(group.inputs, outputs)))
            counts += [e.count // chunking.experts_at_once(e) // 4 for e in group.experts]
        return max(counts)

    def _waiting_width(self, group: GroupShape, previous: GroupShape | None) -> int:
        """The floats that a token holds while it waits at `group`."""
        hidden, before = self._hidden, previous.outputs if previous else ()
        if group.inputs > 2 * hidden or before == (2 * group.inputs,):
            # A fused gate and up projection is still alive.
            return 4 * hidden + group.inputs * (3 if before == (2 * group.inputs,) else 1)
        return 3 * hidden + group.inputs + (sum(before) if group.joins_stream else 0)

    def _passing_width(self, group: GroupShape) -> int:
        """The further floats of a token on its way through `group`."""
        widths = [(1 + len(group.outputs)) * max(group.outputs, default=0)]
        chosen = count_in(self._config, "num_experts_per_tok", USUAL_EXPERTS_PER_TOKEN)
        widths += [chosen * (3 * e.hidden + 3 * e.intermediate) for e in group.experts]
        if self.device.type == "cuda" or attention_of(self._source.config) == "eager":
            widths.append(
                3 * count_in(self._config, "num_attention_heads", 1) * self.tokens.longest_row
            )
        return max(widths)

    def _group_peak(self, group: GroupShape, waiting: int, chunking: Chunking) -> int:
        """Beyond the block's weights and the batches that wait."""
        inputs, outputs, operand = group.inputs, sum(group.outputs), self._operand.itemsize
        most_tokens = max(self.tokens.calibration, self.tokens.scored_at_once)
        batch = max(min(chunking.batch_tokens, most_tokens), self.tokens.longest_row)
        square, weight = 4 * inputs**2, 4 * group.weights
        if not self._plan.effort.is_calibrated:
            square += operand * self.tokens.held_out * inputs
        joined = group.weights * group.itemsize if len(group.outputs) > 1 else 0

        again = (
            0
            if chunking.waits_in_block
            else 4 * batch * (self._forwards * (waiting + self._hidden))
        )
        passing = again + 4 * batch * self._passing_width(group)
        summed = square + joined
        if self._is_paired:
            of_inputs = sums_input_drift(inputs, outputs, group.joins_stream)
            summed += square if of_inputs else weight + weight * operand // 4
        summing = summed + again + batch * inputs * (4 + 2 * (operand % 4) * self._forwards)
        if self._is_paired and group.joins_stream and operand == 4:
            summing += 4 * batch * inputs  # A weighted copy, where others have a narrower one.
        if not chunking.waits_in_block:
            summing = max(summing, summed + again + 4 * batch * 2 * inputs)

        rounding = 4 * ROUNDING_COPIES * inputs * chunking.outputs_at_once(inputs, outputs or 1)
        blocks = 8 * inputs * max(scheme.group_width(inputs) for scheme in self._schemes)
        solving = square + joined + weight + weight // 4 + blocks
        solving += square + rounding if self._is_paired else rounding * 4 // ROUNDING_COPIES
        solving += self.gradients.bands_bytes(group)
        experts = [chunking.experts_at_once(e) * expert_bytes(e) for e in group.experts]
        routed = self.routed_bytes if chunking.waits_in_block and experts else 0
        return max(passing, summing, solving, routed + max(experts, default=0))

    def _block_peaks(self, block: BlockShape, chunking: Chunking) -> Iterator[int]:
        operand = self._operand.itemsize
        held = block.stored_bytes
        if chunking.overlaps_io:
            held = 2 * (held + self.gradients.stored_bands_bytes(block))
        drift = 4 * self.tokens.calibration * (self._hidden + SKETCH_WIDTH) * self._is_paired
        # One small batch always waits in the block.
        tokens_in_block = (
            self._forward_tokens if chunking.waits_in_block else 2 * self.tokens.longest_row
        )
        gradients = self.gradients.block_gradient_bytes(block, chunking)
        yield held + 8 * tokens_in_block * self._hidden + gradients
        weights = 0
        for group, previous in zip(block.groups, (None, *block.groups), strict=False):
            waiting = self._waiting_width(group, previous)
            streams = 4 * tokens_in_block * waiting + (drift if chunking.waits_in_block else 0)
            stacks = sum(map(expert_weights, group.experts))
            held += stacks * (1 + operand) if chunking.overlaps_io else stacks
            yield held + streams + self._group_peak(group, waiting, chunking)
            held += group.weights * (1 + operand * (1 if block.is_operand else 2))
            weights += group.weights + stacks
        # Packing, and the copy that is written behind.
        packing = weights if chunking.overlaps_io else weights // 2
        yield held + 8 * tokens_in_block * self._hidden + packing

    @functools.cached_property
    def _outer_bytes(self) -> tuple[int, int]:
        """Of what is outside the blocks, as it is stored: lent at the start, and at the end."""
        source = self._source
        first, last = vocabulary_tables(source.model)
        sizes: dict[object, int] = {}
        for name in source.outer_names():
            owner = source.model.get_submodule(name.rpartition(".")[0])
            key = owner if owner in (first, last) else None
            sizes[key] = sizes.get(key, 0) + stored_bytes(source, name, source.unrotated)
        rest = sizes.pop(None, 0)
        return rest + sizes.get(first, 0), rest + sizes.get(last, 0)

    def _tower_bytes(self) -> int:
        """While a row's pictures go through it. What its config does not say is as SigLIP's."""
        config, values = (
            getattr(self._source.config, "vision_config", None),
            self.tokens.pixel_values,
        )
        patches = values // (3 * count_in(config, "patch_size", 14) ** 2)
        hidden = count_in(config, "hidden_size", 1152)
        width = 6 * hidden + 2 * count_in(config, "intermediate_size", 4 * hidden)
        return 4 * (2 * values + patches * width)

    def _outer_peak(self, chunking: Chunking) -> int:
        tensors = self._source.unrotated.tensors
        largest = max(tensors.values(), key=lambda info: info.bytes)
        at_start, at_end = (b * 4 // largest.dtype.itemsize for b in self._outer_bytes)
        streams = self.stream_bytes if chunking.waits_in_block else chunking.device_room
        logits = 8 * self.tokens.scored_at_once * self._config.vocab_size + _COMPARING
        logits = max(logits, self.gradients.head_bytes(chunking))
        if packed := self._plan.head:  # Its codes stay while the held-out rows are scored.
            logits += math.prod(packed.shape) + chunking.solver_bytes // ROUNDING_COPIES
            logits = max(logits, streams + head.peak_bytes(packed, chunking))
        solving = tower.peak_bytes(self._plan)
        if table := self._plan.embeddings:
            solving = max(solving, head.peak_bytes(table, chunking))
            logits += math.prod(table.shape) + chunking.solver_bytes // ROUNDING_COPIES
        entering = max(largest.bytes, self._tower_bytes()) + streams
        return max(at_start + max(entering, solving), at_end + max(largest.bytes, logits))

    def _shard_bytes(self, block: BlockShape) -> int:
        plan = self._plan
        bits = plan.scheme.bits if plan.target_bits is None else max(WIDTHS)
        weights = sum(g.weights + sum(map(expert_weights, g.experts)) for g in block.groups)
        bits = max(WIDTHS) if plan.mix else bits
        named = (
            own.bits + 8 / max(own.group_size, 16) for own in self._schemes if not own.is_plain
        )
        return int(weights * max([bits + _GRID_BITS, *named]) / 8)

    def _host_beside_gpu(self, chunking: Chunking) -> int:
        """Mapped files, and buffers on their way to or from the GPU."""
        largest = max(info.bytes for info in self._source.unrotated.tensors.values())
        mapped, buffers = [min(sum(self._outer_bytes), max(largest, SHARD_BYTES))], [0]
        if self._source.rotation_seed is not None:
            mapped[0] += max(self._outer_bytes)  # A table as it was, beside what it becomes.
        for block in self._blocks:
            read = block.stored_bytes if chunking.overlaps_io else block.largest_bytes
            mapped.append(read * (3 if block.is_merged else 1))
            pinned = block.stored_bytes * 3 // 2 + 3 * self.gradients.stored_bands_bytes(block)
            buffers.append(pinned if chunking.overlaps_io else self._shard_bytes(block))
        return max(mapped) + max(buffers) if chunking.overlaps_io else max(*mapped, *buffers)

    def _solving_peak(self, chunking: Chunking) -> int:
        return max(peak for block in self._blocks for peak in self._block_peaks(block, chunking))

    def _backward_peak(self, chunking: Chunking) -> int:
        gradients = self.gradients
        return max(gradients.fisher_pass_bytes(chunking), gradients.tuning_bytes(chunking))

    def shelf_room(self, chunking: Chunking) -> int:
        """Half of what the Fisher pass leaves of the GPU memory that solving takes later."""
        own = max(self._backward_peak(chunking), self._outer_peak(chunking))
        return max(0, self._solving_peak(chunking) - own) // 2 if self.device.type == "cuda" else 0

    def peak(self, chunking: Chunking) -> Memory:
        work = self._solving_peak(chunking)
        if is_encoder_decoder(self._source.config):  # Its embeddings stay, in float32.
            stored = max(self._source.unrotated.tensors.values(), key=lambda info: info.bytes)
            work += self._outer_bytes[0] * 4 // stored.dtype.itemsize
        paged = Memory(0, 0)
        if not chunking.waits_in_block:
            routed = self.routed_bytes if chunking.keeps_routed else 0
            paged = Memory(chunking.device_room + routed, chunking.host_room + chunking.idle_room)
        work = max(work + paged.device, self._outer_peak(chunking), self._backward_peak(chunking))
        base = replace(self._baseline, host=self._baseline.host + self.gradients.factor_bytes)
        if self.device.type == "cuda":
            host = _GPU_LIBRARIES.host + self._host_beside_gpu(chunking) + paged.host
            work += (LANES - 1) * _LANE_WORKSPACE if chunking.overlaps_io else 0
            return Memory(base.device + _GPU_LIBRARIES.device + work, base.host + host)
        overhead = min(int(_HEAP_OVERHEAD * (work - paged.device)), _MOST_HEAP_OVERHEAD)
        return Memory(0, base.host + _CPU_LIBRARIES + work + overhead)
