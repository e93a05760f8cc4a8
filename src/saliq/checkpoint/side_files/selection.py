"""The files that go with a model's weights: what loaders need, the card and the licence.

A fine-tune's folder also holds data, secrets and checkpoints, and results get uploaded. So a file
is taken only if there is a reason for it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from saliq.checkpoint.side_files import kinds
from saliq.checkpoint.side_files.kinds import (
    STAGES_FILE,
    is_card,
    is_perhaps_legal,
    is_plainly_legal,
    matches,
)
from saliq.checkpoint.side_files.own_code import code_and_data, holds, module_file
from saliq.core.errors import ModelError
from saliq.core.files import read_json, read_json_value
from saliq.core.names import CONFIG_FILE, INDEX_FILE, RECORD_FILE, REPORT_FILE, SCALES_FILE

# The Hub's cache, git-annex and DVC name each file by a digest of its content.
_DIGEST = re.compile(r"(^|-)[0-9a-f]{30,}(\.|$)")
# A file with one of these is a template, a vocabulary or code, whatever it is called.
_TELLING_SUFFIXES = (".jinja", ".model", ".tiktoken", ".spm", ".py")

ADAPTER_CONFIG_FILE = "adapter_config.json"

# These describe one set of weights. Beside another, they would have loaders apply an adapter,
# expect another format, or take the place of saliq's own.
DESCRIPTIONS = (
    *(CONFIG_FILE, INDEX_FILE, ADAPTER_CONFIG_FILE, REPORT_FILE, RECORD_FILE, SCALES_FILE),
    *("quant_config.json", "quantize_config.json", "hf_quant_config.json"),
)
_NEVER_COPIED = (*DESCRIPTIONS, *kinds.WEIGHTS, "adapter_model.*", "saliq-*", "saliq-*/*")
SETTINGS_FILES = (CONFIG_FILE, "tokenizer_config.json", *kinds.PROCESSOR_CONFIGS)
_KEY_OF_A_FILE = re.compile(r".*(vocab|merges|spm|sp_model|bpe|token|normalizer).*_files?|font")
_LEGAL_LANGUAGE = re.compile(
    rb"copyright|hereby|licen[cs]ed under|licen[cs]e agreement|terms (and|of)|acceptable use",
    re.IGNORECASE,
)
_LEGAL_OPENING_BYTES = 16 << 10
_FORMS_FOR_OTHER_RUNTIMES = ("onnx", "openvino", "coreml", "metal", "original")
_VOCABULARIES = ("*vocab*.json", "*vocab*.txt", "*.model", "*.spm")
# What settings may name, and what a model's own code may.
_PERHAPS_NAMED = (*_VOCABULARIES, "tokenizer*.json", "*.ttf")
_PERHAPS_LOADED = (*kinds.LOADED_BY_NAME, *DESCRIPTIONS, *_PERHAPS_NAMED, kinds.MISTRAL_PARAMS)
_PERHAPS_READ_BY_CODE = (
    *("*.py", "*.json", "*.txt", "*.yaml", "*.jinja", "*.otf", "*.npy"),
    *("*vocab*", "*tokeniz*", "*bpe*", "*.tiktoken", *_PERHAPS_NAMED),
)


def leads_astray(path: Path) -> bool:
    """True of such as `README.md -> ~/notes.md`, which a copy would publish."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    if _DIGEST.search(target.name):
        return False
    if is_card(path.name):  # Any project has a README.
        return not (is_card(target.name) and (target.parent / CONFIG_FILE).is_file())
    if target.name == path.name or (is_plainly_legal(target.name) and is_perhaps_legal(path.name)):
        return False
    if target.suffix != path.suffix or target.name.startswith("."):
        return True
    # `tokenizer.json` may lead to `tokenizer-v2.json`.
    is_variant = path.suffix == ".json" and path.stem in target.stem
    return not (is_variant or path.suffix in _TELLING_SUFFIXES)


def needed_by_name(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that a model may need beside its weights, configs included.

    Only the files' content could narrow it down, as `side_files` does.
    """
    names = [n for n in names if not (kinds.is_hidden(n) or kinds.is_of_training(n))]
    has_code = any(name.endswith(".py") and "/" not in name for name in names)
    has_stages = STAGES_FILE in names

    def is_wanted(name: str) -> bool:
        name = kinds.within_part(name)
        top, _, rest = name.partition("/")
        file = PurePosixPath(name).name
        if rest and top in _FORMS_FOR_OTHER_RUNTIMES:
            return False
        if rest and has_stages and top[0].isdigit() and matches(file, kinds.STAGE_PARTS):
            return True
        if top.endswith("_tokenizer") and matches(rest, kinds.TOKENIZER_PARTS):
            return True
        if (has_code or top == "custom_generate") and matches(file, _PERHAPS_READ_BY_CODE):
            return not matches(file, kinds.WEIGHTS) or name == INDEX_FILE
        if kinds.is_card(name) or kinds.is_plainly_legal(name) or kinds.is_perhaps_legal(name):
            return True
        return matches(name, _PERHAPS_LOADED)

    return sorted(filter(is_wanted, names))


def _settings(file: Path) -> dict[str, Any]:
    with suppress(ModelError):  # Whatever loads it will say what is wrong.
        return read_json(file) if file.is_file() else {}
    return {}


def _texts(content: object) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in some JSON, after the keys that lead to it."""
    waiting: list[tuple[tuple[str, ...], object]] = [((), content)]
    while waiting:
        keys, value = waiting.pop()
        if isinstance(value, dict):
            waiting += [((*keys, key), inner) for key, inner in value.items()]
        elif isinstance(value, list):
            waiting += [(keys, inner) for inner in value]
        elif isinstance(value, str):
            yield keys, value


def _matching(folder: Path, patterns: tuple[str, ...], within: str = "") -> set[str]:
    inner = {PurePosixPath(pattern).parent for pattern in patterns}
    place = folder / within
    names = (file.relative_to(place).as_posix() for i in inner for file in (place / i).glob("*"))
    return {PurePosixPath(within, name).as_posix() for name in names if matches(name, patterns)}


def _documents(folder: Path) -> Iterator[str]:
    for file in (*folder.glob("*"), *folder.glob("[Ll][Ii][Cc][Ee][Nn][Ss][Ee][Ss]/*")):
        name = file.relative_to(folder).as_posix()
        if kinds.is_card(name) or kinds.is_plainly_legal(name):
            yield name
        elif kinds.is_perhaps_legal(name) and file.is_file():
            with suppress(OSError), file.open("rb") as content:
                if _LEGAL_LANGUAGE.search(content.read(_LEGAL_OPENING_BYTES)):
                    yield name


def stages(folder: Path) -> list[dict[str, Any]]:
    """sentence-transformers keeps what follows the model, weights too, in such as `2_Dense`."""
    with suppress(ModelError):
        listed = read_json_value(folder / STAGES_FILE)
        return [s for s in listed if isinstance(s, dict)] if isinstance(listed, list) else []
    return []


def _stage_files(folder: Path, path: object, may_route: bool = True) -> set[str]:
    if not isinstance(path, str) or (path and not kinds.is_inside(path)):
        return set()
    if not os.path.isdir(folder / path):  # noqa: PTH112 (pathlib raises for an overlong name)
        return set()
    names = _matching(folder, kinds.STAGE_PARTS, path) if path else set()
    routes = _settings(folder / path / "router_config.json").get("types")
    if may_route and isinstance(routes, dict):
        names.add(PurePosixPath(path, "router_config.json").as_posix())
        for route in routes:
            names |= _stage_files(folder, PurePosixPath(path, route).as_posix(), may_route=False)
    return names


def _named_by_settings(folder: Path) -> tuple[set[str], set[str]]:
    """Python files, and data."""
    modules: set[str] = set()
    data: set[str] = set()
    for file in SETTINGS_FILES:
        for keys, text in _texts(_settings(folder / file)):
            if "auto_map" in keys or (keys[0], keys[-1]) == ("custom_pipelines", "impl"):
                modules.add(module_file(text))
                if "AutoTokenizer" in keys and not holds(folder, module_file(text)):
                    data |= _matching(folder, _VOCABULARIES)  # Its class is not here to be asked.
            elif file != CONFIG_FILE and _KEY_OF_A_FILE.fullmatch(keys[-1]):
                data.add(text.removeprefix("./"))
    return modules, data


def _wanted(folder: Path) -> set[str]:
    names = _matching(folder, kinds.LOADED_BY_NAME) | set(_documents(folder))
    if names.intersection(kinds.PROCESSOR_CONFIGS):
        for inner in folder.glob("*_tokenizer"):  # A processor's second one.
            names |= _matching(folder, kinds.TOKENIZER_PARTS, inner.name)
    # Trainers write their settings under this name too.
    if {"dim", "n_layers"} <= _settings(folder / kinds.MISTRAL_PARAMS).keys():
        names.add(kinds.MISTRAL_PARAMS)
    modules, named = _named_by_settings(folder)
    for stage in stages(folder):
        names |= _stage_files(folder, stage.get("path"))
        modules.add(module_file(str(stage.get("type"))))
    code, data = code_and_data(folder, modules | {name for name in names if name.endswith(".py")})
    names |= code | {name for name in named | data if not kinds.is_of_training(name)}
    return {name for name in names if holds(folder, name) and not matches(name, _NEVER_COPIED)}


def side_files(folder: Path) -> list[str]:
    """Relative paths. The config and the weights are not among them."""
    return sorted(name for name in _wanted(folder) if not leads_astray(folder / name))


def side_paths(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in side_files(folder)}
