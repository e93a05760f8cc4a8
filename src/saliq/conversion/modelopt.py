"""ModelOpt's NVFP4, seen as compressed-tensors: other names, and global scales that multiply."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.formats.cache_scales import scale_keys
from saliq.formats.fp4 import GLOBAL_PART, INPUT_GLOBAL_PART
from saliq.formats.vllm_names import leaf

_PARTS = {
    "weight": "weight_packed",
    "weight_scale_2": GLOBAL_PART,
    "input_scale": INPUT_GLOBAL_PART,
}

logger = logging.getLogger("saliq")


class ModelOptWeights(View):
    def __init__(self, base: Weights, has_inputs: bool) -> None:
        super().__init__(base)
        self._stored: dict[str, str] = {}
        for key, info in base.tensors.items():
            layer, _, part = key.rpartition(".")
            codes = base.tensors.get(f"{layer}.weight")
            if part in _PARTS and codes is not None and codes.dtype == torch.uint8:
                del self.tensors[key]
                if has_inputs or part != "input_scale":
                    self._stored[name := f"{layer}.{_PARTS[part]}"] = key
                    self.tensors[name] = info
        if cached := scale_keys(self.tensors):
            logger.warning("ModelOpt's FP8 cache is left out: keys and values stay unrounded.")
            for key in cached:
                del self.tensors[key]

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys = {name: self._stored.get(name, name) for name in names}
        stored = self.base.read(keys.values())
        tensors = {name: stored[key] for name, key in keys.items()}
        for name in tensors.keys() & self._stored.keys():
            if leaf(name) != _PARTS["weight"]:
                tensors[name] = 1 / tensors[name].float()
        return tensors
