"""AutoAWQ and llm-awq install a package named `awq` too, and pip lets them overwrite each other."""

import logging
from importlib import metadata

_OLD_DISTRIBUTIONS = ("autoawq", "awq")


def _is_installed(name: str) -> bool:
    try:
        metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return False
    return True


def warn_of_old_distributions() -> None:
    if found := [name for name in _OLD_DISTRIBUTIONS if _is_installed(name)]:
        logging.getLogger("saliq").warning(
            "%s is installed beside saliq, and both provide the package `awq`, so its files may "
            "be a mix of the two. To fix that, in saliq's clone: "
            "pip uninstall -y %s && pip install --force-reinstall --no-deps .",
            " and ".join(found),
            " ".join(found),
        )
