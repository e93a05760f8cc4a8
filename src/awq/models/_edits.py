"""What a script has changed in a model's configurations, to be carried into the saved files."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PretrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME

from awq._arguments import logger
from saliq.core.files import read_json
from saliq.formats.quant_config import ENTRY_KEY

# They describe the tensors, which no edit changes.
_FACTS = ("quant_method", "bits", "group_size", "zero_point", "version")
_FLOATS = "modules_to_not_convert"
_BOOKKEEPING = ("_name_or_path", "transformers_version", "_from_model_config", "_is_quantized")


def _values(config: Any) -> dict[str, Any]:
    """A snapshot, in JSON's types."""
    return json.loads(json.dumps(config.to_dict(), default=str))


def _changes(before: dict[str, Any], config: Any) -> dict[tuple[str, ...], Any]:
    """New values, by their path through the configuration and those nested in it."""
    found: dict[tuple[str, ...], Any] = {}
    for name, value in _values(config).items():
        if isinstance(inner := vars(config).get(name), PretrainedConfig) and name in before:
            found |= {(name, *path): new for path, new in _changes(before[name], inner).items()}
        elif name not in _BOOKKEEPING and value != before.get(name):
            found[(name,)] = value
    return found


class Edits:
    """Follows one configuration through the objects that stand for it in turn."""

    def __init__(self, config: Any) -> None:
        self._earlier: dict[tuple[str, ...], Any] = {}
        self.config, self._before = config, _values(config)

    @property
    def made(self) -> dict[tuple[str, ...], Any]:
        return self._earlier | _changes(self._before, self.config)

    def follow(self, config: Any) -> None:
        """From now on `config` is the one, and it is given the edits so far."""
        self._earlier = self.made
        for (*path, name), value in self._earlier.items():
            holder = config
            for step in path:
                holder = getattr(holder, step)
            if name != ENTRY_KEY:
                setattr(holder, name, value)
        self.config, self._before = config, _values(config)

    def applied_to(self, stored: dict[str, Any]) -> dict[str, Any]:
        for (*path, name), value in self.made.items():
            holder = stored
            for step in path:
                holder = holder.setdefault(step, {})
            holder[name] = _true_entry(holder.get(name), value) if name == ENTRY_KEY else value
        return stored


def _true_entry(stored: dict[str, Any] | None, edited: Any) -> dict[str, Any] | None:
    if stored is None or not isinstance(edited, dict):
        return stored
    edited = edited | {
        "version": edited.get("version") or edited.get("format") or stored["version"]
    }
    wrong = [k for k in _FACTS if str(edited.get(k, stored[k])).lower() != str(stored[k]).lower()]
    if wrong:
        logger.warning(
            "The edited quantization_config contradicts the weights, so its %s stays as it was.",
            ", ".join(wrong),
        )
    entry = edited | {name: stored[name] for name in _FACTS}
    entry[_FLOATS] = sorted({*(stored.get(_FLOATS) or ()), *(edited.get(_FLOATS) or ())}) or None
    return entry | ({"format": stored["version"]} if "format" in entry else {})


def read_generation_config(folder: Path, config: PretrainedConfig) -> GenerationConfig:
    if (file := folder / GENERATION_CONFIG_NAME).is_file():
        return GenerationConfig.from_dict(read_json(file))
    return GenerationConfig.from_model_config(config)
