"""The compiled kernels as artefacts: targets, instruction sets, threads and fallbacks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensors import gradients, train, weights

from dist_mars import Mars
from dist_mars.algorithm import clip
from dist_mars.algorithm.rule import Rule
from dist_mars.kernels import cpu, select, tables
from dist_mars.primitives import library, upload


@pytest.mark.slow
def test_triton_compiles_for_ampere_and_hopper():
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=280
    )
    assert done.stdout.split() == ["sm_80", "sm_90"], done.stderr


def test_the_cpp_kernel_reads_the_columns_that_python_writes():
    folder = Path(cpu.__file__).parent
    source = (folder / "cpu.cpp").read_text() + (folder / "lanes.h").read_text()

    def names(declaration):
        body = re.search(declaration + r" \{(.*?)\};", source, re.DOTALL)[1]
        return tuple(re.findall(r"(\w+) *(?:[,;]|$)", body.lower()))

    assert names("struct Operands") == tables.TENSOR_COLUMNS
    assert names("struct Rule") == Rule._fields
    assert names("enum Kind") == tables.KINDS
    assert [getattr(clip, name.upper()) for name in names("struct Sums")] == [*range(clip.COLUMNS)]
    assert [getattr(cpu, name.upper()) for name in names("enum Phase")] == [*range(6)]
    dtypes = dict(f32=torch.float32, f64=torch.float64, bf16=torch.bfloat16, f16=torch.float16)
    dtypes["int8"] = torch.int8
    assert {dtypes[name]: i for i, name in enumerate(names("enum Dtype"))} == library.DTYPE_IDS


def result(dtype, state_dtype, threads):
    params = weights([(801, 777), (5,), (67, 131)], dtype)
    # The usual options have a loop of their own.
    groups = [dict(params=params[:2], caution=True, amsgrad=True), dict(params=params[2:])]
    optimizer = Mars(groups, state_dtype=state_dtype, fused=True)
    for step in range(3):
        for param, grad in zip(params, gradients(params, step)):
            param.grad = grad
        torch.set_num_threads(threads)  # for the step alone: torch's own norm depends on it
        optimizer.step()
        torch.set_num_threads(1)
    return params, optimizer.state_dict()["state"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("state", [torch.bfloat16, torch.int8])
def test_every_instruction_set_and_thread_count_gives_the_same_bits(dtype, state, monkeypatch):
    expected, load = result(dtype, state, 1), library.load
    sets = ["default", "avx2", "avx512"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    for threads, name in enumerate(sets[: sets.index(best) + 1 if best in sets else 1], 2):
        monkeypatch.setattr(library, "load", lambda name=name: load(name))
        torch.testing.assert_close(result(dtype, state, threads), expected, rtol=0, atol=0)


def test_every_fp16_value_passes_through_the_cpu_kernel():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    values = values[values.isfinite()]
    results = []
    for options in dict(fused=True), dict(foreach=False):
        p = values.clone()
        optimizer = Mars([p], lr=1.0, mars_type="lion", optimize_1d=True, **options)
        p.grad = -values.sign()
        for lr in 0.0, 2.0**-25, 2.0**-12, 16.0:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            results.append(p.clone())
    torch.testing.assert_close(results[:4], results[4:], rtol=0, atol=0)
    assert torch.equal(results[0], values) and results[3].isinf().any()


def test_selection_follows_torch():
    choices = [{}, dict(fused=True), dict(foreach=True), dict(foreach=False), dict(fused=False)]
    names = [Mars(weights(), **options).kernel for options in choices]
    assert names == ["fused-cpu", "fused-cpu", "foreach", "reference", "reference"]


def test_a_weight_with_gaps_takes_foreach():
    whole = torch.ones(4, 6)
    optimizer = train(Mars([whole[:, ::2]]), 2)
    assert optimizer.kernel == "foreach"
    assert (whole[:, 1::2] == 1).all() and (whole[:, ::2] != 1).all()
    with pytest.raises(RuntimeError, match="gaps in memory"):
        train(Mars([whole[:, ::2]], fused=True))


def test_a_missing_kernel_gives_way_with_one_warning(monkeypatch):
    def missing():
        raise OSError("it was not built")

    monkeypatch.setattr(library, "load", missing)
    monkeypatch.setattr(select, "_fused_kernel", select._fused_kernel.__wrapped__)
    with pytest.warns(RuntimeWarning, match="not built") as caught:
        assert train(Mars(weights())).kernel == train(Mars(weights())).kernel == "foreach"
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=r"fused=True.*not built"):
        train(Mars(weights(), fused=True))


def test_a_table_built_under_capture_holds_the_same_values(monkeypatch):
    monkeypatch.setattr(upload, "capturing", lambda device: True)
    for values, dtype in ([2**47 + 1, -1], torch.int64), ([0.1, float("inf")], torch.float64):
        assert upload.upload(values, dtype, torch.device("cpu")).tolist() == values


def test_a_graph_never_gets_a_table_that_a_later_step_would_free(monkeypatch):
    table = upload.Table(torch.int64, torch.device("cpu"))
    first = table.of([1, 2])
    assert table.of([1, 2]) is first
    monkeypatch.setattr(upload, "capturing", lambda device: True)
    assert table.of([1, 2]) is not first
