"""A peft adapter's config: what a merge needs of it, and what cannot be merged."""

import math
import re
from pathlib import Path
from typing import Any

from saliq.core.errors import ModelError
from saliq.core.files import read_json

# peft names its variants `use_...` and `..._config`. Any other that is set may change the sum.
_UNDERSTOOD_VARIANTS = (
    *("use_rslora", "use_dora", "runtime_config", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
)
_OTHER_VARIANTS = ("alora_invocation_tokens", "layer_replication")
# The others move part of the model's own weights into the adapter.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TURNED_EXPERTS_SINCE = (0, 19, 1)


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1 << 63


class AdapterSettings:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored = read_json(path)
        self._refuse_other_methods()
        self.task = self._typed("task_type", str)
        self.is_dora = self._typed("use_dora", bool)
        self.keeps_ties = self._typed("ensure_weight_tying", bool)
        self._is_rank_stabilized = self._typed("use_rslora", bool)
        self._ranks = self._by_pattern("r", "rank_pattern", _is_rank, "a positive whole number")
        self._alphas = self._by_pattern("lora_alpha", "alpha_pattern", _is_alpha, "a number")
        self._copied_modules = self._names("modules_to_save")
        self._parameters = self._names("target_parameters")

    def _invalid(self, name: str, wanted: str, value: object) -> ModelError:
        return ModelError(f"`{name}` in {self.path} must be {wanted}, not {value!r:.80}.")

    def _refuse_other_methods(self) -> None:
        advice = "Merge it with peft, and quantize the merged model."
        if (method := self._stored.get("peft_type")) != "LORA":
            raise ModelError(f"{self.path} has the peft_type {method!r}, not 'LORA'. {advice}")
        for name, value in self._stored.items():
            is_variant = name.startswith("use_") or name.endswith("_config")
            if (
                value
                and name not in _UNDERSTOOD_VARIANTS
                and (is_variant or name in _OTHER_VARIANTS)
            ):
                raise ModelError(f"{self.path} sets `{name}`, which saliq cannot merge.")
        start = self._stored.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            raise ModelError(
                f"{self.path} sets `init_lora_weights` to {start!r}, so the adapter fits a "
                f"modified copy of its model. {advice}"
            )

    def _typed(self, name: str, kind: type) -> Any:
        value = self._stored.get(name)
        if value is not None and not isinstance(value, kind):
            wanted = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
            raise self._invalid(name, wanted[kind], value)
        return value or kind()

    def _names(self, name: str) -> list[str]:
        names = self._typed(name, list)
        if not all(isinstance(item, str) for item in names):
            raise self._invalid(name, "a list of names", names)
        return names

    def _by_pattern(
        self, name: str, patterns: str, is_valid: Any, wanted: str
    ) -> list[tuple[re.Pattern[str], Any]]:
        """The first pattern to match a module gives its value, and the last matches all."""
        # peft assumes 8 for a missing one, but always writes both: a guess could only mislead.
        entries = [(patterns, key, value) for key, value in self._typed(patterns, dict).items()]
        compiled = []
        for setting, pattern, value in [*entries, (name, "(?s:.*)", self._stored.get(name))]:
            if not is_valid(value):
                raise self._invalid(setting, wanted, value)
            try:
                compiled.append((re.compile(rf"(.*\.)?({pattern})"), value))
            except (re.error, OverflowError, RecursionError) as error:
                raise self._invalid(setting, "keyed by regular expressions", pattern) from error
        return compiled

    def arithmetic(self) -> list[object]:
        """The settings that decide what given tensors add up to."""
        names = ("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")
        return [self._stored.get(name) for name in names]

    def rank(self, target: str) -> int:
        return next(rank for pattern, rank in self._ranks if pattern.fullmatch(target))

    def scale(self, target: str) -> float:
        alpha = next(alpha for pattern, alpha in self._alphas if pattern.fullmatch(target))
        rank = self.rank(target)
        return alpha / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    def is_copied(self, name: str) -> bool:
        """Whether a tensor was trained in a copy of its module, apart from any tied to it."""
        return any(f"{module}." in name for module in self._copied_modules)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    def token_indices(self, module: str, rows: int) -> tuple[int, ...]:
        name = "trainable_token_indices"
        indices = self._stored.get(name)
        if isinstance(indices, dict):
            indices = next((found for end, found in indices.items() if module.endswith(end)), None)
        if not isinstance(indices, list) or not all(
            type(i) is int and 0 <= i < rows for i in indices
        ):
            raise self._invalid(name, f"a list of the {rows} rows of {module}", indices)
        return tuple(indices)

    def experts_follow_storage(self, is_transposed: bool) -> bool:
        """Whether `B A` has the orientation of an expert in its stack. peft has changed this."""
        numbers = re.findall(r"\d{1,6}", str(self._stored.get("peft_version")))
        version = tuple(map(int, numbers[:3]))
        if version >= _TURNED_EXPERTS_SINCE:
            return not is_transposed
        return version == (0, 19, 0) and is_transposed
