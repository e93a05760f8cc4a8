"""A tokenizer and its chat template in GGUF's terms."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from saliq.conversion.llama_cpp.modelfile import Modelfile
from saliq.conversion.llama_cpp.splitters import WORD_START, name_for
from saliq.core.errors import ModelError, SettingsError
from saliq.core.files import read_json
from saliq.hf.tokenizer import read_tokenizer

# llama.cpp refuses a file without merges. Alone, this one never applies.
_IDLE_MERGE = "[NONE] [NONE]"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp's converter takes added tokens of these shapes for special, whatever the tokenizer says.
_CONTROL_TOKEN = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)
_MOST_SPARE_SHARE = 0.05


class Vocabulary:
    """Byte-level BPE, or SentencePiece's BPE with bytes to fall back on."""

    def __init__(
        self, folder: Path, side_files: Mapping[str, Path], size: int, trust_remote_code: bool
    ) -> None:
        self._tokenizer: Any = read_tokenizer(folder, trust_remote_code, side_files)
        if self._tokenizer is None:
            raise ModelError(f"{folder} has no tokenizer, and a GGUF file must hold one.")
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        stored = json.loads(backend.to_str()) if backend else {"model": {}}
        model = stored["model"]
        self._is_sentencepiece = bool(model.get("byte_fallback"))
        splitter = name_for(stored)
        if model.get("type") != "BPE" or not (self._is_sentencepiece or splitter):
            raise SettingsError(
                f"The tokenizer in {folder} splits text in a way that saliq cannot name for "
                "llama.cpp. It knows those of Llama, Mistral, Qwen, Gemma, Phi, Granite, OLMo, "
                "GLM, SmolLM and GPT-2."
            )
        self._splitter = splitter or "default"
        self._merges: list[list[str]] = model["merges"]
        self._tokens = {index: token for token, index in self._tokenizer.get_vocab().items()}
        self._size = size
        generation = side_files.get("generation_config.json")
        self._generation = read_json(generation) if generation else {}
        self._stops = _stop_tokens(self._generation)
        self.notes: list[str] = []
        if max(self._tokens) >= size:
            self._leave_out_spare_tokens(folder)

    def _leave_out_spare_tokens(self, folder: Path) -> None:
        """A token past the embeddings' last row, often added for padding, can never be used."""
        spare = {index: token for index, token in self._tokens.items() if index >= self._size}
        ordinary = spare.keys() - self._tokenizer.added_tokens_decoder.keys()
        if len(ordinary) > _MOST_SPARE_SHARE * self._size:
            raise ModelError(
                f"The tokenizer in {folder} has {len(self._tokens):,} tokens, but the model has "
                f"only {self._size:,}. It seems to belong to another model."
            )
        self._tokens = {index: token for index, token in self._tokens.items() if index < self._size}
        if self._tokenizer.eos_token_id in spare and self._tokens.keys().isdisjoint(self._stops):
            raise ModelError(
                f"The tokenizer in {folder} ends a text with {self._tokenizer.eos_token!r}, for "
                "which the model has no embedding. Name one that it has as eos_token_id in "
                "generation_config.json."
            )
        gone = set(spare.values())
        self._merges = [pair for pair in self._merges if gone.isdisjoint([*pair, "".join(pair)])]
        first = repr(spare[min(spare)]) + (
            f" and {len(spare) - 1:,} more" if len(spare) > 1 else ""
        )
        self.notes.append(f"Tokens for which the model has no embedding are left out: {first}.")

    def modelfile(self) -> Modelfile:
        tokenizer = self._tokenizer
        adds_start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        return Modelfile(tokenizer, self._generation, tokenizer.bos_token if adds_start else "")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokens = [self._tokens.get(index, f"[PAD{index}]") for index in range(self._size)]
        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_types(types := self._types())
        writer.add_token_list([*map(self._as_typed, tokens, types)])
        if self._is_sentencepiece:
            # llama.cpp joins the pair with the best score first, as BPE does the earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(self._merges)])}
            writer.add_token_scores([-float(ranks.get(t, len(self._merges))) for t in tokens])
            writer.add_add_space_prefix(self._tokenizer.tokenize("a")[0].startswith(WORD_START))
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges] or [_IDLE_MERGE])
        self._add_special_tokens(writer)
        templates = self._tokenizer.chat_template
        if isinstance(templates, dict):
            writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items()])
        elif templates:
            writer.add_chat_template(templates)

    def _as_typed(self, token: str, kind: TokenType) -> str:
        """llama.cpp finds and prints added tokens as they are spelled, such as Gemma's spaces."""
        is_literal = self._is_sentencepiece and kind == TokenType.USER_DEFINED
        return token.replace(WORD_START, " ") if is_literal else token

    def _types(self) -> list[TokenType]:
        types = [TokenType.UNUSED] * self._size
        for index, token in self._tokens.items():
            is_byte = self._is_sentencepiece and _BYTE_TOKEN.fullmatch(token)
            types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
        for index, added in self._tokenizer.added_tokens_decoder.items():
            if index in self._tokens:
                is_control = added.special or _CONTROL_TOKEN.fullmatch(added.content)
                types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        if self._is_sentencepiece and self._tokenizer.unk_token_id in self._tokens:
            types[self._tokenizer.unk_token_id] = TokenType.UNKNOWN
        return types

    def _add_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        ends = dict.fromkeys([tokenizer.eos_token_id, *self._stops])
        stops = [index for index in ends if index in self._tokens]
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, index in zip(adders, stops, strict=False):
            add(index)
        start = tokenizer.bos_token_id if tokenizer.bos_token_id in self._tokens else None
        for add, index in (
            # Left unsaid, llama.cpp would take the token 11 for it.
            (writer.add_bos_token_id, next(iter(stops), None) if start is None else start),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
        ):
            if index in self._tokens:
                add(index)
        ids = tokenizer("a")["input_ids"]
        writer.add_add_bos_token(ids[0] == start)
        writer.add_add_eos_token(ids[-1] == tokenizer.eos_token_id and ids[-1] in self._tokens)


def _stop_tokens(generation: Mapping[str, Any]) -> list[int]:
    stops = generation.get("eos_token_id")
    return [stop for stop in (stops if isinstance(stops, list) else [stops]) if type(stop) is int]
