"""Writes a run's model to a folder: one that transformers' from_pretrained opens for a Hugging Face
model, and safetensors with the run's config for any other."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dist_mars.train.checkpoints.extra_state import read_extra_state
from dist_mars.train.checkpoints.manifest import Manifest, checkpoints_in, valid_checkpoints
from dist_mars.train.checkpoints.new_folder import new_folder
from dist_mars.train.checkpoints.reader import Reader
from dist_mars.train.errors import TrainError, explain_errors, report, warn
from dist_mars.train.models.huggingface import byte_tokenizer, empty_lm, load_tokenizer
from dist_mars.train.models.weights import tied_names
from dist_mars.train.settings.schema import HFConfig
from dist_mars.train.settings.stored import unflatten

SAMPLE = "Caf\u00e9 or cafe\u0301:  it's 12345\n\n"


def main(argv: list[str]) -> int:
    """Runs `dist-mars export`, and returns its exit status."""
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


@explain_errors()
def export(run: str, out: Path, tokenizer: str | None = None) -> int:
    """Writes the model of the newest valid checkpoint to `out`, and returns its step."""
    folders = checkpoints_in(run, run)
    with new_folder(out) as scratch:
        if not (newest := next(valid_checkpoints(folders, world=None), None)):
            raise TrainError(f"no checkpoint in {run} is whole")
        folder, manifest = newest
        config = unflatten(manifest.config)
        if extra := read_extra_state(Reader(folder)):
            (scratch / "extra_state.pt").write_bytes(extra)
        if config["model"]["kind"] == "hf":
            _write_hugging_face(folder, manifest, scratch, tokenizer)
        elif tokenizer is not None:
            raise TrainError("--tokenizer is for Hugging Face models; config.yaml names this one's")
        else:
            save_file(_weights(folder), scratch / "model.safetensors", {"format": "pt"})
            (scratch / "config.yaml").write_text(
                yaml.safe_dump(config, allow_unicode=True, sort_keys=False), "utf-8"
            )
    return manifest.progress.step


def _weights(folder: Path) -> dict[str, Tensor]:
    """Loads the model's weights, without the optimizer's state. Tied ones become copies."""
    reader = Reader(folder)
    weights = reader.read([f"model.{name}" for name in reader.weights()])
    return {key.removeprefix("model."): weight for key, weight in weights.items()}


def _write_hugging_face(folder: Path, manifest: Manifest, out: Path, given: str | None) -> None:
    model = unflatten(manifest.config)["model"]
    name = given or manifest.tokenizer or model["tokenizer"]
    tokenizer = None
    try:
        tokenizer = byte_tokenizer() if name == "bytes" else load_tokenizer(name)
    except TrainError as error:
        if given or not os.path.isdir(name):  # a run on token files needs none there
            raise TrainError(f"{error}; --tokenizer names another") from None
        warn(f"{error}; the export has none, and --tokenizer names one")

    pretrained = model.get("pretrained", True)
    values = model.get("config", {})
    cfg = HFConfig("hf", name, model["seq_len"], model.get("name"), pretrained, values)
    if manifest.model_files:
        for file, text in manifest.model_files.items():
            (out / file).write_text(text, "utf-8")
        cfg = replace(cfg, name=str(out), config={})
    lm = _load_weights_into(empty_lm(cfg), folder)
    generation = lm.generation_config
    if "generation_config.json" in manifest.model_files:
        generation = generation.from_pretrained(out)
    if tokenizer is not None and (not pretrained or name == "bytes"):
        for config in (lm.config, generation):  # their ids belong to another tokenizer
            config.bos_token_id = tokenizer.bos_token_id
            config.eos_token_id = tokenizer.eos_token_id
    # save_pretrained refuses some settings for generation that published models have.
    lm.generation_config = type(generation)()
    if lm.config.output_attentions:  # save_pretrained allows this only with eager attention
        lm.set_attn_implementation("eager")
    lm.save_pretrained(out)
    generation.to_json_file(out / "generation_config.json")
    if tokenizer is not None:
        _write_tokenizer(tokenizer, name, lm.get_input_embeddings().num_embeddings, out)


def _load_weights_into(lm: Any, folder: Path) -> Any:
    """Loads the run's weights into `lm`, and unties those that differ in the checkpoint."""
    tied = tied_names(lm)
    lm.load_state_dict({k.removeprefix("lm."): x for k, x in _weights(folder).items()}, assign=True)
    if all(lm.get_parameter(a).equal(lm.get_parameter(b)) for a, b in tied.items()):
        lm.load_state_dict({a: lm.get_parameter(b) for a, b in tied.items()}, False, assign=True)
    else:
        for part in (module for module in lm.modules() if hasattr(module, "tie_weights")):
            part.config.tie_word_embeddings = False
    return lm


def _write_tokenizer(tokenizer: Any, name: str, size: int, out: Path) -> None:
    # A vocabulary is often padded beyond its tokenizer's.
    if size < len(tokenizer) or (name == "bytes" and size > 256):
        warn(
            f"the model has {size:,} tokens, and the tokenizer {name} has {len(tokenizer):,}; "
            "--tokenizer names another"
        )
    try:
        tokenizer.save_pretrained(out)
    except Exception as error:  # tokenizers has no type for a full disk
        raise OSError(f"cannot write the tokenizer: {error}") from None
    # For a few architectures, AutoTokenizer insists on a class with rules of its own.
    if load_tokenizer(str(out)).encode(SAMPLE) != tokenizer.encode(SAMPLE):
        warn("AutoTokenizer changes this tokenizer; open it with PreTrainedTokenizerFast")
