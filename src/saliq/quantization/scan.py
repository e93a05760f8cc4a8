"""One pass over the source before the long work: a fingerprint, and a search for bad values."""

import itertools
import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from saliq.checkpoint.weights import Weights
from saliq.core.errors import ModelError
from saliq.hf.skeleton import Block
from saliq.source.model import Source

FLOAT16_MAX = torch.finfo(torch.float16).max
_MOST_THREADS = 8
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 8 << 20, 256 << 20


@dataclass(frozen=True)
class Scan:
    stamp: str  # of the files' sizes and times: while it holds, the scan need not be repeated
    fingerprint: str  # of the tensors' names and contents, however they are sharded
    oversized: list[str]  # keys of tensors with values past float16's range
    redundant: list[str]  # keys of second copies of tied tensors


def file_stamp(weights: Weights) -> str:
    stats = [] if weights.remote else [(file.name, file.stat()) for file in weights.files]
    facts: list[object] = [(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for n, s in stats]
    facts += weights.remote.etags if weights.remote else []
    own = weights.tensors.keys() - weights.drafts.places.keys()
    shapes = sorted((key, weights.tensors[key].shape) for key in own)  # Padding.
    return xxhash.xxh3_128_hexdigest(repr((facts, shapes)).encode())


def _batches(weights: Weights, keys: Collection[str]) -> Iterator[list[str]]:
    """Opening a file is slow, so keys go together, in no more memory than the largest needs."""
    tensors = weights.tensors
    largest = max(info.bytes for info in tensors.values())
    limit = min(max(_LEAST_BATCH_BYTES, largest), _MOST_BATCH_BYTES)
    batch: list[str] = []
    size = 0
    for key in sorted(keys, key=lambda key: tensors[key].file):
        if batch and size + tensors[key].bytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(key)
        size += tensors[key].bytes
    yield batch


def _digest(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _peak(tensor: Tensor) -> float:
    if not (tensor.numel() and tensor.is_floating_point()):
        return 0.0
    values = tensor.float() if tensor.itemsize == 1 else tensor
    return float(torch.stack(values.aminmax()).abs().max())


def _threads(weights: Weights, batches: list[list[str]], room: int) -> int:
    """As many as fit in `room` bytes, should the largest batches be read together."""
    sizes = sorted(sum(weights.tensors[key].bytes for key in keys) for keys in batches)
    totals = itertools.accumulate(reversed(sizes[-_MOST_THREADS:]))
    return max(1, min(torch.get_num_threads(), sum(total <= room for total in totals)))


def _examine(source: Source, keys: Collection[str], room: int) -> tuple[dict[str, str], list[str]]:
    """Their digests, and those that are past float16's range."""
    weights = source.unrotated  # The recipe settles the rotation, which is dear to repeat.
    loaded, parameters = source.stored_keys(source.origins), source.stored_keys(source.ties)
    digests: dict[str, str] = {}
    oversized = []

    def examine(batch: list[str]) -> None:
        for key, tensor in weights.read(batch).items():
            digests[key] = _digest(tensor)
            peak = _peak(tensor) if key in loaded else 0.0
            # Masks and other buffers may rightly hold infinities.
            if math.isnan(peak) or (math.isinf(peak) and key in parameters):
                raise ModelError(
                    f"The tensor {key} in {weights.tensors[key].file} holds "
                    f"{'NaN' if math.isnan(peak) else 'infinite'} values, so the model is damaged."
                )
            if peak > FLOAT16_MAX and key in parameters:
                oversized.append(key)

    batches = list(_batches(weights, keys))
    pool = ThreadPoolExecutor(_threads(weights, batches, room))
    try:
        list(pool.map(examine, batches))
    finally:
        pool.shutdown(cancel_futures=True)
    return digests, sorted(oversized)


def scan(source: Source, room: int) -> Scan:
    """Of a remote source, only what is outside the blocks is read. `check_block` does the rest."""
    weights = source.checkpoint
    stamp = file_stamp(weights)
    keys = source.stored_keys(source.outer_names()) if weights.remote else weights.tensors
    digests, oversized = _examine(source, keys, room)
    redundant = set()
    for name in source.outer_names():
        key, first = (source.origins[n].keys[0] for n in (name, source.ties.get(name, [name])[0]))
        if key != first and digests[key] == digests.get(first):
            redundant.add(key)
    # Drafts are only copied at the end, so no finished block depends on them.
    own = {key: digests[key] for key in sorted(digests.keys() - weights.drafts.places.keys())}
    content = xxhash.xxh3_128_hexdigest(repr(own).encode())
    return Scan(stamp, stamp if weights.remote else content, oversized, sorted(redundant))


def check_block(source: Source, block: Block, packed: Collection[str]) -> None:
    """`packed` are the names of the weights that the plan has packed."""
    names = source.block_names(block).values()
    _, oversized = _examine(source, source.stored_keys(names), room=0)
    if found := source.stored_keys(set(names).intersection(packed)).intersection(oversized):
        raise ModelError(
            f"{min(found)} holds values past float16's range, so it cannot be packed. "
            "Start again with --skip for that layer."
        )
