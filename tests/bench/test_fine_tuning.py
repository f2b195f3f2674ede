"""The fine-tuning benchmark finds each best rate inside its sweep, and keeps its runs."""

import json
import math
from unittest import mock

import manual
import pytest

from dist_mars.bench import fine_tuning
from dist_mars.cli import main


@pytest.mark.parametrize(
    ("best", "rates"), [(9, [1, 3, 9, 27]), (1, [0.33, 1, 3]), (0.33, [0.11, 0.33, 1, 3])]
)
def test_a_sweep_widens_until_its_best_rate_is_inside(best, rates):
    losses = fine_tuning.sweep(lambda lr: math.nan if lr > best else best - lr, 1.0)
    assert list(losses) == rates and min(losses, key=losses.get) == best


def test_a_sweep_with_no_best_rate_is_an_error():
    with pytest.raises(SystemExit, match="at the sweep's edge"):
        fine_tuning.sweep(lambda lr: -lr, 1.0)


@pytest.mark.slow
def test_the_command_trains_plots_and_repeats_no_run(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from dist_mars.train.models.huggingface import byte_tokenizer

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(fine_tuning, "USUAL_RATES", dict.fromkeys(fine_tuning.USUAL_RATES, 0.1))
    options = f"--steps 3 --tokens 16 --held-out 1 --device cpu --model {tmp_path} --out {tmp_path}"
    command = [*manual.arguments("bench fine-tuning"), *options.split()]
    main(command)
    results = json.loads((tmp_path / "fine-tuning.json").read_text())
    untrained, *_ = json.loads((tmp_path / "fine-tuning-runs.json").read_text()).values()
    sweeps = {}
    for row in results["rows"]:
        sweeps.setdefault((row["weights"], row["optimizer"]), []).append(row)
    assert len(sweeps) == 4
    for rows in sweeps.values():
        best = min(rows, key=lambda row: row["seed 0"])
        assert best in rows[1:-1] and best["seed 0"] < untrained
        assert best["seed 1"] != best["seed 0"]
    assert (tmp_path / "fine-tuning.png").read_bytes().startswith(b"\x89PNG")

    with mock.patch.object(fine_tuning, "fine_tune", side_effect=AssertionError):
        main(command)
    assert json.loads((tmp_path / "fine-tuning.json").read_text()) == results
