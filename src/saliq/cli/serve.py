"""`saliq serve`: answer OpenAI's API over HTTP."""

import gc
import importlib.util
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from saliq.cli.options import Device, TrustRemoteCode
from saliq.cli.replying import Draft, Dtype, KvCache, MaxContext, Model, remark
from saliq.cli.starting import open_soon
from saliq.core.errors import SettingsError
from saliq.core.files import parse_bytes
from saliq.serving.listening import listen, url_of

if TYPE_CHECKING:
    from saliq.serving.server import Server

_LIBRARIES = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")
_KEY_VARIABLE = "SALIQ_API_KEY"


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(help=f"What clients must send. Default: ${_KEY_VARIABLE}, or none."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model's name in the API. Default: its own.")
    ] = None,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, help="Most replies written at a time. Default: 256 on a GPU, or 16."),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Replies that may wait for those.")] = 1024,
    max_context: MaxContext = None,
    kv_cache: KvCache = "auto",
    kv_cache_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Such as 8GiB. Default: most of what is free."),
    ] = None,
    draft: Draft = "lookup",
    drain_seconds: Annotated[
        int, typer.Option(min=0, max=86400, help="How long requests may go on after SIGTERM.")
    ] = 60,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs, and a chat page."""
    _require_libraries()
    key = _checked_key(os.environ.get(_KEY_VARIABLE) if api_key is None else api_key)
    cache_bytes = (
        None if kv_cache_memory is None else parse_bytes(kv_cache_memory, "--kv-cache-memory")
    )
    with listen(host, port) as listener:
        open_soon(model)
        from saliq.cli.drafts import DraftChoice
        from saliq.core.devices import resolve_device
        from saliq.engine.core import usable_context
        from saliq.engine.prompt import Prompter
        from saliq.runtime.dtypes import parse_dtype
        from saliq.runtime.loading import SavedModel
        from saliq.serving.server import Server, ServerSettings

        chosen_dtype, chosen_device = parse_dtype(dtype), resolve_device(device)
        saved = SavedModel(model, trust_remote_code)
        saved.require_language_model()
        prompter = Prompter(saved.root, trust_remote_code)
        names = (name,) if name else (_own_name(model), model)
        context = usable_context(saved.config, max_context)
        settings = ServerSettings(
            names, context, max_batch, max_queue, drain_seconds, key, cache_bytes, kv_cache == "fp8"
        )
        drafts = DraftChoice(draft, saved)
        loaded = saved.load(chosen_dtype, chosen_device)
        server = Server(listener, loaded, prompter, settings, drafts.load(loaded))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        if key is None and not server.is_local:
            remark("There is no --api-key, so anyone who can reach this port can use the model.")
        if server.context < context:
            remark(
                f"The KV cache holds {server.context:,} tokens, not the {context:,} of a whole "
                "context. --kv-cache fp8 or --kv-cache-memory makes room for more."
            )
        remark(
            f"Serving {names[0]} at {url_of(listener)} "
            f"({server.context:,} tokens of context; {_manner(server)})."
        )
        gc.freeze()  # A full collection would walk through all that was imported, in mid-reply.
        try:
            server.run()
        finally:
            gc.unfreeze()


def _require_libraries() -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise SettingsError(
            f"`saliq serve` needs {', '.join(missing)}. In saliq's clone: pip install '.[serve]'"
        )


def _checked_key(key: str | None) -> str | None:
    """An empty key is most likely a variable that was never set, so it does not mean no key."""
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise SettingsError(
            f"The API key (--api-key or {_KEY_VARIABLE}) must be printable ASCII, and not empty."
        )
    return key


def _own_name(model: str) -> str:
    path = Path(model).expanduser()
    return Path(os.path.abspath(path)).name if path.exists() else model  # noqa: PTH100


def _manner(server: "Server") -> str:
    runner = server.engine.runner
    if runner.is_batching:
        return f"batches of up to {runner.max_batch}"
    if runner.max_batch > 1:
        return f"this model cannot be batched, so up to {runner.max_batch} replies take turns"
    return "one reply at a time"
