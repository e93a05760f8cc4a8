"""The Python files that a model brings, and the data that they name. None of it is run."""

import ast
import posixpath
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from saliq.checkpoint.side_files.kinds import is_hidden, is_inside

_MOST_CODE_BYTES = 8 << 20
_LONGEST_NAME = 255


def holds(folder: Path, name: str) -> bool:
    """Whether `name`, which may be any text, is that of a visible file in `folder`."""
    if not is_inside(name) or is_hidden(name):
        return False
    try:
        return (folder / name).is_file()
    except (OSError, ValueError):
        return False


def module_file(reference: str) -> str:
    """Of a class as `auto_map` gives it: `module.Class`, perhaps after `repository--`."""
    module = reference.rpartition("--")[2].rpartition(".")[0]
    return module.replace(".", "/") + ".py"


def _is_script_part(node: ast.AST) -> bool:
    match node:
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
            return True
    return False


def _nodes(file: Path) -> Iterator[ast.AST]:
    """Those that importing the file can reach."""
    try:
        if file.stat().st_size > _MOST_CODE_BYTES:
            return
        with warnings.catch_warnings(action="ignore"):
            waiting: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # Whoever runs it will say what is wrong.
    while waiting:
        yield (node := waiting.pop())
        waiting += [child for child in ast.iter_child_nodes(node) if not _is_script_part(child)]


def _imports(node: ast.AST) -> list[tuple[int, str]]:
    """The level and dotted name of all that may be a module."""
    if isinstance(node, ast.Import):
        return [(0, alias.name) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        prefix = f"{node.module}." if node.module else ""
        return [(node.level, prefix + alias.name) for alias in node.names]
    return []


def relative_imports(file: Path) -> set[str]:
    """The modules that `file` imports from its own folder."""
    imports = (node for node in _nodes(file) if isinstance(node, ast.ImportFrom))
    return {node.module for node in imports if node.level == 1 and node.module}


def _imported_files(importer: str, level: int, module: str) -> Iterator[str]:
    parts = module.split(".")
    if not level and parts[0] in sys.stdlib_module_names:
        return
    place = posixpath.join(posixpath.dirname(importer), *[".."] * (level - 1)) if level else ""
    for part in parts:
        place = posixpath.normpath(posixpath.join(place, part))
        yield from (f"{place}.py", f"{place}/__init__.py")


def _named_data(folder: Path, module: str, texts: set[str]) -> Iterator[str]:
    """A path may be put together from two strings, or start at the module's own folder."""
    texts = {text.removeprefix("./").strip("/") for text in texts}
    inner = texts.intersection(entry.name for entry in folder.iterdir() if entry.is_dir())
    for place in {"", posixpath.dirname(module), *inner}:
        names = (posixpath.join(place, text) for text in texts if "." in text)
        yield from (name for name in names if holds(folder, name))


def code_and_data(folder: Path, modules: Iterable[str]) -> tuple[set[str], set[str]]:
    """The files `modules` with all that they import, and the other files that they name."""
    code: set[str] = set()
    data: set[str] = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) in code or not holds(folder, module):
            continue
        code.add(module)
        texts = set()
        for node in _nodes(folder / module):
            for level, imported in _imports(node):
                waiting += _imported_files(module, level, imported)
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value[: _LONGEST_NAME + 1])
        data.update(_named_data(folder, module, texts))
    return code, data - code
