"""What a command says before PyTorch is imported, which takes seconds."""

import os
import re
import sys
from pathlib import Path

from saliq.core.errors import ModelError
from saliq.core.text import printable

# A repository, or one of its GGUF files.
_MAYBE_ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/\w[\w./-]*\.gguf)?)?")


def open_soon(*models: str | None, is_quiet: bool = False) -> None:
    """Refuses a path that leads nowhere, and otherwise says what is being waited for."""
    given = [model for model in models if model]
    for model in given:
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (it takes `~nobody` as it is)
        if not (os.path.lexists(path) or _MAYBE_ON_THE_HUB.fullmatch(model)):
            raise ModelError(
                f"No such {'file' if path.suffix[1:2].isalpha() else 'folder'}: {path}"
            )
    if given and not is_quiet:
        print(printable(f"Opening {' and '.join(given)}."), file=sys.stderr, flush=True)
