"""A model's tokenizer, from files that may lie in two folders or be saved as Windows does."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase

from saliq.checkpoint.side_files.kinds import TOKENIZER_FILES, VOCABULARIES
from saliq.checkpoint.side_files.selection import side_paths
from saliq.checkpoint.weight_files import refuse_stand_in
from saliq.core.errors import ModelError, first_line
from saliq.core.files import read_json
from saliq.hf.config import read_config

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_CUSTOM_FILES = ("*.py", "*.tiktoken", "*.model", "*.spm")

Files = Mapping[str, Path]  # by their names within a model's folder


def _matching(files: Files, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if any(fnmatch(name, p) for p in patterns)}


def with_tokenizer_of(files: Files, other: Files) -> dict[str, Path]:
    """A whole tokenizer in `other` replaces that in `files`; a template alone goes on top."""
    is_whole = bool(_matching(other, (*VOCABULARIES, "*.tiktoken")))
    replaced = _matching(files, TOKENIZER_FILES) if _matching(other, VOCABULARIES) else {}
    kept = {name: path for name, path in files.items() if name not in replaced}
    own = _matching(other, _CUSTOM_FILES) if is_whole else {}  # Its class, and what that reads.
    return dict(sorted((own | kept | _matching(other, TOKENIZER_FILES)).items()))


def _encoding(path: Path) -> str:
    if path.suffix not in _TEXT_SUFFIXES:
        return "utf-8"
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


@contextmanager
def _gathered(folder: Path, files: Files) -> Iterator[Path]:
    """`folder` if the tokenizer is all there in plain UTF-8, or else a passing copy that is."""
    own = _matching(files, TOKENIZER_FILES)
    if all(path == folder / name and _encoding(path) == "utf-8" for name, path in own.items()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for name, path in (own | _matching(files, _CUSTOM_FILES)).items():
            content, copy = path.read_bytes(), Path(temporary, name)
            if (encoding := _encoding(path)) != "utf-8":
                content = content.decode(encoding).encode()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        yield Path(temporary)


def _refuse_damaged(files: Files) -> None:
    """For a tokenizer that would not load: name the file at fault, if that is plain to see."""
    for path in _matching(files, TOKENIZER_FILES).values():
        refuse_stand_in(path)
        if path.suffix == ".json":
            read_json(path)


def read_tokenizer(
    folder: Path, trust_remote_code: bool = False, files: Files | None = None
) -> PreTrainedTokenizerBase | None:
    """`None` if there is none: transformers would make one up. `files` replace the side files."""
    files = side_paths(folder) if files is None else files
    if not _matching(files, ("tokenizer*", *VOCABULARIES)):
        return None
    config = read_config(folder, trust_remote_code)
    try:
        with _gathered(folder, files) as place:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, config=config, trust_remote_code=trust_remote_code
            )
        if not isinstance(limit := tokenizer.model_max_length, int | float):
            raise ValueError(f"its `model_max_length` must be a number, not {limit!r}.")
    except Exception as error:  # The tokenizers library raises a bare Exception.
        _refuse_damaged(files)
        raise ModelError(
            f"The tokenizer in {folder} cannot be read: {first_line(error)}"
        ) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ModelError(f"The tokenizer in {folder} has no vocabulary; a file is missing.")
    tokenizer.name_or_path = str(folder)
    return tokenizer
