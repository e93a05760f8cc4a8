"""Which module of a model a name in its checkpoint stands for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from transformers import PreTrainedModel

from saliq.hf.experts import DOWN, Experts, is_experts
from saliq.hf.model_quirks import may_be_unexpected
from saliq.hf.origins import LoadingRules

_EXPERT_NAME = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<projection>\w+)")


@dataclass(frozen=True)
class ExpertPlace:
    module: str
    index: int
    role: str  # `down_proj`, or one of `Experts.parts`


def locate_modules(model: PreTrainedModel, stored_names: Iterable[str]) -> dict[str, str | None]:
    """Each stored module's name in `model`, or `None` if it has no module of its own.

    Names that the model ignores on purpose, such as a draft head's, are left out.
    """
    rules = LoadingRules(model)
    modules = {f"{name}.weight": name for name, _ in model.named_modules()}
    located: dict[str, str | None] = {}
    for name in sorted(stored_names):
        keys = rules.renamed(f"{name}.weight", modules)
        module = next((modules[key] for key in keys if key in modules), None)
        if module is not None or not may_be_unexpected(model, keys[0]):
            located[name] = module
    return located


def locate_experts(model: PreTrainedModel, stored_names: Iterable[str]) -> dict[str, ExpertPlace]:
    """Those of `stored_names`, `<module>.<index>.<projection>`, that belong to fused experts."""
    rules = LoadingRules(model)
    stacks = {
        f"{name}.{stack}": (name, list(parts))
        for name, module in model.named_modules()
        if is_experts(module)
        for stack, parts in Experts.of(module).stacks.items()
    }

    def find(stored_module: str, projection: str) -> tuple[str, str] | None:
        stack, position = rules.converted(f"{stored_module}.0.{projection}.weight", stacks)
        if stack in stacks and position is not None:
            return stacks[stack][0], stacks[stack][1][position]
        # No rule knows these experts one by one: their source was stored fused.
        key = f"{stored_module}.{DOWN}"
        candidates = [rules.converted(key, stacks)[0], *rules.renamed(key, stacks)]
        module = next((stacks[name][0] for name in candidates if name in stacks), None)
        if module and projection in (*Experts.of(model.get_submodule(module)).parts, DOWN):
            return module, projection
        return None

    matches = [match for name in stored_names if (match := _EXPERT_NAME.fullmatch(name))]
    found = {kind: find(*kind) for kind in {m.group("module", "projection") for m in matches}}
    return {
        match.string: ExpertPlace(place[0], int(match["index"]), place[1])
        for match in matches
        if (place := found[match.group("module", "projection")])
    }
