"""`saliq chat`: talk to a model in the terminal."""

from pathlib import Path
from typing import Annotated

import typer

from saliq.cli.options import Device, TrustRemoteCode
from saliq.cli.replying import (
    Draft,
    Dtype,
    KvCache,
    MaxContext,
    Model,
    Seed,
    System,
    Temperature,
    TopP,
)
from saliq.cli.starting import open_soon


def chat(
    model: Model,
    system: System = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="Longest reply. Default: the model's, or what fits.")
    ] = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: Annotated[
        int | None,
        typer.Option(help="Sample from this many tokens; 0 is all. Default: the model's."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(help="Skip tokens under this share of the likeliest. Default: the model's."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="1 is none. Default: the model's.")
    ] = None,
    seed: Seed = None,
    max_context: MaxContext = None,
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep typed lines there for the up arrow.")
    ] = None,
    draft: Draft = "lookup",
    kv_cache: KvCache = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Talk to a model, and show it images and video."""
    open_soon(model)
    from saliq.cli.chat_history import ChatHistory
    from saliq.cli.chat_input import open_input
    from saliq.cli.chat_session import Session
    from saliq.cli.drafts import DraftChoice
    from saliq.core.devices import resolve_device
    from saliq.engine.cache.manager import CacheSettings
    from saliq.engine.core import Engine, usable_context
    from saliq.engine.sampling import SamplingParams
    from saliq.runtime.dtypes import parse_dtype
    from saliq.runtime.loading import SavedModel

    sampling = SamplingParams(
        max_new_tokens, temperature, top_p, seed, top_k, min_p, repetition_penalty
    )
    chosen_dtype, chosen_device = parse_dtype(dtype), resolve_device(device)
    saved = SavedModel(model, trust_remote_code)
    saved.require_language_model()
    context = usable_context(saved.config, max_context)
    conversation = ChatHistory(saved, sampling, context, system)
    drafts = DraftChoice(draft, saved)
    read_line = open_input(history)
    loaded, cache = saved.load(chosen_dtype, chosen_device), CacheSettings(is_fp8=kv_cache == "fp8")
    engine = Engine(loaded, conversation.prompter.tokenizer, 1, cache, drafts.load(loaded))
    Session(conversation, engine).run(read_line)
