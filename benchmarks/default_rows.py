"""The calibration rows of a run with no flags, so that other tools can be given the same."""

from saliq.calibration.preparation import prepare
from saliq.recipe.efforts import STANDARD

ROW_LENGTH = 512


def default_rows(tokenizer):
    sizes = {"samples": STANDARD.samples, "seq_len": ROW_LENGTH, "vocab_size": len(tokenizer)}
    return prepare(None, tokenizer, seed=0, **sizes).rows
