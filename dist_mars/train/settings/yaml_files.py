"""Reads the YAML files that users bring, in any of YAML's encodings and in bounded time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dist_mars.train.errors import TrainError

MAX_BYTES = 1 << 18
MAX_VALUES = 10_000
MAX_INTERPOLATIONS = 1_000
MAX_IN_ONE_VALUE = 10  # the time to parse them grows steeply as they nest
MARK = "<from a file of the user's>"


def read_yaml(path: Path) -> str:
    """Returns a YAML mapping's text. Refuses one that is too large, with its aliases expanded."""
    with open(path, "rb") as file:
        raw = file.read(MAX_BYTES + 1)
    try:
        if len(raw) > MAX_BYTES:
            raise ValueError(f"over {MAX_BYTES:,} bytes; shorten it")
        text = raw.decode(json.detect_encoding(raw))  # YAML marks its encoding as JSON does
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        if not isinstance(nodes[0], yaml.MappingNode | None):
            raise ValueError("it must hold lines of the form key: value")
        for node in nodes:  # grows as it goes, and without end for an alias inside itself
            if isinstance(node, yaml.MappingNode):
                nodes += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                nodes += node.value
            if len(nodes) > MAX_VALUES:
                raise ValueError(f"over {MAX_VALUES:,} values with its aliases; use fewer")
        uses = [node.value.count("${") for node in nodes if isinstance(node, yaml.ScalarNode)]
        if sum(uses) > MAX_INTERPOLATIONS or max(uses, default=0) > MAX_IN_ONE_VALUE:
            raise ValueError(
                f"over {MAX_IN_ONE_VALUE} interpolations in one value, or "
                f"{MAX_INTERPOLATIONS:,} in all; use fewer"
            )
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise _unreadable(path, error) from None
    return text


@contextmanager
def limit_interpolations() -> Iterator[None]:
    """Bounds the `${...}` that OmegaConf resolves. Values that cite each other can multiply."""
    resolve, calls = Container.resolve_parse_tree, count(1)

    def counted(*args: Any, **options: Any) -> Any:
        if next(calls) > MAX_INTERPOLATIONS:
            raise TrainError(f"over {MAX_INTERPOLATIONS:,} interpolations to resolve; use fewer")
        return resolve(*args, **options)

    with patch.object(Container, "resolve_parse_tree", counted):
        yield


class UsersFiles(FileConfigSource):
    """A Hydra source for the user's files. Unlike Hydra's, it limits aliases and skips a BOM."""

    @staticmethod
    def scheme() -> str:
        return "users"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_yaml(path)
        try:
            config, header = OmegaConf.create(text), self._get_header_dict(text)
        except (ValueError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
            raise _unreadable(path, error) from None
        if config_path.startswith("recipe/"):  # Hydra would miss its header after a `---`
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)


class MarkedFiles(UsersFiles):
    """A source that replaces each value with `MARK`, to show which keys the user's files set."""

    @staticmethod
    def scheme() -> str:
        return "marked"

    def load_config(self, config_path: str) -> ConfigResult:
        def marked(value: Any) -> Any:
            return {k: marked(v) for k, v in value.items()} if isinstance(value, dict) else MARK

        result = super().load_config(config_path)
        tree: Any = OmegaConf.to_container(result.config)
        result.config = OmegaConf.create(marked(tree) | {"defaults": tree.get("defaults", [])})
        return result


def _unreadable(path: Path, error: Exception) -> TrainError:
    cause = re.sub(r'in "<unicode string>", ', "at ", " ".join(str(error).split()))
    if isinstance(error, RecursionError):
        cause = "it is nested too deeply; flatten it"
    elif isinstance(error, UnicodeError):
        cause += "; save it as UTF-8"
    return TrainError(f"cannot read the config {path}: {cause}")


Plugins.instance().register(UsersFiles)
Plugins.instance().register(MarkedFiles)
