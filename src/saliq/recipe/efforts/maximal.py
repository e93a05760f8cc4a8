"""The best effort, whose steps are then tuned by gradient on text that the model writes."""

from dataclasses import replace

from saliq.recipe.efforts.best import BEST

MAX = replace(BEST, name="max", tunes_steps=True, own_rows_per_sample=8)
