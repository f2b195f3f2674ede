"""The benchmarks run and count correctly. No test asserts a time."""

import json
import math
import subprocess

import gpu_check
import manual
import pytest
import ranks

from dist_mars.bench import scale, shapes
from dist_mars.cli import main


def rows(path):
    return json.loads(path.read_text())["rows"]


def step_benchmark(rank, _, out):
    small = "--shapes=small-tensors", "--rounds=1", "--device=cpu", f"--out={out}"
    for command in "bench step --threads", "bench step --shapes":
        main([*manual.arguments(command), *small])


@pytest.mark.slow
def test_step_writes_ratios_and_a_plot(tmp_path):
    ranks.run(1, step_benchmark, tmp_path, backend=None)  # it changes the process's malloc
    found = {row["contender"]: row for row in rows(tmp_path / "step-small-tensors-cpu.json")}
    ratio = found["dist_mars"]["ms"] / found["fused AdamW"]["ms"]
    assert found["dist_mars"]["x fused AdamW"] == pytest.approx(ratio)
    assert (tmp_path / "step-small-tensors-cpu.png").read_bytes().startswith(b"\x89PNG")


def matrices_benchmark(rank, _, out):
    options = "--shapes=small-tensors --matrices=3 --rounds=1 --device=cpu"
    main([*manual.arguments("bench matrices"), *options.split(), f"--out={out}"])


@pytest.mark.slow
def test_matrices_meet_torchs_muon_and_are_dealt_evenly(tmp_path):
    ranks.run(1, matrices_benchmark, tmp_path, backend=None)
    assert len(rows(tmp_path / "matrices-small-tensors-cpu.json")) == 4
    assert all(1 <= row["8 ranks"] <= 1.15 for row in rows(tmp_path / "matrices-balance.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "only", "count"),
    [("time", "dist_mars|AdamW", 13), ("memory", "mars, overlapped", 1), ("overlap", "", 5)],
)
def test_iteration(measure, only, count, tmp_path):
    options = f"--model tiny --rounds 1 --device cpu --ranks 2 --measure {measure}".split()
    documented = "--measure memory" if measure == "memory" else "--rounds"
    main(
        [
            *manual.arguments(f"bench iteration {documented}"),
            *options,
            "--only",
            only,
            "--out",
            str(tmp_path),
        ]
    )
    assert len(rows(tmp_path / f"iteration-{measure}-cpu.json")) == count


def skip_without_namespaces():
    shape = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb limit 1mb"
    bridge = "ip link add name switch type bridge"
    shaping = f"unshare --net --mount --map-root-user sh -c '{shape} && {bridge}'"
    if subprocess.run(shaping, shell=True, capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")


@pytest.mark.slow
def test_diloco_sends_once_in_each_sync(tmp_path):
    skip_without_namespaces()
    pytest.importorskip("torchft")
    with pytest.raises(SystemExit, match="0"):
        main(
            [*manual.arguments("bench diloco"), "--steps=4", "--sync-every=4", f"--out={tmp_path}"]
        )
    _, *others = rows(tmp_path / "diloco.json")
    assert [row["bytes over DDP's"] for row in others] == pytest.approx([0.26, 0.25], abs=0.03)


@pytest.mark.slow
def test_iteration_on_a_limited_link(tmp_path):
    skip_without_namespaces()
    options = "--rounds 1 --device cpu --ranks 2 --link 2000"
    with pytest.raises(SystemExit, match="0"):
        main([*manual.arguments("bench iteration --model"), *options.split(), f"--out={tmp_path}"])
    found = rows(tmp_path / "iteration-time-cpu-link.json")
    assert [row["Mbit/s"] for row in found] == [2000] * 3
    hsdp, *ours = (row["bytes a weight out of a node"] for row in found[:3])
    assert hsdp == pytest.approx(2, rel=0.03) and 1 < min(ours) < max(ours) < 1.15
    assert (tmp_path / "iteration-time-cpu-link.png").exists()


@pytest.mark.slow
def test_cosine(tmp_path):
    transformers = pytest.importorskip("transformers")
    from dist_mars.train.models.huggingface import byte_tokenizer

    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--ranks", "2", "--out", str(tmp_path)]
    main([*manual.arguments("bench cosine"), *options])
    found = rows(tmp_path / "cosine.json")
    for row, least in zip(found, (0.99, 0.99, 0.9, 0.9), strict=True):
        assert least < row["mean cosine"] < 1


def test_shapes_are_the_real_models():
    sizes = {name: sum(map(math.prod, model)) for name, model in shapes.SHAPES.items()}
    assert [sizes["gpt2-small"], sizes["gpt2-xl"], sizes["vit-b"]] == [
        124_439_808,
        1_557_611_200,
        86_567_656,
    ]


def test_state_is_even_at_usual_sizes():
    for name in "gpt2-small", "vit-b":
        for size in [*range(1, 129), 192, 256]:
            assert scale.fullest_share(shapes.SHAPES[name], size) <= 1.05


def scale_benchmark(rank, _, out):
    layer, pairs = shapes.llama_7b()[:10], shapes.pairs
    shapes.llama_7b = lambda: layer
    shapes.pairs = lambda count, width: pairs(count // 50, width // 8)
    main([*manual.arguments("bench scale"), "--rounds=1", f"--out={out}"])


@pytest.mark.slow
def test_one_rank_of_many_sends_what_ddp_sends(tmp_path):
    ranks.run(1, scale_benchmark, tmp_path, backend=None)
    row = rows(tmp_path / "scale-ranks.json")[-1]
    assert row["ranks"] == 1024
    assert row["reduce-scatters"] == row["all-gathers"] == row["small all-reduces"] == 5
    assert row["x DDP's all-reduce"] == pytest.approx(1, abs=0.01)


def test_the_gpu_report_records_failures_and_overruns(tmp_path):
    parts = {
        "a": ("-c print(6*7)", 30),
        "b": ("-c 1/0", 30),
        "c": ("-c __import__('time').sleep(60)", 1),
    }
    assert not gpu_check.write_report("card", parts, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("a: ok", "42", "b: failed", "c: out of time"))
