"""The fast path of one model: spans of tokens in, logits out."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from transformers import Cache

from saliq.engine.cache.manager import CacheSettings, KVCache
from saliq.engine.cache.transfer import Prefilled, can_copy, copy_in
from saliq.engine.runners.capabilities import logits_agree, passes
from saliq.engine.runners.fused.fused_model import FusedForward
from saliq.engine.runners.fused.graphs import GraphRunner, Pending
from saliq.engine.runners.fused.passes import MOST_ALONE, Shape, Span, flattened, row_order
from saliq.kernels.fused_ops import TILE
from saliq.kernels.spec import is_exact

logger = logging.getLogger(__name__)

# Passes up to this size have graphs, and so have full ones, which prompts fill one after another.
# Those in between are too rare to repay a capture.
_MOST_GRAPH_ROWS, FULL_PASS_ROWS = 512, 2048
# A tile that is left empty takes time too, so a full pass of many short prompts has no graph.
_FULL_PASS_TILES = FULL_PASS_ROWS // TILE + 8
# Fewer would take as long, and need graphs of their own.
_FEWEST_PROMPT_ROWS = 16
# Products are compiled for their number of rows, so larger passes come in steps of this.
_ROWS_STEP = 256
# A context is split until about this many programs share the work, and a short one less often.
_PROGRAMS, _MOST_SPLITS, _SHORT_CONTEXT, _SHORT_SPLITS = 256, 32, 1024, 8


class FastPath:
    """`fused` counts the stand-ins by kind. Logits are float32, and a GPU may still be at them."""

    def __init__(self, forward: FusedForward, fused: Counter[str], is_eager: bool = False) -> None:
        self.layout, self.fused, self.ops_name = forward.layout, fused, forward.ops.name
        self._runner = GraphRunner(forward, self.layout.device, is_eager)
        self._kv_heads = min(heads.num_kv_heads for heads in self.layout.layers.values())
        self._verdicts: dict[Hashable, bool] = {frozenset(): True}

    @property
    def has_graphs(self) -> bool:
        return self._runner.has_graphs

    def run(
        self,
        kv_cache: KVCache,
        spans: Sequence[Span],
        pending: Pending | None = None,
        is_trial: bool = False,
        on_hidden: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """The logits that the spans ask for. Recurrent states cannot take a pass twice.

        Opaque ones take one token of each span. A trial uses the kernels that only longer spans
        would. `on_hidden` gets each span's index and last hidden states, if the model shows them.
        """
        most_alone = 1 if is_trial else MOST_ALONE
        shape = Shape.of(spans, kv_cache.is_fp8, most_alone)
        logger.debug("A fused pass of %d tokens.", shape.rows)
        columns = (span.column for span in spans if len(span.tokens) <= most_alone)
        is_long = max(columns, default=0) >= _SHORT_CONTEXT
        shape = self._padded(shape, is_long)

        def by_span(hidden: Tensor) -> None:
            assert on_hidden is not None
            for index in row_order(spans, most_alone):
                on_hidden(index, hidden[: (count := len(spans[index].tokens))])
                hidden = hidden[count:]

        logits = self._runner.run(
            flattened(spans, shape, most_alone),
            shape,
            sum(span.logits for span in spans),
            [span.table.states for span in spans],
            pending,
            may_capture=_has_graph(shape),
            on_hidden=by_span if on_hidden else None,
        )
        for span in spans if shape.is_recurrent else ():
            span.table.num_settled = span.num_settled
        return logits

    def warm_up(self, sequences: int, most_rows: int, is_fp8: bool) -> None:
        """Capture the usual graphs and build the kernels now, so that no reply waits for them."""
        if not self.has_graphs:
            return
        shapes = [Shape(rows, rows, 0, 0, 1, True, is_fp8) for rows in range(1, sequences + 1)]
        padded = {self._padded(one, is_long) for one in shapes for is_long in (False, True)}
        has_prompts = not self.layout.has_opaque_states
        for rows in range(2, most_rows + 1) if has_prompts else ():
            padded.add(self._padded(Shape(rows, 0, 1, 1, 1, False, is_fp8), is_long=False))
        for some in shapes if has_prompts and most_rows >= FULL_PASS_ROWS else ():
            beside_replies = Shape(FULL_PASS_ROWS, some.rows - 1, 1, some.rows, 1, False, is_fp8)
            padded.add(self._padded(beside_replies, is_long=False))
        # The largest comes first, and the others then fit in its memory.
        for shape in sorted(padded, reverse=True):
            self._runner.run(
                flattened([], shape), shape, 0, [], None, _has_graph(shape), is_expected=True
            )

    def distrusts(self, kind: Hashable) -> bool:
        return not self._verdicts.get(kind, True)

    def goes_on_from(self, kind: Hashable, model: Any, inputs: dict[str, Any], length: int) -> bool:
        """Whether the cache and the positions are all that is left of this `kind` of media.

        `inputs` are for the model's next token, after `length` in the first row. Copies of them
        are tried, once.
        """
        name, cache = cache_in(inputs)
        if inputs.get("position_ids") is None or not can_copy(self.layout, cache, length):
            return False

        def trial() -> bool:
            kv_cache = KVCache(self.layout, CacheSettings(reuses=False))
            table = kv_cache.open([], None)
            if table is None or not kv_cache.extend(table, length + 1):
                return False
            copy_in(kv_cache, table, Prefilled(copy.deepcopy(cache), 0, 0), length)
            token, position = inputs["input_ids"][0].tolist(), last_positions(inputs)[:1]
            found = self.run(kv_cache, [Span(table, length, token, positions=position)])
            expected = model(**inputs | {name: copy.deepcopy(cache), "return_dict": True}).logits
            return logits_agree(found[0], expected[0, -1].float(), self.layout.dtype)

        if kind not in self._verdicts:
            self._verdicts[kind] = passes(trial)
        return self._verdicts[kind]

    def _padded(self, shape: Shape, is_long: bool) -> Shape:
        """On a GPU, one of the few shapes that kernels are built and graphs are captured for."""
        shape = shape._replace(is_recurrent=bool(self.layout.recurrent))
        if self.layout.device.type != "cuda":
            return shape
        rows = shape.rows
        if not shape.picks:
            shape = shape._replace(rows=_bucket(rows), alone=_bucket(rows))
        elif rows > _MOST_GRAPH_ROWS:
            shape = shape._replace(rows=rows + -rows % _ROWS_STEP)
            if shape.rows == FULL_PASS_ROWS and shape.tiles <= _FULL_PASS_TILES:
                most = min(_room_for(shape.alone, shape.picks), shape.rows)
                shape = shape._replace(alone=most, tiles=_FULL_PASS_TILES, picks=most)
        else:
            rows = _bucket(max(rows, _FEWEST_PROMPT_ROWS))
            most = min(_room_for(shape.alone, shape.picks, shape.tiles), rows)
            tiles = min(most, rows // 2)
            shape = shape._replace(rows=rows, alone=most, tiles=tiles, picks=most, apart=False)
        programs = 1 << (shape.alone * self._kv_heads - 1).bit_length()
        # Up to a few waves of programs, halves even out the last one.
        splits = max(_PROGRAMS // programs, 2 if programs <= 2 * _PROGRAMS else 1)
        splits = min(splits, _MOST_SPLITS if is_long else _SHORT_SPLITS)
        return shape._replace(splits=splits, is_exact=is_exact())


def _has_graph(shape: Shape) -> bool:
    is_full = (shape.rows, shape.tiles) == (FULL_PASS_ROWS, _FULL_PASS_TILES)
    return is_full or shape.rows <= _MOST_GRAPH_ROWS


def _room_for(*counts: int) -> int:
    room = _FEWEST_PROMPT_ROWS
    while room < max(counts):
        room *= 4
    return room


def _bucket(count: int) -> int:
    """A power of two, or from 96 on, three quarters of one."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 64 < count <= power * 3 // 4 else power


def cache_in(values: Any) -> tuple[str, Any]:
    """Its name among a model's inputs or outputs depends on the version of transformers."""
    return next(((name, one) for name, one in values.items() if isinstance(one, Cache)), ("", None))


def last_positions(inputs: dict[str, Any]) -> list[int]:
    """For each row. A vision model has several for each token, which agree for text."""
    positions = inputs["position_ids"]
    rows = positions[-1] if positions.ndim == 3 else positions
    return rows[:, -1].expand(len(inputs["input_ids"])).tolist()
