"""Running a model twice on one prompt, but its tower only once, and then letting go of the pixels.

Each run is a coroutine that stays parked inside the model's `forward` until the job ends, and
keeps alive whatever that call was given.
"""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from saliq.core.errors import ModelError, first_line
from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.hf.skeleton import language_part, tower_of

# transformers' name for "the tower and the projector", in every model that has them.
_METHODS = ("get_image_features", "get_video_features")
_TOWER_STATES = ("last_hidden_state", "hidden_states", "attentions")

# Each coroutine has a context of its own.
_current: ContextVar["_Run | None"] = ContextVar("run", default=None)


class _Run:
    def __init__(self, inputs: dict[str, Any], features: list[Any]) -> None:
        # Tensors of its own, which can be emptied while another run still needs the pixels.
        self.inputs = tree_map_only(Tensor, Tensor.detach, inputs)
        self._features = features
        self._calls = 0

    def features(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._calls == len(self._features):
            _current.set(None)  # One such method may call another.
            self._features.append(_without_tower_states(method(*args, **kwargs)))
            _current.set(self)
        given = {id(leaf) for leaf in tree_leaves((args, kwargs))}
        for tensor in tree_leaves([v for name, v in self.inputs.items() if "pixel" in name]):
            if id(tensor) in given and tensor.is_floating_point():
                # Should a model read them again, the run fails instead of going quietly wrong.
                tensor.data = tensor.new_full((), math.nan).expand(tensor.shape)
        self._calls += 1
        return self._features[self._calls - 1]


def _without_tower_states(output: Any) -> Any:
    if not isinstance(output, ModelOutput) or getattr(output, "pooler_output", None) is None:
        return output
    for name in _TOWER_STATES:
        if name in output:
            output[name] = None
    return output


def _shared(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = _current.get()
    return method(*args, **kwargs) if run is None else run.features(method, *args, **kwargs)


def tower_modules(model: Any, block: nn.Module) -> list[nn.Module]:
    """All of `model`'s vision tower, if it has one beside the language model that holds `block`.

    Parts that only make speech are counted in, as no block needs them either.
    """
    others = [tower_of(model), *(() if language_part(model) is model else model.children())]
    trees = [list(other.modules()) for other in others if isinstance(other, nn.Module)]
    return [module for tree in trees if block not in tree for module in tree]


class SharedRuns:
    """Each of `runs` calls runs `model` on what `read_inputs` gives. The first call reads it.

    Unless it `shares_features`, each goes through the tower itself.
    """

    def __init__(
        self,
        model: nn.Module,
        read_inputs: Callable[[], dict[str, Any]],
        runs: int,
        shares_features: bool = True,
    ) -> None:
        for module in model.modules():
            for name in _METHODS:
                if hasattr(type(module), name) and name not in vars(module):
                    vars(module)[name] = functools.partial(_shared, getattr(module, name))
        self._model = model
        self._read_inputs = read_inputs
        self._runs, self._shares_features = runs, shares_features
        self._waiting: list[_Run] = []

    def _prepare(self) -> list[_Run]:
        inputs = self._read_inputs()
        features: list[Any] = []
        return [_Run(inputs, features if self._shares_features else []) for _ in range(self._runs)]

    def __call__(self) -> Any:
        self._waiting = self._waiting or self._prepare()
        run = self._waiting.pop()
        _current.set(run)
        try:
            return self._model(**run.inputs)
        except ValueError as error:  # As when the processor counts other tokens than the tower.
            raise ModelError(
                f"The model rejects what its processor made of a picture: {first_line(error)}"
            ) from error
        finally:
            _current.set(None)
