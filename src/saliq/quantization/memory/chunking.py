"""How a run's work is cut up, and where it is kept meanwhile."""

from dataclasses import dataclass, replace

import torch

from saliq.core.files import format_bytes
from saliq.hf.experts import Experts

LEAST_SOLVER_BYTES = 8 << 20
# Float32 copies of the outputs being rounded that are alive at once.
ROUNDING_COPIES = 5
# The same of bands of gradients' moments, while they are tried on held-out tokens.
TRYING_COPIES = 8
_OUTPUT_UNIT = 64
_MOST_EXPERTS = 128


def expert_bytes(layout: Experts) -> int:
    """What solving one expert takes: copies of its moments, and of its weight."""
    return max(4 * i * (3 * i + 8 * o) for o, i in map(layout.shape, layout.stacks))


@dataclass(frozen=True)
class Chunking:
    """Only the first two can change a result, and only in its last bits."""

    batch_tokens: int
    solver_bytes: int
    # Whether batches wait inside a block. Otherwise they run its start again for every group.
    waits_in_block: bool = True
    # Whether to read ahead, write behind, and keep solved experts as floats.
    overlaps_io: bool = True
    # Whether what one block frees stays with the process. Getting it back takes a quarter longer.
    keeps_heap: bool = False
    shelf_room: int = 0  # on a GPU, for what the Fisher pass would else put on the disk
    # The rest is for batches that wait outside. What has no room goes to the disk.
    keeps_routed: bool = True  # whether the inputs of experts are gathered on the device
    device_room: int = 0
    host_room: int = 0
    idle_room: int = 0  # on the host, for what the model holds on to but no block is given

    @classmethod
    def fastest(cls, device: torch.device) -> "Chunking":
        return cls(8192, 8 << 30) if device.type == "cuda" else cls(2048, 512 << 20)

    def shared(self, tokens: int, row_tokens: int, ranks: int) -> "Chunking":
        """With a batch for each of the `ranks`, if there are rows enough."""
        if ranks == 1 or not tokens:
            return self
        rows = max(1, tokens // ranks // row_tokens)
        return replace(self, batch_tokens=min(self.batch_tokens, rows * row_tokens))

    def described(self) -> str:
        manner = "" if self.waits_in_block else ", one at a time"
        return (
            f"with batches of {self.batch_tokens} tokens{manner}, and "
            f"{format_bytes(self.solver_bytes)} for the solver"
        )

    def outputs_at_once(self, inputs: int, outputs: int) -> int:
        chunks = -(-4 * ROUNDING_COPIES * inputs * outputs // self.solver_bytes)
        return min(outputs, -(-outputs // (chunks * _OUTPUT_UNIT)) * _OUTPUT_UNIT)

    @property
    def gradient_tokens(self) -> int:
        """Of a batch that goes backwards, and so keeps more of each token."""
        return self.batch_tokens // 2

    def experts_at_once(self, layout: Experts) -> int:
        return min(max(1, self.solver_bytes // expert_bytes(layout)), layout.count, _MOST_EXPERTS)

    def shrunk(self, row_tokens: int, must_wait_in_block: bool) -> "Chunking | None":
        """What to try after memory ran out: first all that leaves the result as it would be."""
        frugal = replace(
            self,
            waits_in_block=must_wait_in_block,
            overlaps_io=False,
            keeps_heap=False,
            shelf_room=0,
            keeps_routed=False,
            device_room=0,
            host_room=self.host_room + self.idle_room,
            idle_room=0,
        )
        if frugal != self:
            return frugal
        smaller = replace(
            self,
            batch_tokens=max(self.batch_tokens // 2, min(row_tokens, self.batch_tokens)),
            solver_bytes=max(self.solver_bytes // 4, LEAST_SOLVER_BYTES),
            host_room=self.host_room // 2,
        )
        is_smaller = smaller.batch_tokens < self.batch_tokens
        return smaller if is_smaller or smaller.solver_bytes < self.solver_bytes else None
