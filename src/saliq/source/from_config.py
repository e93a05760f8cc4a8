"""A model that is known by its config alone, so that it can be planned for before it is fetched."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import Weights
from saliq.core.errors import ModelError
from saliq.hf.config import read_config
from saliq.hf.skeleton import build_skeleton


class UnfetchedWeights(Weights):
    """The tensors that the model's class has, in the config's dtype."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        config = read_config(folder, trust_remote_code)
        dtype: Any = config.dtype or config.get_text_config().dtype or torch.float32
        model = build_skeleton(config, trust_remote_code)
        self.folder = folder
        self.tensors = {
            name: TensorInfo(tuple(t.shape), dtype if t.is_floating_point() else t.dtype, folder)
            for name, t in model.state_dict().items()
            if name not in model.all_tied_weights_keys
        }

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        if name := next(iter(names), None):
            raise ModelError(f"{self.folder} has no weights, and {name} is needed.")
        return {}
