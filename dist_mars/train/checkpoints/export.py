"""Writes a run's model to a folder: one that transformers' from_pretrained opens for a Hugging Face
model, and safetensors with the run's config for any other."""

import argparse
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from safetensors import SafetensorError
from safetensors.torch import save_file

from dist_mars.train.checkpoints.manifest import Manifest, checkpoints_in, whole_checkpoints
from dist_mars.train.checkpoints.named_state import stored_weights
from dist_mars.train.errors import TrainError, report, warn
from dist_mars.train.models.huggingface import byte_tokenizer, empty_lm, load_tokenizer
from dist_mars.train.models.weights import allocate
from dist_mars.train.settings.config import unflatten
from dist_mars.train.settings.schema import HFConfig

SAMPLE = "Caf\u00e9 or cafe\u0301:  it's 12345\n\n"


def main(argv: list[str]) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser("dist-mars export", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--tokenizer", help="a name or a folder, in place of the run's")
    args = parser.parse_args(argv)
    try:
        step = export(args.run, Path(os.path.expanduser(args.out)), args.tokenizer)
    except (TrainError, OSError, SafetensorError) as error:
        return report(OSError(error) if isinstance(error, SafetensorError) else error)
    print(f"exported step {step} to {args.out}")
    return 0


def export(run: str, out: Path, tokenizer: str | None = None) -> int:
    """Returns the step that was exported."""
    if out.exists() and any(out.iterdir()):
        raise TrainError(f"{out} is not empty; export to a new folder")
    if not (newest := next(whole_checkpoints(checkpoints_in(run, run)), None)):
        raise TrainError(f"no checkpoint in {run} is whole")
    folder, manifest = newest
    config = unflatten(manifest.config)
    if config["model"]["kind"] != "hf" and tokenizer is not None:
        raise TrainError("--tokenizer is for Hugging Face models; config.yaml names this one's")
    out.mkdir(parents=True, exist_ok=True)
    # So that a failure leaves nothing that looks like a model.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        scratch = Path(name)
        if config["model"]["kind"] == "hf":
            _write_hugging_face(folder, manifest, scratch, tokenizer)
        else:
            weights = {
                key: torch.empty(stored.size, dtype=stored.properties.dtype)
                for key, stored in stored_weights(folder).items()
            }
            save_file(_loaded(weights, folder), scratch / "model.safetensors", {"format": "pt"})
            (scratch / "config.yaml").write_text(OmegaConf.to_yaml(config), "utf-8")
        for path in list(scratch.iterdir()):
            if path.is_file():  # safetensors makes its files private, whatever the umask
                path.chmod(out.stat().st_mode & 0o666)
            path.rename(out / path.name)
    return manifest.progress.step


def _write_hugging_face(folder: Path, manifest: Manifest, out: Path, name: str | None) -> None:
    model = unflatten(manifest.config)["model"]
    name = name or manifest.tokenizer or model["tokenizer"]
    try:
        tokenizer = byte_tokenizer() if name == "bytes" else load_tokenizer(name)
    except TrainError as error:
        raise TrainError(f"{error}; --tokenizer names another") from None

    pretrained = model.get("pretrained", True)
    cfg = HFConfig("hf", name, model["seq_len"], model["name"], pretrained, model.get("config", {}))
    if manifest.model_files:
        for file, text in manifest.model_files.items():
            (out / file).write_text(text, "utf-8")
        cfg = replace(cfg, name=str(out), config={})
    lm = empty_lm(cfg)
    allocate(lm, "cpu")
    _loaded(lm.state_dict(prefix="lm."), folder)
    if "generation_config.json" in manifest.model_files:
        lm.generation_config = lm.generation_config.from_pretrained(out)
    if not pretrained or name == "bytes":  # the config's own ids are another tokenizer's
        for config in (lm.config, lm.generation_config):
            config.bos_token_id, config.eos_token_id = (
                tokenizer.bos_token_id,
                tokenizer.eos_token_id,
            )
    size = lm.get_input_embeddings().num_embeddings
    # A vocabulary is often padded beyond its tokenizer's.
    if size < len(tokenizer) or (name == "bytes" and size > 256):
        warn(
            f"the model has {size:,} tokens, and the tokenizer {name} has {len(tokenizer):,}; "
            "--tokenizer names another"
        )
    lm.save_pretrained(out)
    tokenizer.save_pretrained(out)
    # For a few architectures, AutoTokenizer insists on a class with rules of its own.
    if load_tokenizer(str(out)).encode(SAMPLE) != tokenizer.encode(SAMPLE):
        warn("AutoTokenizer changes this tokenizer; open it with PreTrainedTokenizerFast")


def _loaded(weights: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Reads the weights alone, in place, and leaves the optimizer's state on the disk."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about loading in a single process, which is the point
        dcp.load({"model": weights}, checkpoint_id=folder, no_dist=True)
    return weights
