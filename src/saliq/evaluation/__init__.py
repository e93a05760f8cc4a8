"""Scoring a quantized model against its original, or on public benchmarks."""

from saliq.evaluation.scores import Evaluation, Score
from saliq.evaluation.scoring import evaluate, evaluate_each
from saliq.evaluation.tasks import TaskScores, run_tasks

__all__ = ["Evaluation", "Score", "TaskScores", "evaluate", "evaluate_each", "run_tasks"]
