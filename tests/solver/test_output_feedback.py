import itertools

import pytest
import torch

from saliq.quantization.plan.widths import Claim, allocate
from saliq.recipe.efforts import BEST
from saliq.schemes.ggml import TYPES
from saliq.schemes.integer import IntegerScheme
from saliq.solver import cholesky, output_feedback
from saliq.solver.output_feedback import COARSE_DAMPINGS, ONE_DAMPING, Bands
from saliq.solver.replay import finished
from saliq.solver.solve import Part, solving_parts
from saliq.solver.statistics import Accumulator


def gradient_halves(shared):
    """Two bands of 32 outputs. Most of a gradient lies in four directions, `shared` or not."""
    torch.manual_seed(0)
    directions = torch.randn(1 if shared else 2, 2, 4, 32)
    gradients = torch.randn(2, 2, 300, 4) @ directions + 0.3 * torch.randn(2, 2, 300, 32)
    return gradients.mT @ gradients


def confirmed(halves, turns, is_tuned=False):
    dampings = COARSE_DAMPINGS if is_tuned else ONE_DAMPING
    (found,) = output_feedback.confirmed([halves], turns, dampings)
    return found


def layer(device="cpu"):
    torch.manual_seed(1)
    weight, tokens = torch.randn(256, 88).to(device), torch.randn(500, 256).to(device)
    accumulator = Accumulator(weight, torch.float32, with_drift=True)
    accumulator.add(tokens, 1.05 * tokens, None)
    return weight, accumulator.finish()


def solved(all_bands, at_once=None):
    weight, statistics = layer()
    part = Part(IntegerScheme(4, 32), slice(None), all_bands, slice(None))
    (found,) = finished(
        solving_parts(weight, statistics, [part], BEST, None, outputs_at_once=at_once)
    )
    return found.aim - found.quantized.dequantize().T


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_parts_that_are_solved_together_get_what_they_would_alone(device):
    band = confirmed(gradient_halves(shared=True), 16)[:1].to(device)
    parts = [
        Part(TYPES["Q4_K"], slice(0, 32), [Bands(0, band)], slice(None)),
        Part(TYPES["Q6_K"], slice(32, 40), [], slice(None)),
        Part(TYPES["IQ4_XS"], slice(40, 88), [Bands(8, band)], slice(4, 48)),
        Part(TYPES["Q3_K"], slice(0, 64), [Bands(0, band), Bands(32, band)], slice(None)),
    ]

    def weights(parts):
        found = finished(
            solving_parts(*layer(device), parts, BEST, None, has_room_for_all=len(parts) > 1)
        )
        return [solution.quantized.dequantize() for solution in found]

    alone = [weights([part])[0] for part in parts]
    assert [len(weight) for weight in alone] == [32, 8, 44, 64]
    for _ in range(3):
        torch.testing.assert_close(weights(parts), alone, rtol=0, atol=0)


def test_turns_move_the_error_to_where_it_is_not_felt():
    moments = confirmed(gradient_halves(shared=True), 16)
    plain, guided = solved([]), solved([Bands(8, moments)])

    def felt(miss):
        bands = miss[:, 8:72].unflatten(1, (2, 32)).transpose(0, 1)
        return ((bands @ moments) * bands).sum()

    assert felt(guided) < 0.5 * felt(plain)
    outside = [*range(8), *range(72, 88)]
    torch.testing.assert_close(guided[:, outside], plain[:, outside])
    torch.testing.assert_close(solved([Bands(8, moments)], at_once=8), guided)


def test_moments_that_held_out_tokens_do_not_confirm_are_dropped():
    assert confirmed(gradient_halves(shared=False), 16) is None
    assert confirmed(torch.zeros(2, 1, 8, 8), 16) is None
    mixed = torch.stack([gradient_halves(True)[:, 0], gradient_halves(False)[:, 1]], 1)
    assert [int(band.count_nonzero()) for band in confirmed(mixed, 16)] == [
        32 * 32,
        32,
    ]


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_wide_band_is_judged_by_probes_as_by_all_its_errors(monkeypatch, is_shared):
    directions = torch.randn(1 if is_shared else 2, 1, 200, 640)
    gradients = torch.randn(2, 1, 2000, 200) @ directions + 10 * torch.randn(2, 1, 2000, 640)
    learned, held_out = gradients.mT @ gradients
    probed = output_feedback._held_out_costs(learned, held_out, 12)
    monkeypatch.setattr(output_feedback, "_WIDEST_TRIED_WHOLE", 640)
    exact = output_feedback._held_out_costs(learned, held_out, 12)
    assert float(probed) == pytest.approx(float(exact), rel=0.02)
    assert (exact < 0.9 * held_out[0].trace()) == is_shared


def test_linears_that_are_tried_together_get_what_they_would_alone():
    linears = [gradient_halves(True), gradient_halves(False), gradient_halves(True)[:, 1:] ** 3]
    alone = [confirmed(halves, 6, is_tuned=True) for halves in linears]
    assert [moments is None for moments in alone] == [False, True, False]
    together = output_feedback.confirmed(linears, 6, COARSE_DAMPINGS)
    torch.testing.assert_close(together, alone)


@pytest.mark.parametrize("edges", [(0, 5, 11, 16), (0, 0, 1, 1, 16), (0, 16)])
def test_a_block_factor_leaves_only_its_blocks(edges):
    inputs = torch.randn(2, 40, 16)
    moments, panels = inputs.mT @ inputs, [slice(*pair) for pair in itertools.pairwise(edges)]
    found = cholesky.block_factor(lambda _: moments.clone(), panels)
    within = torch.block_diag(*(torch.ones(2 * [p.stop - p.start]) for p in panels)).bool()
    inverse = (found.tril().masked_fill(within, 0) + torch.eye(16)).inverse()
    assert (inverse.mT @ moments @ inverse).masked_fill(within, 0).abs().max() < 1e-4


def test_damping_follows_how_well_the_halves_agree():
    alike, unlike = gradient_halves(shared=True), gradient_halves(shared=False)
    halves = torch.stack([alike[:, 0], alike[:, 1] + 3 * unlike[:, 1]], 1)
    tuned, usual = (confirmed(halves, 16, is_tuned) for is_tuned in (True, False))
    clear, noisy = tuned[:, 0, 0] / usual[:, 0, 0]
    assert clear < 1 < noisy
    assert torch.equal(tuned.triu(1), usual.triu(1))


def test_a_ranks_share_grows_to_whole_bands():
    moments = torch.randn(4, 8, 8)
    all_bands = [Bands(4, moments), Bands(40, moments)]
    reach, (bands,) = output_feedback.covering(all_bands, slice(13, 30))
    assert (reach, bands.start) == (slice(12, 36), 0)
    assert torch.equal(bands.moments, moments[1:])
    reach, (bands,) = output_feedback.covering(all_bands, slice(1, 12))
    assert (reach, bands.start, bands.stop) == (slice(1, 12), 3, 11)
    assert output_feedback.covering(all_bands, slice(36, 40)) == (slice(36, 40), [])


@pytest.mark.parametrize(("outputs", "width"), [(4096, 512), (576, 192), (40, 40), (11008, 256)])
def test_bands_hold_whole_heads(outputs, width):
    assert output_feedback.band_width(outputs, 512) == width


def test_bits_go_where_they_spare_most():
    sizes, errors = [2, 3, 4, 8], [25, 4.6, 1, 0.003]
    claims = [Claim(sizes, [weight * error for error in errors]) for weight in (1.0, 1000.0, 0.01)]
    assert allocate(claims, 14) == [2, 3, 0]
    assert allocate(claims, 9) == [1, 2, 0]
    assert allocate(claims, 100) == [3, 3, 3]


def test_a_poor_step_does_not_hide_a_good_one_behind_it():
    claims = [Claim([0, 1, 2], [10, 9.9, 0]), Claim([0, 2], [5, 0])]
    assert allocate(claims, 2) == [2, 0]
