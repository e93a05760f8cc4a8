"""A card's YAML, edited as nodes: loading it would turn Norwegian, `no`, into `false`."""

import re
from collections.abc import Callable, Iterable, Iterator

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

_BLOCK = re.compile(r"\s*---[ \t]*\n(|.*?\n)(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_FIELD = re.compile(r"^[\w-]+:", re.MULTILINE)
_WIDTH = 1 << 30


class UnreadableError(ValueError):
    """Holds the text between the two rules, and what follows them."""

    def __init__(self, block: str, body: str) -> None:
        self.block, self.body = block, body


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, SequenceNode) else []


def _walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node once, however often an alias names it."""
    waiting, seen = list(nodes)[::-1], set()
    while waiting:
        if id(node := waiting.pop()) not in seen:
            seen.add(id(node))
            yield node
            waiting += _children(node)[::-1]


class FrontMatter:
    def __init__(self, fields: dict[str, Node] | None = None) -> None:
        self.fields = fields or {}

    @classmethod
    def split(cls, card: str) -> tuple["FrontMatter", str]:
        """With the text under it."""
        if not (found := _BLOCK.match(card)):
            return cls(), card
        block, body = found[1], card[found.end() :]
        if not _FIELD.search(block):  # Empty, or prose between two rules.
            return cls(), card if block.strip() else body
        try:
            root = yaml.compose(block, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError):
            root = None
        if not isinstance(root, MappingNode):
            raise UnreadableError(block, body)
        return cls({k.value: v for k, v in root.value if isinstance(k, ScalarNode)}), body

    def texts(self, *keys: str) -> list[str]:
        """All that stand under these keys, at any depth."""
        nodes = _walk(self.fields[key] for key in keys if key in self.fields)
        scalars = (n for n in nodes if isinstance(n, ScalarNode) and not n.tag.endswith(":null"))
        return [node.value for node in scalars]

    def set(self, key: str, value: str | list[str]) -> None:
        self.fields[key] = yaml.compose(yaml.safe_dump(value), yaml.SafeLoader)

    def remove(self, keys: Iterable[str], is_unwanted: Callable[[str], bool]) -> None:
        """Take texts out from under these keys, and then the keys that have nothing left."""

        def stays(node: Node) -> bool:
            return not (isinstance(node, ScalarNode) and is_unwanted(node.value))

        for key in self.fields.keys() & set(keys):
            had_content = bool((top := self.fields[key]).value)
            for node in _walk([top]):
                if isinstance(node, MappingNode):
                    node.value = [pair for pair in node.value if stays(pair[1])]
                elif isinstance(node, SequenceNode):
                    node.value = list(filter(stays, node.value))
            if not stays(top) or (had_content and not top.value):
                del self.fields[key]

    def above(self, body: str) -> str:
        """The whole card."""
        pairs = [(ScalarNode("tag:yaml.org,2002:str", k), v) for k, v in self.fields.items()]
        root = MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
        return f"---\n{yaml.serialize(root, allow_unicode=True, width=_WIDTH)}---\n\n{body}"
