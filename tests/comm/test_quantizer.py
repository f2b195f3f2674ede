"""The code on the wire: what it promises, and each kernel against the reference."""

import math
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sharding.test_layout import Mesh

from dist_mars.comm import quantizer as wire
from dist_mars.primitives import library
from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports.coded import cut_of

SHAPES = [(9, 512), (37, 131), (2, 4100), (6, 11, 8, 8), (3, 40, 200), (520, 8), (1, 70, 256)]
KINDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)]


def codec_of(kind, wholes, ranks, step=0.0, key=0):
    """Also the bucket, for its order and its rows."""
    bucket = Bucket([RowShard(w, Mesh(ranks, 0)) for w in wholes], range(len(wholes)), False)
    starts = [sum(bucket.rooms[:i]) for i in range(len(wholes))]
    cuts = [cut_of(s, start, key + 1000 * start) for s, start in zip(bucket.shards, starts)]
    steps = [torch.tensor(step, device=wholes[0].device)] * len(cuts)
    if kind == "reference":
        return wire.Codec(cuts, steps), bucket
    if kind == "triton":
        pytest.importorskip("triton")
    return wire.FusedCodec(cuts, steps, triton=kind == "triton"), bucket


def device_for(kind):
    return "cuda" if kind == "triton" and torch.cuda.is_available() else "cpu"


def round_trip(kind, tensor, ranks=2, **seeds):
    tensor = tensor.to(device_for(kind))
    codec, _ = codec_of(kind, [tensor], ranks, **seeds)
    owners, result = torch.arange(ranks, device=tensor.device), torch.zeros_like(tensor)
    slots = tensor.new_zeros(ranks, codec.slot_bytes, dtype=torch.uint8)
    codec.encode(owners, [tensor], None, slots)
    codec.decode(owners, [result], None, slots[None])
    return result.cpu()


def every_mode(kind, values, ranks):
    codec, bucket = codec_of(kind, [v.to(device_for(kind), copy=True) for v in values], ranks, 7.0)
    wholes, device = bucket.wholes, device_for(kind)
    owners = torch.arange(ranks, device=device).flip(0)
    slots = torch.zeros(2, ranks, codec.slot_bytes, dtype=torch.uint8, device=device)
    rows = wholes[0].new_zeros(ranks, bucket.width)
    codec.encode(owners, wholes, None, slots[0])
    codec.decode(owners, wholes, rows, slots[:1], 0.75)
    codec.encode(owners, [], rows, slots[1])
    codec.decode(owners, [], rows, slots)
    if rows.dtype == torch.float32:
        codec.encode(owners, wholes, rows, slots[0])
    codec.decode(owners, wholes, None, slots[:1])
    return [tensor.cpu() for tensor in (rows, *wholes)]


def assert_like_the_reference(kind, shapes, ranks, dtype, random):
    values = []
    for shape in shapes:
        value = torch.empty_permuted(shape, random.sample(range(len(shape)), len(shape)))
        values.append(value.normal_().mul_(torch.randn(shape[-1]).exp()).to(dtype))
    ours, expected = (every_mode(each, values, ranks) for each in (kind, "reference"))
    if device_for(kind) == "cpu":
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    else:  # a GPU's root and quotient are approximate, which moves a code now and then
        assert all((a != b).float().mean() < 1e-2 for a, b in zip(ours, expected))


LEVEL = torch.backends.cpu.get_cpu_capability()
LEVEL = LEVEL if LEVEL.startswith("AVX") else "DEFAULT"


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("build", ["default", "avx2", "avx512"])
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(SHAPES), min_size=1, max_size=3),
    st.integers(2, 5),
    st.sampled_from(DTYPES),
    st.randoms(use_true_random=False),
)
def test_each_cpu_build_is_bit_equal_to_the_reference(build, shapes, ranks, dtype, random):
    if build not in ("default", "avx2", "avx512")[: 1 + ("DEFAULT", "AVX2", "AVX512").index(LEVEL)]:
        pytest.skip("this CPU lacks those instructions")
    with mock.patch.object(library, "load", return_value=library.load(build)):
        assert_like_the_reference("cpu", shapes, ranks, dtype, random)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_triton_gives_the_references_values(dtype):
    assert_like_the_reference(
        "triton", SHAPES[: 2 if dtype == torch.float32 else 1], 2, dtype, random.Random(1)
    )


def test_the_columns_are_those_of_the_cpp():
    source = Path(wire.__file__).with_suffix(".cpp").read_text()
    fields = re.search(r"struct Cut \{(.*?)\}", source, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)[,;]", fields)) == wire.COLUMNS


def test_the_rounding_is_unbiased_and_differs_between_steps_and_ranks():
    row = torch.logspace(-6, 0, 128) * torch.tensor([1.0, -1.0]).repeat(64)
    tensor = row.repeat(512, 1)
    results = torch.cat([round_trip("cpu", tensor, step=float(step)) for step in range(20)])
    gap = (2 * (row.abs() * 127**2).sqrt().floor() + 1) / 127**2  # between neighbouring values
    assert ((results - row).abs() <= 1.02 * gap).all()
    assert ((results.double().mean(0) - row).abs() <= 2.2 * gap / len(results) ** 0.5).all()
    first = round_trip("cpu", tensor)
    assert torch.equal(first, results[:512]) and not torch.equal(first[:256], first[256:])
    for other in results[512:1024], round_trip("cpu", tensor, key=64):
        errors = torch.stack([first - row, other - row]).div(gap).flatten(1)
        assert errors.corrcoef()[0, 1].abs() < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_stay_and_no_row_sets_anothers_scale(kind):
    tensor = torch.randn(48, 96) * torch.logspace(-30, 30, 48)[:, None]
    tensor[5], tensor[:, 7] = 0, 0
    result = round_trip(kind, tensor)
    assert not result[tensor == 0].any()
    assert ((result - tensor).abs().amax(1) <= 0.016 * tensor.abs().amax(1)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_arrives_so(kind, poison):
    tensor = torch.randn(48, 96)
    tensor[30, 3] = poison
    finite = round_trip(kind, tensor).isfinite()
    assert not finite[30, 3] and finite[:30].all() and finite[31:].all()


@pytest.mark.parametrize("kind", KINDS)
def test_an_update_of_nothing_changes_no_bit(kind):
    weight = torch.randn(64, 64, device=device_for(kind))
    weight[0, :3] = torch.tensor([-0.0, -math.inf, 1e-42])
    before, (codec, bucket) = weight.clone(), codec_of(kind, [weight], 2)
    bucket.fetch_weights()
    own = torch.zeros(1, dtype=torch.int64, device=weight.device)
    slots = weight.new_empty(1, codec.slot_bytes, dtype=torch.uint8)
    codec.encode(own, [weight], bucket.weights[None], slots)
    codec.decode(own, [weight], None, slots[None])
    assert torch.equal(weight.view(torch.int32), before.view(torch.int32))
