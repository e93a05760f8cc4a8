"""Ollama's Modelfile. Without one it takes whichever template of its own looks most alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from saliq.conversion.llama_cpp.chat_layout import END, START, TODAY, ChatLayout, observe

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_ESCAPES = {"\n": r"\n", '"': r"\"", "\\": r"\\"}


def _quoted(text: str) -> str:
    """A Go string, in which nothing ends the template. Ollama drops unprintable characters."""
    signs = (_ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(signs)}"'


def _emit(text: str) -> str:
    pieces = [f"{{{{- {_quoted(piece)} }}}}" if piece else "" for piece in text.split(TODAY)]
    return "{{- currentDate }}".join(pieces)


def _message(layout: ChatLayout, role: str, content: str, indent: str) -> Iterator[str]:
    gaps = {before: text for (before, after), text in layout.gaps.items() if after == role}
    for before, text in gaps.items():
        if text:
            yield f'{indent}{{{{- if eq $before "{before}" }}}}{_emit(text)}{{{{- end }}}}'
    yield f'{indent}{{{{- {content} }}}}{{{{- $before = "{role}" }}}}'


def _template(layout: ChatLayout) -> Iterator[str]:
    """Ollama has joined neighbouring messages of one role, and all system messages."""
    yield f'{{{{- $before := "{START}" }}}}'
    if not layout.system_comes_last:
        yield "{{- if .System }}"
        yield from _message(layout, "system", ".System", " " * 2)
        yield "{{- end }}"
    yield "{{- range $i, $_ := .Messages }}"
    yield '  {{- if eq .Role "user" }}'
    if layout.system_comes_last:
        yield "    {{- if and $.System (eq (len (slice $.Messages $i)) 1) }}"
        yield from _message(layout, "system", "$.System", " " * 6)
        yield "    {{- end }}"
    yield from _message(layout, "user", ".Content", " " * 4)
    answered = " ".join(f'"{before}"' for before, after in layout.gaps if after == "assistant")
    yield f'  {{{{- else if and (eq .Role "assistant") (eq $before {answered}) }}}}'
    yield from _message(layout, "assistant", ".Content", " " * 4)
    yield "  {{- end }}"
    yield "{{- end }}"
    ending = _emit(layout.gaps["user", END])
    if layout.without_thinking is not None:
        quick = _emit(layout.without_thinking)
        ending = "{{- if and .IsThinkSet (not .Think) }}" + quick + "{{- else }}" + ending
        ending += "{{- end }}"
    yield '{{- if eq $before "user" }}' + ending + "{{- end }}"


def _stop(tokenizer: Any, layout: ChatLayout) -> str | None:
    """What ends a reply. Naming one also keeps out those of the template that Ollama guesses."""
    after = layout.gaps["assistant", "user"].lstrip()
    added = (token.content for token in tokenizer.added_tokens_decoder.values())
    stop = max(filter(after.startswith, added), key=len, default=tokenizer.eos_token)
    return stop if stop and stop.isprintable() and stop.strip(' "') == stop else None


class Modelfile:
    def __init__(self, tokenizer: Any, generation: Mapping[str, Any], added_start: str) -> None:
        """`added_start` is the token that the GGUF file has put before every prompt."""
        self._lines: list[str] = []
        self.notes: list[str] = []
        if tokenizer.chat_template and (layout := observe(tokenizer)):
            for pair, text in layout.gaps.items():
                layout.gaps[pair] = text.removeprefix(added_start) if pair[0] == START else text
            self._lines.append('TEMPLATE """' + "\n".join(_template(layout)) + '"""')
            if stop := _stop(tokenizer, layout):
                self._lines.append(f'PARAMETER stop "{stop}"')
        elif tokenizer.chat_template:
            self.notes.append(
                "The chat template cannot be said in Ollama's terms, so the Modelfile has none, "
                "and Ollama may put another in its place. llama.cpp uses the model's own."
            )
        for name, theirs in _SAMPLING.items():
            if type(value := generation.get(name, "")) in (int, float) and 0 <= value < 2**31:
                self._lines.append(f"PARAMETER {theirs} {int(value) if name == 'top_k' else value}")

    def text(self, gguf_name: str) -> str:
        return "\n".join([f'FROM "./{gguf_name}"', *self._lines, ""])
