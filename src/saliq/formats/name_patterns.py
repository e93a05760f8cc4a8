"""The patterns by which a `quantization_config` names layers: writing and matching them."""

import re
from collections.abc import Collection, Iterable, Iterator

import regex

from saliq.core.errors import ModelError, first_line
from saliq.formats.vllm_names import as_prefixed, as_run, experts_of, is_in_block, leaf

# Loaders put prefixes of their own before a name.
ANY_PREFIX = r"(.*\.)?"
MOST_PATTERNS = 200_000
_MATCH_SECONDS = 2.0
_LONGEST_PATTERN = 4096
# A compiler unrolls these, so that one short pattern can take any amount of memory.
_COUNTED_REPEAT = re.compile(r"\{\d*,?\d+,?\}")


def _ancestors(name: str) -> Iterator[str]:
    """The outermost first."""
    return (name[:place] for place, letter in enumerate(name) if letter == ".")


def float_roots(packed: Collection[str], floats: Collection[str]) -> list[str]:
    """The roots of the parts that are wholly float, such as a vision tower or a draft layer.

    An engine may rename the layers within one. Each root comes as a text that no packed name holds.
    """
    modules = {as_run(name) for name in packed}
    above_packed = {ancestor for name in modules for ancestor in _ancestors(name)}
    every_packed = "\n".join(f"{name}.\n{as_prefixed(name)}." for name in modules)
    roots = set()
    for name in floats:
        is_own_root = experts_of(name) or ("." in name and not is_in_block(name))
        inside = f"{name}." if is_own_root else name
        if root := next((a for a in _ancestors(inside) if a not in above_packed), None):
            roots |= {root, as_prefixed(root)}
            if not is_in_block(root):
                roots.add(leaf(root))
    texts = (root if root not in every_packed else f"{root}." for root in roots)
    return sorted(text for text in texts if text not in every_packed)


def pattern_within(root: str) -> str:
    """A pattern for the module `root` and all within it."""
    return rf"{ANY_PREFIX}{re.escape(root.removesuffix('.'))}(\.|$)"


def matching(pattern: str, names: Iterable[str]) -> set[str]:
    """Those that a regular expression from someone's configuration matches from their start."""
    try:
        if len(pattern) > _LONGEST_PATTERN:
            raise ValueError("it is too long")
        counts = [repeat.strip("{,}").split(",") for repeat in _COUNTED_REPEAT.findall(pattern)]
        if len(counts) > 2 or any(len(number) > 2 for count in counts for number in count):
            raise ValueError("it repeats too often")
        compiled = regex.compile(pattern)
        return {name for name in names if compiled.match(name, timeout=_MATCH_SECONDS)}
    except (regex.error, TimeoutError, ValueError, RecursionError) as error:
        raise ModelError(
            f"The configuration's pattern {pattern[:100]!r} cannot be used: {first_line(error)}."
        ) from error
