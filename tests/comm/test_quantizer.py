"""The 8-bit format of the collectives: what it promises, and each kernel against the reference."""

import math
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from comm.test_packed import layout_of
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_mars.comm import quantizer as module
from dist_mars.primitives import library

SHAPES = [(9, 512), (37, 131), (2, 4100), (6, 11, 8, 8), (3, 40, 200), (520, 8), (1, 70, 256)]
KINDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)]


def quantizer_of(kind, tensors, ranks, step=0.0, key=0):
    layout, counter = layout_of(tensors, ranks), torch.tensor(step, device=tensors[0].device)
    seeds = [module.Seed(key + 1000 * i, counter) for i in range(len(tensors))]
    if kind == "reference":
        return module.Quantizer(layout, seeds), layout
    if kind == "triton":
        pytest.importorskip("triton")
    return module.FusedQuantizer(layout, seeds, triton=kind == "triton"), layout


def device_for(kind):
    return "cuda" if kind == "triton" and torch.cuda.is_available() else "cpu"


def round_trip(kind, tensor, ranks=2, **seeds):
    tensor = tensor.to(device_for(kind))
    quantizer, _ = quantizer_of(kind, [tensor], ranks, **seeds)
    owners, result = torch.arange(ranks, device=tensor.device), torch.zeros_like(tensor)
    chunks = tensor.new_zeros(ranks, quantizer.chunk_bytes, dtype=torch.uint8)
    quantizer.quantize(owners, [tensor], None, chunks)
    quantizer.dequantize(owners, [result], None, chunks[None])
    return result.cpu()


def every_mode(kind, values, ranks):
    device = device_for(kind)
    tensors = [value.to(device, copy=True) for value in values]
    quantizer, layout = quantizer_of(kind, tensors, ranks, 7.0)
    owners = torch.arange(ranks, device=device).flip(0)
    chunks = torch.zeros(2, ranks, quantizer.chunk_bytes, dtype=torch.uint8, device=device)
    buffers = tensors[0].new_zeros(ranks, layout.numel)
    quantizer.quantize(owners, tensors, None, chunks[0])
    quantizer.dequantize(owners, tensors, buffers, chunks[:1], 0.75)
    quantizer.quantize(owners, [], buffers, chunks[1])
    quantizer.dequantize(owners, [], buffers, chunks)
    if buffers.dtype == torch.float32:
        quantizer.quantize(owners, tensors, buffers, chunks[0])
        quantizer.dequantize(owners, tensors, None, chunks[:1], is_update=True)
    quantizer.dequantize(owners, tensors, None, chunks[:1])
    return [tensor.cpu() for tensor in (buffers, *tensors)]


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
    source = Path(module.__file__).with_suffix(".cpp").read_text()
    fields = re.search(r"struct BlockLayout \{(.*?)\}", source, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)[,;]", fields)) == module.COLUMNS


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
    before, (quantizer, _) = weight.clone(), quantizer_of(kind, [weight], 2)
    own = torch.zeros(1, dtype=torch.int64, device=weight.device)
    chunks = weight.new_empty(1, quantizer.chunk_bytes, dtype=torch.uint8)
    quantizer.quantize(own, [weight], weight[:32].reshape(1, -1).clone(), chunks)
    quantizer.dequantize(own, [weight], None, chunks[None], is_update=True)
    assert torch.equal(weight.view(torch.int32), before.view(torch.int32))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("huge", [-1e4, -1e9, torch.finfo().min])
def test_a_huge_weights_decay_does_not_set_its_blocks_scale(kind, huge):
    weight = torch.randn(32, 128, device=device_for(kind)) / 10
    weight[:, ::5] = huge
    expected, (quantizer, _) = 0.998 * weight + 0.01, quantizer_of(kind, [weight], 1)
    own = torch.zeros(1, dtype=torch.int64, device=weight.device)
    chunks = weight.new_empty(1, quantizer.chunk_bytes, dtype=torch.uint8)
    quantizer.quantize(own, [weight], expected.view(1, -1), chunks)
    quantizer.dequantize(own, [weight], None, chunks[None], is_update=True)
    torch.testing.assert_close(weight, expected, rtol=3e-4, atol=3e-4)
