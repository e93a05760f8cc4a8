"""What a chat template puts around each message, found by rendering it.

Ollama takes templates in Go's language and not in Jinja, so the template itself cannot be given.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

START, END = "start", "end"
TODAY = "\ue000today\ue000"  # Characters for private use, which no template has.
# Otherwise the day of the conversion would stay in every prompt. The newline is trimmed.
_UNDATED = "{% macro strftime_now(format) %}" + TODAY + "{% endmacro %}\n"
_CONTENT = re.compile("\ue000(system|user|assistant)\\d\ue000")
_TURNS = ("user", "assistant", "user", "assistant", "user")

Gaps = dict[tuple[str, str], str]  # the text between the contents of two roles' messages


@dataclass
class ChatLayout:
    gaps: Gaps = field(default_factory=dict)
    system_comes_last: bool = False  # just before the last question, and not before the first
    without_thinking: str | None = None  # what ends the prompt then, if that differs


def _contents(roles: Sequence[str]) -> list[str]:
    return [f"\ue000{role}{index}\ue000" for index, role in enumerate(roles)]


def _render(tokenizer: Any, roles: Sequence[str], **options: Any) -> str | None:
    messages = [{"role": r, "content": c} for r, c in zip(roles, _contents(roles), strict=True)]
    options |= {"tokenize": False, "add_generation_prompt": True}
    try:
        template = _UNDATED + tokenizer.get_chat_template()
        return tokenizer.apply_chat_template(messages, chat_template=template, **options)
    except Exception:  # A template can raise anything.
        return None


def _gaps(prompt: str) -> list[tuple[tuple[str, str], str]]:
    pieces = _CONTENT.split(prompt)
    return list(zip(itertools.pairwise([START, *pieces[1::2], END]), pieces[::2], strict=True))


def _learn(layout: ChatLayout, prompt: str | None, roles: Sequence[str]) -> bool:
    """Whether the prompt has each message once, and agrees with all that was seen before."""
    contents = _contents(roles)
    if layout.system_comes_last and roles[0] == "system":
        contents.insert(-1, contents.pop(0))
    if prompt is None or [found[0] for found in _CONTENT.finditer(prompt)] != contents:
        return False
    return all(layout.gaps.setdefault(pair, text) == text for pair, text in _gaps(prompt))


def observe(tokenizer: Any) -> ChatLayout | None:
    """`None` if what surrounds a message depends on more than its neighbours' roles."""
    plain = [_TURNS[:count] for count in (1, 3, 5)]
    with_system = [("system", *roles) for roles in plain]
    longest = _render(tokenizer, with_system[-1]) or ""
    order = _CONTENT.findall(longest)
    layout = ChatLayout(system_comes_last=order[-2:-1] == ["system"])
    conversations = plain + with_system if "system" in order else plain
    if not all(_learn(layout, _render(tokenizer, roles), roles) for roles in conversations):
        return None
    for roles in (("assistant", "user"), ("system", "assistant", "user")):
        greeted = replace(layout, gaps=dict(layout.gaps))  # Not every template lets it speak first.
        layout = greeted if _learn(greeted, _render(tokenizer, roles), roles) else layout
    # Where a system message stood between two of one role.
    layout.gaps |= {(role, role): "\n\n" for role in ("user", "assistant")}
    if "system" not in order:  # The model has no such role, so the text opens the first question.
        layout.gaps |= {(START, "system"): layout.gaps[START, "user"], ("system", "user"): "\n\n"}
    if quick := _render(tokenizer, plain[0], enable_thinking=False):
        ending = _CONTENT.split(quick)[-1]
        layout.without_thinking = None if ending == layout.gaps["user", END] else ending
    return layout
