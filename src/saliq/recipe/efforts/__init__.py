"""How hard a run tries: a record for each `--effort`. Other code reads these, and not the names."""

from saliq.recipe.efforts.awq import AWQ
from saliq.recipe.efforts.base import Effort
from saliq.recipe.efforts.best import BEST
from saliq.recipe.efforts.fast import FAST
from saliq.recipe.efforts.maximal import MAX
from saliq.recipe.efforts.rtn import RTN
from saliq.recipe.efforts.standard import STANDARD

EFFORTS = {effort.name: effort for effort in (RTN, AWQ, FAST, STANDARD, BEST, MAX)}


def stored_effort(name: object) -> Effort:
    """As a report names it. Of one that this release lacks, nothing special is assumed."""
    return EFFORTS.get(str(name), Effort(name=str(name)))
