"""Turns command-line overrides into a checked `Config`."""

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from dist_mars.train.errors import TrainError, first_line
from dist_mars.train.settings.checks import check_config, choose_strategy, fsdp2_keys
from dist_mars.train.settings.schema import KINDS, Config, CustomConfig
from dist_mars.train.settings.stored import (
    CHOICE_KEYS,
    NOT_INHERITED,
    ORIGINS,
    dotted,
    inherited,
    is_within,
    same_path,
    unflatten,
    with_later_keys,
)
from dist_mars.train.settings.yaml_files import MARK, MarkedFiles, UsersFiles, limit_interpolations

CONFIG_DIR = Path(str(files("dist_mars.configs"))).resolve()
GROUPS = ("model", "data", "optimizer", "strategy", "recipe")
# Keys whose values are read literally, since Hydra would parse commas and brackets in a path.
TEXT_KEYS = (
    "run_dir",
    "init_from",
    "branch_from",
    "data.path",
    "data.val_path",
    "data.cache_dir",
    "data.text_field",
    "model.name",
    "model.tokenizer",
)
CONFIG_DIR_FLAGS = ("--config-dir", "-cd")


@limit_interpolations()
def load_config(
    overrides: list[str], stored_in: Callable[[str], dict[str, Any] | None] = lambda folder: None
) -> Config:
    """Composes and checks the config. `stored_in` returns a run folder's stored config, if any."""
    folders, overrides = _take_config_dirs(overrides)
    quoted = [_prepare(override, folders) for override in overrides]
    try:
        composed = _compose(quoted, folders)
        for name in (field.name for field in fields(Config) if is_dataclass(field.type)):
            if not isinstance(composed.get(name), DictConfig):
                raise TrainError(f"{name} is a group of keys, but the config gives it none")
        typed = None
        for key in ("run_dir", *ORIGINS):
            if composed[key] is not None and (stored := stored_in(str(composed[key]))):
                typed = _typed_keys(quoted, folders, composed, stored)
                typed |= _not_inherited(key, typed, _values(composed), stored)
                kept = unflatten(escape(inherited(stored, typed)))
                today: Any = OmegaConf.to_container(composed)
                composed = cast(DictConfig, OmegaConf.merge(kept, _select(typed, today)))
                break
        if "_target_" in list(composed.model):
            composed = _nest_model_arguments(composed)
        schema = OmegaConf.structured(Config)
        for group, kinds in KINDS.items():
            if composed[group].get("kind") not in kinds:
                raise TrainError(f"{group}.kind must be one of {', '.join(kinds)}")
            schema[group] = OmegaConf.structured(kinds[composed[group].kind])
        cfg = cast(Config, OmegaConf.to_object(OmegaConf.merge(schema, composed)))
    except MissingMandatoryValue as error:
        raise TrainError(f"{error.full_key} needs a value: add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        if error.full_key == "model.tokenizer" and "${model.name}" in str(error):
            raise TrainError("without model.name, add model.tokenizer=bytes or another") from None
        raise TrainError(f"{error.full_key or 'config'}: {first_line(error)}") from None
    except HydraException as error:
        raise TrainError(_explain(error, quoted, folders)) from None
    except (OSError, ValueError, RecursionError) as error:
        raise TrainError(f"cannot read the config: {' '.join(str(error).split())}") from None
    if (
        typed
        and not is_within("strategy.name", typed)
        and (fsdp2_keys(cfg) or "optimizer" in typed)
    ):
        cfg.strategy.name = "auto"
    cfg.strategy.name = choose_strategy(cfg)
    check_config(cfg)
    return cfg


def flatten(cfg: Config) -> dict[str, Any]:
    """Returns the config under dotted keys, as they are typed on the command line."""
    return dotted(_tree(cfg))


def to_yaml(cfg: Config) -> str:
    return yaml.safe_dump(_tree(cfg), allow_unicode=True, sort_keys=False)


def literal(text: Path | str) -> str:
    """Quotes `text`, so that Hydra reads it as a plain string."""
    return QuotedString(str(text), Quote.single).with_quotes()


def escape(tree: Any) -> Any:
    """Escapes `${` in every string of `tree`, so that OmegaConf does not interpolate it."""
    if isinstance(tree, dict):
        return {key: escape(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [escape(value) for value in tree]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", tree) if isinstance(tree, str) else tree


def help_text(overrides: list[str], cfg: Config) -> str:
    folders, _ = _take_config_dirs(overrides)
    groups = "\n".join(f"  {group}={'|'.join(_choices(group, folders))}" for group in GROUPS)
    return (
        "usage: dist-mars train [OPTION ...] [GROUP=CHOICE ...] [KEY=VALUE ...]\n\n"
        "Trains a language model under torchrun. The same run_dir resumes.\n"
        "Example: dist-mars train data.path=book.txt optimizer.lr=3e-3 run_dir=runs/book\n\n"
        "options:\n"
        "  -m, --multirun          run a job for each mix of values, as in optimizer.lr=1e-3,3e-3\n"
        "  -cd, --config-dir=DIR   also look in DIR for choices, such as DIR/model/mine.yaml\n\n"
        f"groups:\n{groups}\n\nkeys, with the values that this command gives them:\n"
        + "\n".join(f"  {line}" for line in to_yaml(cfg).splitlines())
    )


def _nest_model_arguments(composed: DictConfig) -> DictConfig:
    """Moves a custom model's own keys to `model.arguments`, as the schema cannot list them."""
    tree: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    ours = {field.name for field in fields(CustomConfig)} - {"arguments"}
    model = tree["model"]
    arguments = {key: model.pop(key) for key in list(model) if key not in ours}
    model.update(kind="custom", arguments=arguments)
    return OmegaConf.create(escape(tree))


def _typed_keys(
    overrides: list[str], folders: list[Path], composed: DictConfig, stored: dict[str, Any]
) -> set[str]:
    """Returns the keys and groups that the command or the user's files set anew."""
    named = {override.partition("=")[0].lstrip("+~") for override in overrides}
    marked = _values(_compose(_choices_in(overrides), folders, MarkedFiles)) if folders else {}
    typed = named - set(GROUPS) | {key for key, value in marked.items() if value == MARK}
    today, plain, stored = _values(composed), _values(_compose([], [])), with_later_keys(stored)
    if "model._target_" in today:
        today["model.kind"] = "custom"
    for group, keys in CHOICE_KEYS.items():
        if composed.init_from is not None:  # those weights replace the pretrained ones
            keys = tuple(key for key in keys if not (key == "model.pretrained" and today.get(key)))
        choice, default, own = ([x.get(key) for key in keys] for x in (today, plain, stored))
        if choice != own and (group in named or choice != default):
            typed.add(group)
    # data=stdlib stands for data.path=null, and data=files for any other path.
    if f"data={'stdlib' if stored['data.path'] else 'files'}" in overrides:
        typed.add("data.path")
    return typed


def _not_inherited(
    origin: str, typed: set[str], today: dict[str, Any], stored: dict[str, Any]
) -> set[str]:
    """Returns the keys and groups that are not taken from the run that the key `origin` names."""
    if origin == "run_dir":
        return NOT_INHERITED
    if origin == "init_from":
        return {field.name for field in fields(Config)} - {"model"}
    # How the old files were read says nothing about new ones.
    other = "data.path" in typed and not same_path(today["data.path"], stored.get("data.path"))
    return NOT_INHERITED | {*ORIGINS, *["data"] * other}


def _select(typed: set[str], tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in tree.items():
        if is_within(key := f"{prefix}{name}", typed):
            kept[name] = value
        elif isinstance(value, dict) and ((part := _select(typed, value, f"{key}.")) or not value):
            kept[name] = part
    return kept


def _values(composed: DictConfig) -> dict[str, Any]:
    return dotted(cast(dict, OmegaConf.to_container(composed)))


def _choices_in(overrides: list[str]) -> list[str]:
    return [word for word in overrides if word.partition("=")[0].lstrip("+~") in GROUPS]


def _tree(cfg: Config) -> dict[str, Any]:
    tree = asdict(cfg)
    tree["model"].update(tree["model"].pop("arguments", {}))
    return tree


def _take_config_dirs(words: list[str]) -> tuple[list[Path], list[str]]:
    """Splits the arguments into the folders of `--config-dir` and the overrides."""
    folders, overrides, rest = [], [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag not in CONFIG_DIR_FLAGS:
            overrides.append(word)
            continue
        folder = os.path.expanduser(value if equals else next(rest, ""))
        if not os.path.isdir(folder):
            raise TrainError(f"{flag} needs a folder, and {folder!r} is none")
        folders.append(Path(folder).absolute())
    return folders, overrides


def _compose(overrides: list[str], folders: list[Path], source: Any = UsersFiles) -> DictConfig:
    if folders:
        urls = ",".join(literal(escape(f"{source.scheme()}://{folder}")) for folder in folders)
        overrides = [*overrides, f"hydra.searchpath=[{urls}]"]
    with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return compose("train", overrides)


def _choices(group: str, folders: list[Path]) -> list[str]:
    roots = [folder / group for folder in (CONFIG_DIR, *folders)]
    found = (path.relative_to(root) for root in roots for path in root.rglob("*.yaml"))
    return sorted(str(path.with_suffix("")) for path in found)


def _prepare(override: str, folders: list[Path]) -> str:
    key, equals, value = override.partition("=")
    if not equals or key.startswith("-"):
        raise TrainError(f"{override!r} is not of the form KEY=VALUE; --help lists the keys")
    if key in GROUPS:
        choices = _choices(key, folders)
        if value not in choices:
            raise TrainError(f"{override}: choose {key} from {', '.join(choices)}")
        if choices.count(value) > 1:  # Hydra would take the first without a word
            raise TrainError(f"{override} names two files; rename the one in --config-dir")
    if key.lstrip("+") in TEXT_KEYS and not value:
        raise TrainError(f"{key} is empty")
    value = escape(value)
    return f"{key}={literal(value) if _is_bare_text(key, value) else value}"


def _is_bare_text(key: str, value: str) -> bool:
    if value == "null" or re.fullmatch(r"""(['"]).*\1""", value):
        return False
    if key.lstrip("+") in TEXT_KEYS:
        return True
    if value.startswith(("[", "{")):
        return False
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:  # its grammar knows only ASCII
        return True
    return "${" in value


def _explain(error: HydraException, overrides: list[str], folders: list[Path]) -> str:
    """Rewords Hydra's error. Hydra would advise adding an unknown key with `+`, which fails."""
    unknown = re.match(r"Could not override '(.+?)'", str(error))
    if not unknown:
        culprit = getattr(error, "override", None)
        return f"cannot read {culprit or 'the overrides'}: {first_line(error)}"
    keys = _values(_compose(_choices_in(overrides), folders))
    if unknown[1] == "model._target_":
        return "model._target_ needs model=custom"
    if "model._target_" in keys and unknown[1].startswith("model."):
        return f"unknown key {unknown[1]}; to pass it to the class, write +{unknown[1]}=..."
    close = difflib.get_close_matches(unknown[1], [*keys, *GROUPS], n=1, cutoff=0.8)
    advice = f"did you mean {close[0]}?" if close else "--help lists the keys"
    return f"unknown key {unknown[1]}; {advice}"
