"""Old arguments: those without a meaning here get one notice, and misspelled ones an error."""

import difflib
import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import transformers

from saliq.conversion.locating import locate
from saliq.core.errors import SettingsError
from saliq.schemes import PER_CHANNEL
from saliq.schemes.integer import IntegerScheme

logger = logging.getLogger("saliq")
_noticed: set[tuple[str, str]] = set()
_PILE_NAMES = ("pileval", "mit-han-lab/pile-val-backup")
_BITS = range(2, 9)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnknownArgumentError(SettingsError, TypeError):
    """Also a `TypeError`, as Python's own complaint about a keyword is."""


def ignore(call: str, **was_given: object) -> None:
    """Say, once in a process, that the arguments for which `was_given` is true do nothing."""
    names = [name for name, given in was_given.items() if given and (call, name) not in _noticed]
    _noticed.update((call, name) for name in names)
    if names:
        logger.warning("%s: saliq has no use for %s, and goes on without.", call, ", ".join(names))


def ignoring_if_set(name: str) -> Callable[[_Function], _Function]:
    """For a switch that is on by default: it gets its notice only if the caller spells it out."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            ignore(function.__name__, **{name: given.get(name)})
            return result

        return cast(_Function, call)

    return decorate


def refuse_unknown(call: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UnknownArgumentError(f"{call} does not know {name!r}.{hint}")


def scheme_of(
    w_bit: int, zero_point: bool = True, q_group_size: int = PER_CHANNEL
) -> IntegerScheme:
    if w_bit not in _BITS:
        raise SettingsError(f"w_bit must be from {_BITS[0]} to {_BITS[-1]}, not {w_bit!r}.")
    return IntegerScheme(w_bit, q_group_size if q_group_size > 0 else PER_CHANNEL, not zero_point)


def scheme_of_config(w_bit: int, q_config: dict[str, Any]) -> IntegerScheme:
    refuse_unknown("q_config", q_config, ("zero_point", "q_group_size"))
    return scheme_of(w_bit, **q_config)


def calibration_of(calib_data: Any) -> Any:
    """The sample of the Pile that both projects download becomes the embedded corpus."""
    return None if isinstance(calib_data, str) and calib_data in _PILE_NAMES else calib_data


def needs_remote_code(path: str | Path) -> bool:
    """Both projects trust a model's own code. It is run only where transformers has none.

    Most such code was written for transformers 4, and has a maintained counterpart by now.
    """
    config = locate(path).config
    is_known = str(config.get("model_type")) in transformers.CONFIG_MAPPING and all(
        hasattr(transformers, str(name)) for name in config.get("architectures") or ()
    )
    return "auto_map" in config and not is_known
