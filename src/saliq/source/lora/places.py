"""Finding, for every tensor of an adapter, what it changes in a model's checkpoint."""

import re
from collections import defaultdict
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from saliq.checkpoint.weights import Weights
from saliq.core.errors import ModelError
from saliq.hf.origins import LoadingRules, Origin
from saliq.hf.skeleton import tied_names
from saliq.source.lora.merging import Change, Delta, ExpertLowRank, LowRank, NewRows, Shift
from saliq.source.lora.settings import AdapterSettings

_PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(\.(?!weight|bias)\w+)?(\.weight|(?P<bias>\.bias))?"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"

Parts = dict[str, str]  # keys in the adapter, by their role in one module


class ChangeFinder:
    """`changes` are by key in the checkpoint. A tensor that it lacks goes by its name."""

    def __init__(
        self, model: PreTrainedModel, base: Weights, adapter: Weights, settings: AdapterSettings
    ) -> None:
        self._model, self._base, self._adapter, self._settings = model, base, adapter, settings
        self._rules = LoadingRules(model)
        self._expected = model.state_dict()
        self._ties = tied_names(model)
        self._origins = {
            name: origin
            for origin in self._rules.origins(base.tensors)
            for name in origin.shapes(base.tensors, model)
        }
        self.changes: dict[str, Change] = {}
        whole, modules = self._sorted_keys()
        # Replacements first, as factors are added to them. A tensor's own wins over a tied one.
        for adapter_name, key in whole.items():
            if settings.keeps_ties or not settings.is_copied(adapter_name):
                for tied in self._tied_to(adapter_name):
                    self._replace(tied, key)
        for adapter_name, key in whole.items():
            self._replace(adapter_name, key)
        for module, parts in modules.items():
            self._place_module(module, parts)
            if parts:
                raise self._refusal(min(parts.values()), f"has no part in its {settings.path.name}")
        self._share_token_rows()

    def _refusal(self, key: str, problem: str) -> ModelError:
        return ModelError(f"The tensor {key} in the adapter {self._adapter.folder} {problem}.")

    def _sorted_keys(self) -> tuple[dict[str, str], dict[str, Parts]]:
        whole: dict[str, str] = {}
        modules: dict[str, Parts] = defaultdict(dict)
        for key in sorted(self._adapter.tensors):
            adapter_name = key.removeprefix(_PREFIX)
            if match := _PART.fullmatch(adapter_name):
                table = modules[match["module"]]
                entry = match["part"].replace("embedding_", "") + (match["bias"] or "")
            else:
                table, entry = whole, _WRAPPERS.sub("", adapter_name)
            if table.setdefault(entry, key) != key:
                raise self._refusal(key, f"has the same place as {table[entry]}")
        return whole, modules

    def _name(self, adapter_name: str) -> str | None:
        """An adapter spells names as the transformers did that it was trained with."""
        if adapter_name in self._expected:
            return adapter_name
        name, converter = self._rules.destination(adapter_name)
        return name if name in self._expected and converter is None else None

    def _tied_to(self, adapter_name: str) -> list[str]:
        name = self._name(adapter_name)
        return [tied for tied in self._ties.get(name or "", ()) if tied != name]

    def _module(self, adapter_name: str) -> nn.Module | None:
        name = self._name(adapter_name)
        return None if name is None else self._model.get_submodule(name.rpartition(".")[0])

    def key_of(self, name: str) -> str:
        return self._origins[name].keys[0] if name in self._origins else name

    def _locate(self, adapter_name: str, wanted_by: str) -> str:
        name = self._name(adapter_name)
        if name is None and adapter_name in self._base.tensors:
            return adapter_name
        if name is None:
            problem = f"is for {adapter_name}, which {self._base.folder} does not store"
            raise self._refusal(wanted_by, problem)
        if name in self._origins and self._origins[name].converter is not None:
            raise self._refusal(wanted_by, f"is for {name}, which is stored merged or reordered")
        return self.key_of(name)

    def change_of(self, key: str) -> Change:
        """What is planned for `key` so far."""
        if key in self.changes:
            return self.changes[key]
        stored = self._base.tensors
        candidates = [key, *(self.key_of(tied) for tied in self._tied_to(key))]
        if original := next((other for other in candidates if other in stored), None):
            return Change(stored[original], original)
        like = max(stored.values(), key=lambda info: info.count)  # A new head gets its type.
        return Change(replace(like, shape=tuple(self._expected[key].shape)), None)

    def _replace(self, adapter_name: str, source: str) -> None:
        key = self._locate(adapter_name, source)
        change, found = self.change_of(key), self._adapter.tensors[source]
        tables = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        is_table = any(
            table is not None and table is self._module(adapter_name) for table in tables
        )
        # The vocabulary may have grown.
        self._check_shape(
            source, (*found.shape[:1], *change.info.shape[1:]) if is_table else change.info.shape
        )
        info = replace(found, dtype=change.info.dtype)
        self.changes[key] = replace(change, info=info, replacement=source)

    def _add_delta(self, key: str, delta: Delta, wanted_by: str) -> None:
        change = self.change_of(key)
        if change.original is None and change.replacement is None:
            raise self._refusal(wanted_by, f"changes {key}, which neither it nor the model holds")
        self.changes[key] = replace(change, deltas=(*change.deltas, delta))

    def _check_shape(self, key: str, *allowed: tuple[int, ...]) -> None:
        if (shape := self._adapter.tensors[key].shape) not in allowed:
            raise self._refusal(
                key,
                f"has the shape {list(shape)}, but the model and {self._settings.path.name} "
                f"call for {list(allowed[0])}",
            )

    def _take(self, parts: Parts, role: str, module: str) -> str:
        if role not in parts:
            raise ModelError(
                f"{role} of {module} is missing from the adapter {self._adapter.folder}."
            )
        return parts.pop(role)

    def _place_module(self, wrapped: str, parts: Parts) -> None:
        """Takes from `parts` what it has placed."""
        module = _WRAPPERS.sub("", wrapped)
        if _TOKEN_ROWS in parts:
            self._place_token_rows(module, parts.pop(_TOKEN_ROWS))
            return
        a, b = self._take(parts, "lora_A", module), self._take(parts, "lora_B", module)
        parameter = self._parameter(module, wrapped.count(".base_layer"))
        target = module if parameter is None else parameter
        name = self._name(target)
        if parameter is not None and name is not None and self._expected[name].ndim == 3:
            self._place_experts(name, a, b, target)
            return
        magnitude = (
            self._take(parts, "lora_magnitude_vector", module) if self._settings.is_dora else None
        )
        outputs = self._place_weight(parameter or f"{module}.weight", a, b, magnitude, target)
        if (bias := parts.pop("lora_B.bias", None)) is not None:
            self._check_shape(bias, (outputs,))
            shift = Shift(bias, self._settings.scale(target))
            self._add_delta(self._locate(f"{module}.bias", bias), shift, bias)

    def _parameter(self, module: str, depth: int) -> str | None:
        """peft wraps a module once for each parameter that it targets, the first innermost."""
        try:
            owner = self._model.get_submodule(module)
        except AttributeError:
            return None
        names = [name for name, _ in owner.named_parameters(module, recurse=False)]
        targeted = [name for name in names if self._settings.targets_parameter(name)]
        return targeted[-1 - depth] if depth < len(targeted) else None

    def _place_weight(
        self, adapter_name: str, a: str, b: str, magnitude: str | None, target: str
    ) -> int:
        """Returns the number of outputs."""
        key, rank = self._locate(adapter_name, a), self._settings.rank(target)
        shape = self.change_of(key).info.shape
        if len(shape) < 2:
            raise self._refusal(a, f"is for {adapter_name}, which is not a matrix")
        is_transposed = isinstance(self._module(adapter_name), Conv1D | nn.Embedding)
        outputs, *inputs = reversed(shape) if is_transposed else shape
        kernel = (1,) * (len(inputs) - 1)
        self._check_shape(a, (rank, *inputs))
        self._check_shape(b, (outputs, rank, *kernel))
        if magnitude is not None:
            self._check_shape(magnitude, (outputs,), (1, outputs, *kernel))
        self._add_delta(
            key, LowRank(a, b, self._settings.scale(target), is_transposed, magnitude), a
        )
        return outputs

    def _place_experts(self, name: str, a: str, b: str, target: str) -> None:
        count, rows, columns = self._expected[name].shape
        is_stack_transposed = getattr(self._module(name), "is_transposed", False)
        is_transposed = not self._settings.experts_follow_storage(is_stack_transposed)
        if rows != columns:
            is_transposed = self._adapter.tensors[a].shape[-1:] == (rows,)
        width = count * self._settings.rank(target)
        self._check_shape(a, (width, rows if is_transposed else columns))
        self._check_shape(b, (columns if is_transposed else rows, width))
        delta = ExpertLowRank(a, b, self._settings.scale(target), count, is_transposed)
        for key, part in self._as_stored(delta, self._origins[name]).items():
            self._add_delta(key, part, a)

    def _as_stored(self, delta: ExpertLowRank, origin: Origin) -> dict[str, ExpertLowRank]:
        first, shape = origin.keys[0], tuple(self._expected[origin.name].shape)
        stored_shape = self._base.tensors[first].shape
        if origin.converter is None:
            return {first: delta}
        if (is_turned := origin.transposes(stored_shape, shape)) is not None:
            return {first: replace(delta, is_transposed=delta.is_transposed != is_turned)}
        height = shape[1] * delta.count // len(origin.keys)
        if not origin.is_stacked or stored_shape != (height, shape[2]):
            raise self._refusal(delta.a, f"is for {origin.name}, which is stored reordered")
        # Keys go by projection, then by expert.
        deltas = {}
        for index, key in enumerate(origin.keys):
            part, expert = divmod(index, delta.count)
            deltas[key] = replace(delta, expert=expert, rows=(part * height, (part + 1) * height))
        return deltas

    def _place_token_rows(self, module: str, source: str) -> None:
        key = self._locate(f"{module}.weight", source)
        rows, *rest = self.change_of(key).info.shape
        indices = self._settings.token_indices(module, rows)
        self._check_shape(source, (len(indices), *rest))
        self._add_delta(key, NewRows(source, indices), source)

    def _share_token_rows(self) -> None:
        """peft stores the rows of tied tables once."""
        for key, change in list(self.changes.items()):
            rows = [delta for delta in change.deltas if isinstance(delta, NewRows)]
            for tied in map(self.key_of, self._tied_to(key) if rows else ()):
                other = self.change_of(tied)
                if not any(isinstance(delta, NewRows) for delta in other.deltas):
                    self.changes[tied] = replace(other, deltas=(*rows, *other.deltas))
