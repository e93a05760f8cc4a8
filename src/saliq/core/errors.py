"""Failures that the user can act on. The command line prints them without a traceback."""


class SaliqError(Exception):
    """Base class. The message names the cause and, where there is one, the fix."""


class SettingsError(SaliqError, ValueError):
    """An option is impossible, alone or for this model."""


class ModelError(SaliqError):
    """A model's files are missing, damaged or of a kind that cannot be handled."""


class CalibrationError(SaliqError, ValueError):
    """Calibration or evaluation text is empty, unreadable or ambiguous."""


class OutputError(SaliqError):
    """The output folder is in use, is not ours, or holds a different job."""


class ResourceError(SaliqError):
    """Memory or disk ran out, or would."""


class TeamError(SaliqError):
    """Another process of the same job has stopped, or cannot be reached."""


class VariantError(RuntimeError):
    """One variant of a kernel cannot be built, which says nothing of the others."""


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in one of ours."""
    text = str(error)
    if isinstance(error, KeyError) and len(error.args) == 1:
        # Its text is only the quoted key, unless a library has put a sentence in the key's place.
        (key,) = error.args
        text = key if isinstance(key, str) and " " in key else f"{key!r} was not found"
    lines = text.strip().splitlines()
    return lines[0] if lines else type(error).__name__
