"""The ways to split text before BPE that llama.cpp has built in. A file can only name one."""

from typing import Any

WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
GPT2, DIGITS = "gpt-2", "digits"  # Any other split is a pattern.

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_ENDINGS}|{_BEFORE}\p{{L}}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str = "") -> str:
    return f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}|"


_LLAMA3 = (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,)
# The first name is the one that is written.
SPLITTERS = {
    (GPT2,): ("gpt-2", "olmo", "mpt", "granite-docling"),
    (DIGITS, GPT2): ("smollm", "refact", "starcoder", "command-r"),
    _LLAMA3: ("llama-bpe", "llama3", "dbrx", "smaug-bpe", "glm4", "chatglm-bpe", "falcon3"),
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,): ("qwen2", "deepseek-r1-qwen"),
    (_cased_words() + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,): ("tekken",),
    (_cased_words(f"{_ENDINGS}?") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,): (
        "gpt-4o",
    ),
}
# With these, a word that is a token is taken as it is, whatever the merges would make of it.
WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "falcon3", "glm4", "tekken")


def _splits(step: dict[str, Any] | None) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(split for inner in steps for split in _splits(inner))
        case {"type": "ByteLevel", "add_prefix_space": False, **settings}:
            return (GPT2,) if settings.get("use_regex", True) else ()
        case {"type": "Digits", "individual_digits": True}:
            return (DIGITS,)
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return (pattern,)
    return ("unknown",)


def name_for(tokenizer: dict[str, Any]) -> str | None:
    """`tokenizer` is the content of a `tokenizer.json`."""
    splits = _splits(tokenizer.get("pre_tokenizer"))
    if splits == _LLAMA3 and not tokenizer["model"].get("ignore_merges"):
        return "dbrx"
    return SPLITTERS.get(splits, (None,))[0]


def splits_named(name: object) -> tuple[str, ...] | None:
    return next((splits for splits, names in SPLITTERS.items() if name in names), None)
