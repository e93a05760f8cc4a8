"""What the figures come to, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass

from saliq.recipe.efforts import stored_effort
from saliq.reporting.account import Account
from saliq.reporting.coverage import FEW_TOKENS, Coverage


@dataclass(frozen=True)
class Band:
    most_kl: float
    label: str
    headline: str
    advice: str
    tone: str


BANDS = (
    Band(
        0.02, "Very close", "Very close to the original", "Few uses will tell them apart.", "good"
    ),
    Band(
        0.10,
        "Close",
        "Close to the original",
        "Expect other wording now and then, and much the same ability.",
        "good",
    ),
    Band(
        0.30,
        "Changed",
        "Noticeably changed",
        "Try it on your own task first. More bits or a smaller --group-size would bring it closer.",
        "fair",
    ),
    Band(
        float("inf"),
        "Far",
        "Far from the original",
        "Expect clearly worse answers. Quantize again with more bits.",
        "poor",
    ),
)
_NOT_TEXT = "random tokens"
_LAGGING = 2  # times the overall KL
_STARVED_SHARE = 0.05
_FEW_CALIBRATION_TOKENS = 8192


@dataclass(frozen=True)
class Verdict:
    headline: str
    reason: str
    band: Band | None
    concerns: list[str]


def band_of(kl: float) -> Band:
    return next(band for band in BANDS if kl <= band.most_kl)


def _concerns(account: Account, coverage: Coverage | None) -> Iterator[str]:
    is_wanting = account.score is not None and band_of(account.score.kl).tone != "good"
    advice = stored_effort(account.recipe.get("effort")).advice
    if advice and (is_wanting or account.is_plain_rounding):
        yield advice
    for kind, score in account.scores.items():
        overall = account.score.kl if account.score else score.kl
        if score.kl > _LAGGING * overall and band_of(score.kl).tone != "good":
            yield f"On {kind} text, the KL is {score.kl:.3f}: over twice that of the whole."
    if 0 < (tokens := account.calibration_tokens or 0) < _FEW_CALIBRATION_TOKENS:
        yield f"It was calibrated on only {tokens:,} tokens. More text would bring it closer."
    if coverage and coverage.starved > _STARVED_SHARE * coverage.experts:
        yield (
            f"{coverage.starved:,} of {coverage.experts:,} experts saw fewer than {FEW_TOKENS} "
            "calibration tokens. More --samples, or more varied text, would reach more of them."
        )
    for engine, findings in account.engines.items():
        if any(finding.fatal for finding in findings):
            yield f"{engine} would not load it as it is."
    yield from account.warnings


def _why_unmeasured(account: Account) -> str:
    if account.score:
        return "The model came without a tokenizer, so it was scored only on random tokens."
    if account.layers:
        return "The run recorded no KL, as happens when a model has no head to predict with."
    if account.is_converted:
        return "A conversion measures nothing. The folder that it was made from may have a report."
    return "No report of saliq's stands beside this checkpoint."


def judge(account: Account, coverage: Coverage | None) -> Verdict:
    concerns, score = list(_concerns(account, coverage)), account.score
    if (done := account.finished_blocks) is not None:
        reason = (
            f"{done:,} {'block is' if done == 1 else 'blocks are'} done. Repeat the run's command "
            "to go on; the KL is measured at its end."
        )
        return Verdict("Not finished", reason, None, concerns)
    if score is None or set(account.scores) == {_NOT_TEXT}:
        return Verdict("Quality not measured", _why_unmeasured(account), None, concerns)
    band = band_of(score.kl)
    reason = (
        f"On text that it was not calibrated on, it picks the same next token {score.top1:.1%} of "
        f"the time. {band.advice}"
    )
    return Verdict(band.headline, reason, band, concerns)
