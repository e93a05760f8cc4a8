"""`saliq generate`: answer one prompt."""

from typing import Annotated

import typer

from saliq.cli import replying
from saliq.cli.options import Device, TrustRemoteCode
from saliq.cli.starting import open_soon
from saliq.core.errors import SettingsError

_ENDINGS = {
    "limit": "Stopped after {} tokens. --max-new-tokens allows more.",
    "context": "Stopped after {} tokens: the model's context is full.",
}


def generate(
    model: replying.Model,
    prompt: Annotated[str, typer.Option(help="What to answer or continue.")],
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A picture to show. May be repeated.")
    ] = None,
    video: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A video, or a folder of its frames. May be repeated."),
    ] = None,
    frames: Annotated[
        int | None, typer.Option(help="Frames to take from a video. Default: the model's, or 8.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="Longest reply. Default: the model's, or 256.")
    ] = None,
    temperature: replying.Temperature = None,
    top_p: replying.TopP = None,
    seed: replying.Seed = None,
    system: replying.System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt without the chat template.")
    ] = False,
    draft: replying.Draft = "lookup",
    kv_cache: replying.KvCache = "auto",
    device: Device = "auto",
    dtype: replying.Dtype = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Stream a model's reply to a prompt, which may come with images and video."""
    if frames is not None and not video:
        raise SettingsError("--frames needs --video.")
    open_soon(model)

    from saliq.cli.drafts import DraftChoice
    from saliq.core.devices import resolve_device
    from saliq.engine.core import max_reply_tokens, stream_reply
    from saliq.engine.prompt import Prompter
    from saliq.engine.sampling import SamplingParams
    from saliq.runtime.dtypes import parse_dtype
    from saliq.runtime.loading import SavedModel
    from saliq.vision.images import read_image

    sampling = SamplingParams(
        max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    chosen_dtype, chosen_device = parse_dtype(dtype), resolve_device(device)
    saved = SavedModel(model, trust_remote_code)
    saved.require_language_model()
    prompter = Prompter(saved.root, trust_remote_code)
    images = [read_image(name) for name in image or ()]
    videos = [prompter.read_video(name, frames) for name in video or ()]
    asked = prompter.encode_turn([*images, *videos, prompt], system, raw)
    saved.require_tokens(asked.ids)
    max_reply_tokens(saved.config, asked.ids)
    drafts = DraftChoice(draft, saved)
    loaded = saved.load(chosen_dtype, chosen_device)
    is_fp8, drafter = kv_cache == "fp8", drafts.load(loaded)
    try:
        with asked.reply_filter.showing(replying.show) as show:
            reply = stream_reply(
                loaded, prompter.tokenizer, asked.ids, sampling, show, asked.extras, is_fp8, drafter
            )
    finally:
        replying.show("\n")
    if reply.ended_by in _ENDINGS:
        replying.remark(_ENDINGS[reply.ended_by].format(len(reply.tokens)))
