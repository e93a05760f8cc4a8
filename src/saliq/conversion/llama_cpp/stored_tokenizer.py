"""The tokenizer that a GGUF file's keys describe."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from saliq.conversion.llama_cpp.header import Header
from saliq.conversion.llama_cpp.splitters import (
    DIGITS,
    GPT2,
    WHOLE_WORDS_FIRST,
    WORD_START,
    splits_named,
)

_SPECIAL_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


class UnknownTokenizerError(Exception):
    pass


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (splits := splits_named(name := keys.get("pre"))) is None:
        raise UnknownTokenizerError(f"way to split text, {name!r:.80}")
    pairs = (merge.split(" ") for merge in keys["merges"])
    merges = [(pair[0], pair[1]) for pair in pairs if "".join(pair) in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in WHOLE_WORDS_FIRST))
    steps = [
        pre_tokenizers.Digits(True)
        if split == DIGITS
        else pre_tokenizers.Split(Regex(split), "isolated")
        for split in splits
        if split != GPT2
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2 in splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    keys: Mapping[str, Any], vocabulary: dict[str, int], unknown: str | None
) -> Tokenizer:
    """It joins the pair whose token has the best score, as BPE does the earliest merge."""
    scores = keys["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", WORD_START)]
    after: list[Any] = [decoders.Replace(WORD_START, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        before.insert(0, normalizers.Prepend(WORD_START))
        after.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return tokenizer


def _added(tokens: Sequence[str], types: Sequence[int]) -> list[AddedToken]:
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    return [
        AddedToken(token, normalized=False, special=kind in special)
        for token, kind in zip(tokens, types, strict=True)
        if kind in (*special, TokenType.USER_DEFINED) and token.strip(WORD_START)
    ]


def tokenizer_from(header: Header) -> PreTrainedTokenizerFast:
    keys = header.under("tokenizer.ggml.")
    if (kind := keys["model"]) not in ("gpt2", "llama"):
        raise UnknownTokenizerError(f"kind of tokenizer, {kind!r:.80}")
    tokens = keys["tokens"]
    if kind == "llama":  # Runs of spaces are stored as they are typed.
        tokens = [token if token.strip(" ") else WORD_START * len(token) for token in tokens]
    types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    special = {name: tokens[keys[key]] for name, key in _SPECIAL_IDS.items() if key in keys}
    if kind == "llama":
        tokenizer = _sentencepiece(keys, vocabulary, special.get("unk_token"))
    else:
        tokenizer = _byte_level(keys, vocabulary)
    tokenizer.add_tokens(_added(tokens, types))
    if keys.get("add_bos_token", kind == "llama" or keys.get("pre") in ("llama-bpe", "tekken")):
        start = {"id": "start", "ids": [keys["bos_token_id"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    template = header.keys.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)
