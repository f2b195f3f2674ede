"""Newton-Schulz on the Gram matrix and in blocks, against the plain steps in fp64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import Given
from oracles import newton_schulz as plain
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from dist_mars import Mars, ShardedMars
from dist_mars.algorithm import newton_schulz
from dist_mars.algorithm.preconditioners import norm_floor
from dist_mars.kernels.foreach import ForeachKernel

USUAL = 3.4445, -4.7750, 2.0315
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def ours(matrices, dtype, steps=5, coefficients=USUAL):
    """A GPU multiplies in fp16, and some CPUs in bf16."""
    floor = norm_floor(torch.ones(len(matrices)))
    with (
        mock.patch.object(newton_schulz, "product_dtype", return_value=dtype),
        mock.patch.object(newton_schulz, "_block_width", return_value=40),
    ):
        return newton_schulz.orthogonalize(matrices, steps, coefficients, floor).double()


def with_outliers(*shape):
    return (torch.randn(shape) * torch.randn(shape[-1]).exp()).bfloat16()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 96, 96), (2, 90, 300), (1, 300, 90), (3, 1, 50)])
def test_any_steps_and_coefficients_follow_the_plain_rule(shape, dtype):
    matrices, tolerance = with_outliers(*shape), 0.008 if dtype == torch.float32 else 0.04
    for steps, coefficients in [*((n, USUAL) for n in (0, 1, 2, 4, 5)), (9, (1.5, -0.5, 0.0))]:
        for result, matrix in zip(ours(matrices, dtype, steps, coefficients), matrices):
            expected = plain(matrix.double(), steps, coefficients)
            assert (result - expected).norm() <= tolerance * expected.norm(), steps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64, 64), (64, 512), (512, 64)])
def test_no_scale_or_rank_gives_an_inf_and_a_tiny_matrix_keeps_its_step(shape, dtype):
    matrix, rows, cols = with_outliers(*shape), *shape
    scaled = ours(torch.stack([matrix * 2.0**n for n in (0, -100, -40, 40, 110)]), dtype)
    assert all(torch.equal(result, scaled[0]) for result in scaled)
    rank_one = with_outliers(rows)[:, None] * with_outliers(cols)
    odd = torch.stack([rank_one, torch.ones_like(matrix), torch.eye(*shape).bfloat16(), 0 * matrix])
    for steps in 5, 30:
        result = ours(odd, dtype, steps)
        assert torch.linalg.matrix_norm(result, 2).max() < 1.3 and not result[-1].any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_low_rank_in_a_few_rows_does_not_overshoot(dtype):
    """Three steps on one Gram matrix in bf16, with more after them, reach 1e7 on these."""
    rows = torch.randn(400, 32, 2) * (2 * torch.randn(400, 32, 1)).exp()
    matrices = rows @ (torch.randn(400, 2, 64) * torch.rand(400, 2, 1))
    assert torch.linalg.matrix_norm(ours(matrices.bfloat16(), dtype), 2).max() < 1.3


def test_fp16_keeps_a_quiet_row():
    matrix = torch.randn(1, 64, 256).bfloat16()
    matrix[0, 3] *= 2.0**-19  # after normalising, as small as 1e-4 of a row in a large matrix
    expected = plain(matrix[0].double(), 5, USUAL)[3]
    assert torch.cosine_similarity(ours(matrix, torch.float16)[0, 3], expected, 0) > 0.98


def test_coefficients_that_let_values_grow_are_kept_out_of_fp16():
    assert newton_schulz._is_bounded(USUAL, 100)
    assert not newton_schulz._is_bounded((8.3, -23.6, 17.3), 5)
    on_a_gpu = torch.empty(1, 8, 8, device="meta")
    assert newton_schulz.product_dtype(on_a_gpu, False) == torch.bfloat16


def test_a_layer_of_gpt2_takes_under_065_of_the_plain_flops():
    shapes = [(768, 768)] * 4 + [(3072, 768), (768, 3072)]
    with FlopCounterMode(display=False) as counter:
        for shape in shapes:
            newton_schulz.orthogonalize(torch.ones(1, *shape).bfloat16(), 5, USUAL, torch.ones(1))
    assert counter.get_total_flops() < 0.65 * (4 * 30 + 2 * 90) * 768**3


def steps_of_idle_and_tiny(optimizer, weights, backward):
    """From step 3 on, matrix 0 has no gradient. Matrix 1's is tiny, and zero in most rows."""
    torch.manual_seed(0)
    sizes = []
    for step in range(45):
        grads = 1e-3 * torch.randn(3, 40, 16)
        grads[0] *= step < 3
        grads[1] *= 1e-24 * (torch.arange(40) < 10)[:, None]
        before = weights().clone()
        backward(grads)
        optimizer.step()
        optimizer.zero_grad()
        sizes.append((weights() - before).flatten(1).norm(dim=1).cpu())
    return torch.stack(sizes)


MUON = dict(lr=1.0, mars_type="muon", betas=(0.6, 0.95), gamma=0.0, clip_threshold=None)


def check_against_torchs_muon(sizes):
    params = list(torch.zeros(3, 40, 16))
    muon = torch.optim.Muon(params, 1.0, 0, 0.6, adjust_lr_fn="match_rms_adamw")
    theirs = steps_of_idle_and_tiny(
        muon, lambda: torch.stack(params), lambda gs: list(map(setattr, params, ["grad"] * 3, gs))
    )
    moving, torch_moving = (each[:, 0] > 0.01 * each[0, 0] for each in (sizes, theirs))
    assert moving[:10].all() and moving.sum() <= torch_moving.sum() < 45
    assert (sizes[:, 1] > 0.6 * sizes[:, 2]).all()


@pytest.mark.parametrize("stacked", [False, True])
def test_an_idle_matrix_comes_to_rest_and_a_tiny_gradient_does_not(kernel, stacked):
    device, select = kernel
    stack = torch.zeros(3, 40, 16, device=device)
    params = [stack] if stacked else list(stack)

    def backward(grads):
        for param, grad in zip(params, [grads] if stacked else grads):
            param.grad = grad.to(device)

    optimizer = Mars(params, stacked=stacked, **MUON, **select)
    check_against_torchs_muon(steps_of_idle_and_tiny(optimizer, lambda: stack, backward))


@pytest.mark.ranks(4)
def test_so_do_experts_that_the_ranks_split_and_they_stay_on_the_fused_kernel():
    ddp = DistributedDataParallel(Given(torch.zeros(3, 40, 16)))
    (stack,) = ddp.parameters()
    with mock.patch("dist_mars.sharding.ddp.partition.LARGE", 1):
        optimizer = ShardedMars([stack], stacked=True, **MUON)
        optimizer.register_ddp(ddp)
        ForeachKernel.bind = None
        sizes = steps_of_idle_and_tiny(optimizer, stack.detach, lambda g: ddp(g).backward())
        assert optimizer.state[stack]["exp_avg"].to_local().shape == (
            3,
            40 // dist.get_world_size(),
            16,
        )
        assert "foreach" not in optimizer.kernel
    check_against_torchs_muon(sizes)
