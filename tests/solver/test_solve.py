"""The solver's steps against their definitions."""

import pytest
import torch

from saliq.recipe.efforts import AWQ, RTN, STANDARD
from saliq.schemes.base import Grid, Scheme
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.named import SCHEMES
from saliq.solver import cholesky, drift, rounding
from saliq.solver.hessian import Hessian
from saliq.solver.replay import finished
from saliq.solver.rounded_inputs import rounded_under
from saliq.solver.scales import ScaleRules
from saliq.solver.solve import choose_scale, error_energies, solve
from saliq.solver.statistics import Accumulator, Statistics

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEME = IntegerScheme(4, 32)


class Unfused(IntegerScheme):
    has_fused_loops = False


class Float4(Scheme):
    """E2M1's uneven levels, of which the solver knows nothing but these methods."""

    MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    LEVELS = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)], device=DEVICE)
    largest_level = 6.0

    def levels(self, codes, zeros):
        return self.LEVELS[codes.long()]

    def nearest(self, in_steps, zeros):
        return (in_steps[..., None] - self.LEVELS).abs().argmin(-1).byte()

    def storable(self, steps):
        return steps.clamp(2**-6, 448).to(torch.float8_e4m3fn).float()

    def spanning(self, low, high):
        steps = self.storable(self.extent(low, high) / self.largest_level)
        return Grid(steps, torch.zeros_like(steps))

    def candidates(self, low, high):
        shrinks = (1.0, 0.9, 0.8)
        return self.spanning(*(torch.stack([end * s for s in shrinks]) for end in (low, high)))


def layer(inputs=128, outputs=40, seed=0):
    """A weight, and correlated inputs of uneven size."""
    torch.manual_seed(seed)
    mixing = torch.eye(inputs) + 0.15 * torch.randn(inputs, inputs)
    tokens = torch.randn(1500, inputs) @ mixing * torch.randn(inputs).exp()
    return torch.randn(inputs, outputs).to(DEVICE), tokens.to(DEVICE)


def statistics_of(weight, tokens, original=None):
    accumulator = Accumulator(weight, torch.float32, with_drift=original is not None)
    accumulator.add(tokens, original, None)
    return accumulator.finish()


def free(weight, ties=None):
    ones = torch.ones_like(weight[..., 0])
    return ScaleRules(ties, ones / 1e3, ones * 1e3, lambda scale: scale)


def output_error(weight, tokens, solution):
    rounded = solution.quantized.dequantize().mT / solution.scale[..., None]
    return float((tokens @ (rounded - weight)).square().sum())


@pytest.mark.parametrize(("inputs", "outputs"), [(448, 16), (64, 64)])
def test_statistics_over_uneven_batches(inputs, outputs):
    weight, tokens = layer(inputs, outputs)
    original = tokens + 0.1 * torch.randn_like(tokens)
    accumulator = Accumulator(weight, torch.float32, with_drift=True)
    for part in (slice(1), slice(1, 424), slice(424, None)):
        accumulator.add(tokens[part], original[part], None)
    found = accumulator.finish()
    expected = tokens.T @ tokens, tokens.abs().sum(0), tokens.T @ (original - tokens) @ weight
    for actual, total in zip((found.moments, found.magnitudes, found.drift), expected, strict=True):
        assert (actual - total / 1500).norm() < 1e-5 * actual.norm()


@pytest.mark.parametrize("stack", [(), (2,)])
def test_cholesky_across_panels(stack):
    torch.manual_seed(0)
    root = torch.randn(*stack, 1100 if DEVICE == "cuda" else 400, 1200, device=DEVICE)
    matrix = root @ root.mT + 100 * torch.eye(root.shape[-2], device=DEVICE)
    values = torch.randn_like(matrix[..., :5]).contiguous()
    solved = finished(cholesky.solving_in_place(lambda _: matrix.clone(), values.clone()))
    torch.testing.assert_close(matrix @ solved, values, atol=1e-3, rtol=0)


def test_drift_correction_moves_toward_the_original_outputs():
    weight, original = layer()
    tokens = original * 0.9
    corrected = finished(drift.correcting(weight, statistics_of(weight, tokens, original)))
    before, after = ((tokens @ w - original @ weight).norm() for w in (weight, corrected))
    assert after < 0.6 * before


def test_feedback_is_the_gptq_update():
    weight, tokens = layer(160)
    hessian = Hessian(statistics_of(weight, tokens))
    found = rounding.round_with_feedback(weight, hessian, SCHEME, sweeps=0)

    order = hessian.moments.diagonal().argsort(descending=True)
    inverse = torch.linalg.inv(hessian.moments.double())
    left, expected = weight.double(), torch.empty_like(weight)
    for k in order.tolist():
        step, zero = (t[:, k // 32].double() for t in (found.steps, found.zeros))
        expected[k] = code = ((left[k] / step).round() + zero).clamp(0, 15)
        left = left - inverse[:, k, None] / inverse[k, k] * (left[k] - (code - zero) * step)
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]
    assert (expected == found.codes.T).float().mean() > 0.99


def test_refining_only_lowers_the_error():
    weight, tokens = layer()
    hessian = Hessian(statistics_of(weight, tokens))
    errors = []
    for sweeps in range(3):
        miss = rounding.round_with_feedback(weight, hessian, SCHEME, sweeps).dequantize().T - weight
        errors.append((miss * (hessian.moments @ miss)).sum(0))
    assert (errors[1] <= errors[0] * 1.001).all() and (errors[2] <= errors[1] * 1.001).all()
    assert errors[2].sum() < 0.98 * errors[0].sum()


@pytest.mark.parametrize(
    "scheme", [SCHEME, IntegerScheme(4, -1), IntegerScheme(4, 64, symmetric=True)]
)
def test_each_step_earns_its_place(scheme):
    weight, tokens = layer()
    statistics = statistics_of(weight, tokens)

    def error(effort, rules):
        return output_error(weight, tokens, solve(weight, statistics, scheme, effort, rules))

    assert error(RTN, None) > error(AWQ, None) > error(AWQ, free(weight))
    assert error(AWQ, free(weight)) > error(STANDARD, free(weight))
    assert error(STANDARD, None) > error(STANDARD, free(weight))


def test_another_number_format_is_solved_on_its_own_grid():
    weight, tokens = layer()
    statistics, errors = statistics_of(weight, tokens), []
    for effort in (RTN, AWQ, STANDARD):
        solution = solve(
            weight,
            statistics,
            Float4(4, 32),
            effort,
            free(weight) if effort.scales_groups else None,
        )
        found = solution.quantized.rows(slice(None))
        assert torch.equal(found.steps.to(torch.float8_e4m3fn).float(), found.steps)
        in_steps = found.dequantize() / found.steps.repeat_interleave(32, 1)
        assert set(in_steps.abs().unique().tolist()) == set(Float4.MAGNITUDES)
        errors.append(output_error(weight, tokens, solution))
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("effort", [AWQ, STANDARD])
def test_scales_obey_ties_and_bounds(effort):
    weight, tokens = layer()
    ones = torch.ones_like(weight[:, 0])
    rules = ScaleRules(torch.arange(128, device=DEVICE) % 32, ones * 0.9, ones * 1.2, lambda s: s)
    scale = solve(weight, statistics_of(weight, tokens), SCHEME, effort, rules).scale.view(4, 32)
    assert (scale == scale[0]).all()
    assert scale.min() == 0.9 and 1.1 < scale.max() <= 1.2


def test_the_diagonal_alone_finds_as_good_a_scale_for_rounded_inputs():
    (weight, tokens), scheme = layer(), SCHEMES["w8a8"]
    found, errors = [], []
    for is_diagonal in (False, True):
        accumulator = Accumulator(weight, torch.float32, with_sample=True, is_diagonal=is_diagonal)
        accumulator.add(tokens, None, None)
        found.append(statistics := accumulator.finish())
        scale = choose_scale(weight, statistics, scheme, STANDARD, free(weight))
        errors.append(
            float(((rounded_under(scheme.inputs, scale, tokens) - tokens) @ weight).norm())
        )
    torch.testing.assert_close(found[1].moments, found[0].moments.diagonal().diag())
    unscaled = float(((scheme.inputs.rounded(tokens) - tokens) @ weight).norm())
    assert errors[1] < min(1.1 * errors[0], 0.6 * unscaled)


def test_energies_are_those_of_the_outputs():
    weight, tokens = layer()
    statistics = statistics_of(weight, tokens)
    solution = solve(weight, statistics, SCHEME, AWQ, free(weight))
    plain = solve(weight, statistics, SCHEME, RTN, None)
    expected = [float((tokens @ weight).square().sum())]
    expected += [output_error(weight, tokens, solved) for solved in (solution, plain)]
    found = error_energies(weight, solution, slice(None), statistics, SCHEME)
    assert found.tolist() == pytest.approx(expected, rel=1e-3)
    accumulator = Accumulator(weight, torch.float32, keeps_inputs=True)
    for batch in tokens.split([1, 0, 999, 500]):
        accumulator.add(batch, None, None)
    kept = accumulator.finish()
    found = error_energies(weight, solution, slice(None), kept, SCHEME)
    assert found.tolist() == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(kept.input_rms, statistics.input_rms)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("effort", [RTN, AWQ, STANDARD])
def test_stack_is_solved_like_its_matrices(effort, fused):
    scheme = SCHEME if fused else Unfused(4, 32)
    layers = [layer(160, 72, seed) for seed in range(3)]
    each = [statistics_of(weight, tokens, tokens * 1.02) for weight, tokens in layers]
    weights = torch.stack([weight for weight, _ in layers])
    rules = (lambda _: None) if effort is RTN else free
    stack = solve(weights, Statistics.stacked(each), scheme, effort, rules(weights))
    for index, statistics in enumerate(each):
        alone = solve(weights[index], statistics, scheme, effort, rules(weights[index]))
        torch.testing.assert_close(stack.scale[index], alone.scale, rtol=1e-3, atol=0)
        assert (stack.quantized.codes[index] == alone.quantized.codes).float().mean() > 0.97
