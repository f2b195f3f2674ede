"""state_dtype and reduce_dtype."""

from unittest import mock

import pytest
import tensors
import torch
import torch.distributed as dist
from models import MODES, sharded, timm_run, train
from oracles import assert_same_training, params_of

from dist_mars import Mars, ShardedMars

BF16 = dict(state_dtype=torch.bfloat16)


def share_of_equal_bits(ours, theirs):
    """Rounding in fp32 now and then tips a bf16 value; other noise would change half of them."""
    states = [o.full_state_dict()["state"].values() for o in (ours, theirs)]
    return min(
        (a[name] == b[name]).float().mean()
        for a, b in zip(*states)
        for name in a
        if a[name].dtype == torch.bfloat16
    )


@pytest.mark.parametrize(
    "options", [dict(amsgrad=True), dict(mars_type="adamax", optimize_1d=True)]
)
def test_every_kernel_rounds_alike_and_stays_near_fp32(kernel, options):
    device, select = kernel
    shapes = [(90, 101), (300,)]
    ours = tensors.train(
        Mars(tensors.weights(shapes, device=device), **options, **BF16, **select), 3
    )
    reference = tensors.train(Mars(tensors.weights(shapes), **options, **BF16, foreach=False), 3)
    assert share_of_equal_bits(ours, reference) > 0.99
    assert_same_training(
        ours, tensors.train(Mars(tensors.weights(shapes), **options), 3), 3 * 2**-7
    )


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1])
def test_a_nan_with_every_bit_set_is_not_rounded_away(kernel, bits):
    device, select = kernel
    p = torch.zeros(4, 32, device=device)
    optimizer, p.grad = Mars([p], clip_threshold=None, **BF16, **select), torch.ones_like(p)
    p.grad.view(torch.int32)[3, 1] = bits
    optimizer.step()
    for name in "exp_avg", "exp_avg_sq", "last_grad":
        assert optimizer.state[p][name].isnan().nonzero().tolist() == [[3, 1]]


def test_a_slow_second_moment_still_decays():
    """Rounding to nearest would leave it where it is: 0.999 is 1 in bf16."""
    p = torch.zeros(100, 100)
    optimizer, p.grad = Mars([p], betas=(0.9, 0.999), gamma=0, **BF16), torch.zeros(100, 100)
    optimizer.step()
    v = optimizer.state[p]["exp_avg_sq"].fill_(1)
    for _ in range(700):
        optimizer.step()
    assert v.float().mean().item() == pytest.approx(0.999**700, rel=0.003)
    assert v.float().std() < 0.04


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.float32, {}, 12),
        (torch.float32, BF16, 6),
        (torch.bfloat16, {}, 14),
        (torch.bfloat16, BF16, 8),
        (torch.float16, {}, 16),
        (torch.float16, BF16, 10),
        (torch.float32, dict(mars_type="muon"), 8),
        (torch.float32, dict(mars_type="muon", **BF16), 4),
        (torch.bfloat16, dict(mars_type="lion"), 10),
        (torch.bfloat16, dict(mars_type="lion", **BF16), 6),
        (torch.float32, dict(exact=True), 12),
        (torch.float32, dict(exact=True, **BF16), 8),
        (torch.bfloat16, dict(exact=True), 12),
        (torch.bfloat16, dict(exact=True, **BF16), 8),
    ],
)
def test_bytes_per_parameter(dtype, options, expected):
    (entry,) = Mars(tensors.weights([(10, 10)], dtype), **options).state_dict()["state"].values()
    assert sum(t.untyped_storage().nbytes() for t in entry.values() if t.dim()) == 100 * expected


def test_checkpoints_load_across_state_dtypes():
    for saved, loaded in ({}, BF16), (BF16, {}):
        first = tensors.train(Mars(tensors.weights(), **saved), 3)
        second = Mars([p.detach().clone() for p in params_of(first)], **loaded)
        second.load_state_dict(first.state_dict())
        assert_same_training(second, first, 2**-8)
        moments = tensors.train(second, 1).state[params_of(second)[0]]["exp_avg"]
        assert moments.dtype == loaded.get("state_dtype", torch.float32)


@pytest.mark.ranks(3)
def test_noise_ignores_the_sharding():
    def weights():
        conv = tensors.weights([(20, 5, 3, 3)])[0].detach().to(memory_format=torch.channels_last)
        return [conv, *tensors.weights([(31, 17), (5, 60, 60)])]

    theirs = tensors.train(Mars(weights(), **BF16), 3)
    for select in {}, dict(foreach=False):
        assert (
            share_of_equal_bits(tensors.train(ShardedMars(weights(), **BF16, **select), 3), theirs)
            > 0.99
        )


@pytest.mark.ranks(3)
def test_bf16_halves_the_traffic():
    for mode in MODES[1:]:
        traffic = []
        for dtype in None, torch.bfloat16:
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
                ours = train(*sharded(mode, reduce_dtype=dtype), 1)
            traffic.append(sum(call.args[1].nbytes for call in sent.call_args_list))
            assert_same_training(ours, timm_run(steps=1), 2**-5 if dtype else 2e-5)
        assert traffic[0] == 2 * traffic[1]
