"""Finding a model's blocks, the numbered modules that text runs through, and what they hold."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from saliq.hf.experts import is_experts
from saliq.hf.linears import is_linear
from saliq.hf.skeleton import Block, replaced
from saliq.structure.fake_weights import FakeModel

# Anything narrower is a table of gates or biases, and not worth a mention.
_WIDE = 32

_NUMBERED = re.compile(r"(?P<stack>.*?)\d+")
# A stack with less than this share of the largest one's weights is a head, a router or the like.
_LEAST_SHARE = 0.1


def bare_matrices(root: nn.Module) -> dict[str, nn.Parameter]:
    """Weights that a model's code multiplies by in its own way, so no layer can replace them."""
    return {
        name: parameter
        for path, module in root.named_modules()
        if not is_linear(module) and not is_experts(module)
        for name, parameter in module.named_parameters(path, recurse=False)
        if sum(size >= _WIDE for size in parameter.shape) > 1
    }


def dominant_matrix(block: nn.Module) -> str | None:
    """The largest bare matrix, if such make up most of `block`. Embeddings are only looked up."""
    tables = {module.weight for module in block.modules() if isinstance(module, nn.Embedding)}
    sizes = {name: p.numel() for name, p in bare_matrices(block).items() if p not in tables}
    total = sum(p.numel() for p in block.parameters() if p not in tables)
    return max(sizes, key=sizes.__getitem__) if 2 * sum(sizes.values()) > total else None


def _holds_matrices(module: nn.Module) -> bool:
    return any(p.ndim > 1 for child in module.children() for p in child.parameters())


def _stack_of_each(model: nn.Module) -> dict[str, str]:
    """Modules named as `layers.3` or `block_3`, each with its name less the number."""
    stacks = {
        name: match["stack"]
        for name, module in model.named_modules()
        if (match := _NUMBERED.fullmatch(name)) and _holds_matrices(module)
    }
    members = Counter(stacks.values())
    # A lone `gpt2` is a name, not a number.
    return {name: s for name, s in stacks.items() if s.endswith(".") or members[s] > 1}


def _check_packable(fake: FakeModel, name: str) -> None:
    """This comes before the module runs, as no stand-in would spare it its full-size products."""
    module = fake.model.get_submodule(name)
    if any(map(is_linear, module.modules())) and (matrix := dominant_matrix(module)):
        raise fake.refusal(
            f"most of a block's weights, such as {name}.{matrix}, are neither in linear layers "
            "nor behind transformers' common interface for experts"
        )


def _visits(fake: FakeModel, names: Iterable[str]) -> list[str]:
    """Those of `names` that text goes through, in order, without those inside another."""
    visits: list[str] = []
    inside: list[str] = []

    def visit(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not inside:
            _check_packable(fake, name)
            visits.append(name)
        inside.append(name)
        output = forward(*args, **kwargs)
        inside.pop()
        return output

    modules = {name: fake.model.get_submodule(name) for name in names}
    watched = [(m, functools.partial(visit, name, m.forward)) for name, m in modules.items()]
    with fake.active(), replaced(watched):
        fake.forward()
    return visits


def find_blocks(model: PreTrainedModel) -> list[Block]:
    """In the order in which they run. Towers, and layers that only images reach, are not blocks."""
    fake, stack_of = FakeModel(model), _stack_of_each(model)
    visits = Counter(_visits(fake, stack_of))
    if not visits:
        raise fake.refusal("text runs through no stack of blocks")
    sizes: dict[str, int] = defaultdict(int)
    for name in visits:
        sizes[stack_of[name]] += sum(p.numel() for p in model.get_submodule(name).parameters())
    least = _LEAST_SHARE * max(sizes.values())
    names = [name for name in visits if sizes[stack_of[name]] >= least]
    if repeated := next((name for name in names if visits[name] > 1), None):
        raise fake.refusal(
            f"it runs {repeated} {visits[repeated]} times, and saliq visits each block once"
        )
    return [Block(index, name, model.get_submodule(name)) for index, name in enumerate(names)]
