"""The layout of a checkpoint from transformers or sentence-transformers."""

from pathlib import Path
from typing import NamedTuple

from jaxkern.models.config import Config
from jaxkern.models.files import read_config, read_json


class Module(NamedTuple):
    kind: str  # A class of sentence-transformers by its name, and any other by its whole path.
    folder: Path


def _module(entry: Config) -> Module:
    path = entry.get("type", str, "")
    kind = path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
    return Module(kind, entry.path.parent / entry.get("path", str, ""))


class Checkpoint:
    """Its settings, whatever its architecture.

    Attributes:
        modules: Those of sentence-transformers, if any. The first is the transformer.
        module_traces: The names of other files that come with such modules.
        folder, config: The transformer's own.
        module_config, pipeline_config: What sentence-transformers says of the transformer, and of
            all modules together.
    """

    def __init__(self, root: Path) -> None:
        listing = root / "modules.json"
        self.modules = [_module(Config(entry, listing)) for entry in read_json(listing, list)]
        self.folder = self.modules[0].folder if self.modules else root
        if (adapter := self.folder / "adapter_config.json").is_file():
            raise ValueError(f"{adapter} describes an adapter; merge it into the weights first")
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.folder} has no config.json, so it is not a checkpoint")

        self.pipeline_config = read_config(root / "config_sentence_transformers.json")
        found = sorted(self.folder.glob("sentence_*_config.json"))
        traces = (*found, self.pipeline_config.path, root / "1_Pooling")
        self.module_traces = [path.name for path in traces if path.exists()]
        self.module_config = read_config(found[0]) if found else Config({}, self.folder)
        module = self.module_config
        overrides = module.section("config_args") | module.section("config_kwargs")
        self.config = read_config(self.folder / "config.json") | overrides
