"""Loads Hugging Face causal language models and tokenizers. Only this imports `transformers`."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dist_mars.train.errors import TrainError
from dist_mars.train.models.causal import check_causal, probe_tokens
from dist_mars.train.models.weights import assign, full_tensor, init_weights, matrices_on_meta
from dist_mars.train.settings.checks import MAX_LAYERS
from dist_mars.train.settings.schema import HFConfig

# Without an explicit False, transformers asks at a prompt that no rank can answer.
NO_CODE = {"trust_remote_code": False}


class HuggingFaceLM(nn.Module):
    """Gives a Hugging Face model the interface of `GPT`. Call `initialize` before using it."""

    def __init__(self, cfg: HFConfig, sharded: bool = False, strict: bool = True) -> None:
        super().__init__()
        self._cfg = cfg
        mapped = _mapped_model(cfg, strict) if cfg.pretrained and sharded else None
        self._loaded = cfg.pretrained and mapped is None
        self.lm = _from_pretrained(cfg, torch.float32, strict) if self._loaded else empty_lm(cfg)
        self._stored: dict[str, Tensor] = {}
        if mapped is not None:
            self._stored = mapped.state_dict()
            self.lm.generation_config = mapped.generation_config
        self.vocab_size: int = self.lm.get_input_embeddings().num_embeddings
        self.aux_loss_weight = _aux_loss_weight(self.lm)
        limit = getattr(self.lm.config, "max_position_embeddings", None)
        if limit is not None and 0 < limit < cfg.seq_len:
            raise TrainError(f"model.seq_len={cfg.seq_len}, but the model takes at most {limit}")
        if self._loaded:
            self._check_causal(torch.device("cpu"))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        routed = self.training and self.aux_loss_weight is not None
        options = {"output_router_logits": True} if routed else {}
        output = self.lm(input_ids=tokens, use_cache=False, **options)
        aux = getattr(output, "aux_loss", None) if routed else None
        return output.logits, aux if isinstance(aux, Tensor) else None  # 0 without routers

    def initialize(self, seed: int, device: torch.device) -> None:
        if self._loaded:
            return
        if self._stored:
            for name, own in self.lm.state_dict().items():
                assign(own, self._stored.pop(name))
        else:
            init_weights(self.lm, seed)
        for name, param in self.lm.named_parameters():
            if full_tensor(param).isnan().any():
                raise TrainError(f"{_source(self._cfg)}: transformers gives no value to {name}")
        self._check_causal(device)

    @property
    def config_files(self) -> dict[str, str]:
        """Returns the files that `save_pretrained` would write beside the weights."""
        files = {"config.json": self.lm.config.to_json_string()}
        if self._cfg.pretrained and self.lm.can_generate():
            files["generation_config.json"] = self.lm.generation_config.to_json_string()
        return files

    @torch.no_grad()
    def _check_causal(self, device: torch.device) -> None:
        self.eval()
        with _loading(_source(self._cfg)):  # sizes that do not fit each other show only now
            logits, _ = self(probe_tokens(self.vocab_size, 2, device))
        check_causal(logits, _source(self._cfg))


def empty_lm(cfg: HFConfig) -> Any:
    """Builds the model of this config, with its matrices on the meta device."""
    with _loading(_source(cfg)) as transformers, matrices_on_meta():
        config = _config(transformers, cfg)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **NO_CODE)


def _from_pretrained(cfg: HFConfig, dtype: torch.dtype | str, strict: bool) -> Any:
    lm, mismatches = _load(cfg, dtype)
    if strict and mismatches and cfg.config:  # ignore mismatches that model.config itself causes
        with suppress(TrainError):
            mismatches &= _load(replace(cfg, config={}), "auto")[1]
    if strict and mismatches:
        raise TrainError(
            f"the weights of {_source(cfg)} do not fit its config: {min(mismatches)}, and "
            f"{len(mismatches) - 1} more. Mend the names or model.config; to go on all the same, "
            "save the model anew with from_pretrained and save_pretrained"
        )
    head, table = lm.get_output_embeddings(), lm.get_input_embeddings()
    if strict and cfg.config.get("tie_word_embeddings") and head.weight is not table.weight:
        raise TrainError(f"{_source(cfg)} has a head of its own, so model.config cannot tie it")
    return lm


def _load(cfg: HFConfig, dtype: torch.dtype | str) -> tuple[Any, set[str]]:
    with _loading(_source(cfg)) as transformers:
        config, level = _config(transformers, cfg), transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # its report takes a page on each rank
        try:
            lm, found = transformers.AutoModelForCausalLM.from_pretrained(
                cfg.name,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **NO_CODE,
            )
        finally:
            transformers.logging.set_verbosity(level)
        for name, stored, own in sorted(found["mismatched_keys"]):
            raise ValueError(f"{name} is {tuple(stored)} in its files, not {tuple(own)}")
    missing = {f"{name} is missing" for name in found["missing_keys"]}
    return lm, missing | {f"{name} would be dropped" for name in found["unexpected_keys"]}


def _mapped_model(cfg: HFConfig, strict: bool) -> Any:
    """Loads the model in its files' dtype, so that they are memory-mapped and not copied.

    Returns None if that would round a weight, or if the files untie what the config ties."""
    lm = _from_pretrained(cfg, "auto", strict)
    from safetensors import safe_open

    with _loading(_source(cfg)) as transformers:
        folder = Path(transformers.utils.cached_file(cfg.name, "config.json")).parent
        stored = set()
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                stored |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    own = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}.get(lm.dtype)
    exact = {dtype for dtype in stored if "F" in dtype} == {own}
    return lm if exact and lm.num_parameters() == empty_lm(cfg).num_parameters() else None


def _aux_loss_weight(lm: Any) -> float | None:
    """Returns the weight of the routers' loss in a mixture of experts, and otherwise None."""
    config = lm.config.get_text_config()
    if not hasattr(config, "output_router_logits") or getattr(lm, "num_experts", 2) < 2:
        return None
    places = (lm, "router_aux_loss_coef"), (lm, "aux_loss_coef"), (config, "router_aux_loss_coef")
    return next((getattr(owner, name) for owner, name in places if hasattr(owner, name)), None)


def byte_tokenizer() -> Any:
    """Returns `model.tokenizer=bytes` as a Hugging Face tokenizer."""
    with _loading("model.tokenizer=bytes") as transformers:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        # ByteLevel spells a printable byte as itself, and the others in order from U+0100.
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        spare = (letter for letter in letters if ord(letter) > 255)
        names = [chr(byte) if chr(byte) in letters else next(spare) for byte in range(256)]
        names[0] = "\0"  # as a special token, its usual spelling would match that letter in a text
        backend = Tokenizer(models.BPE({name: byte for byte, name in enumerate(names)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="\0")


def load_tokenizer(name: str) -> Any:
    with _loading(f"model.tokenizer={name}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **NO_CODE)
    # For a folder with a model alone, transformers makes up a tokenizer that drops all text.
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise TrainError(f"model.tokenizer={name} holds no tokenizer")
    return tokenizer


def _config(transformers: Any, cfg: HFConfig) -> Any:
    values, loader = dict(cfg.config), transformers.AutoConfig
    if cfg.name is None:
        base = loader.for_model(values.pop("model_type"))
    else:
        base = loader.from_pretrained(cfg.name, **NO_CODE)
    # Published configs have rope_theta, which transformers 5 moves as it reads them.
    if "rope_theta" in values and "rope_theta" in (getattr(base, "rope_parameters", None) or {}):
        rope = values.get("rope_parameters", base.rope_parameters)
        values["rope_parameters"] = {**rope, "rope_theta": values.pop("rope_theta")}
    # transformers would silently accept a misspelt key.
    if unknown := [key for key in values if not hasattr(base, key)]:
        raise ValueError(f"{type(base).__name__} has no {unknown[0]}; mend model.config")
    for key in ("num_hidden_layers", base.attribute_map.get("num_hidden_layers")):
        if isinstance(values.get(key), int) and values[key] > MAX_LAYERS:
            raise ValueError(f"{key}={values[key]}: must be at most {MAX_LAYERS:,}")
    if cfg.name is None:
        return loader.for_model(base.model_type, **values)
    if isinstance(layers := values.get("num_hidden_layers"), int):
        for key in ("layer_types", "mlp_layer_types"):
            if kinds := getattr(base, key, None):  # only a list of one kind can be extended
                values.setdefault(key, kinds[:1] * layers if len({*kinds}) == 1 else kinds[:layers])
    config = loader.from_pretrained(cfg.name, **NO_CODE, **values)
    if values:  # they were set unchecked, and the export would be the first to find a fault
        type(config).from_dict(config.to_dict())
    return config


def _source(cfg: HFConfig) -> str:
    return "model.config" if cfg.name is None else f"model.name={cfg.name}"


@contextmanager
def _loading(what: str) -> Iterator[Any]:
    """Yields `transformers`, and turns its errors into one line."""
    try:
        import transformers
    except ImportError:
        raise TrainError(f"{what} needs: pip install transformers") from None
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # each format of weights has error types of its own
        first, _, rest = str(error).strip().partition("\n")
        cause = f"{first} {rest}" if first.rstrip().endswith(":") else first
        cause = textwrap.shorten(cause, 500, placeholder=" ...") or type(error).__name__
        raise TrainError(f"cannot load {what}: {cause}") from None
