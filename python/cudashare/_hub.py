"""Lets `cudashare serve` take the id of a model on the Hugging Face hub in place of a path."""

from __future__ import annotations

import glob
import importlib
import json
import os
import re
from typing import Any

from ._models.configs import CONFIG, GENERATION
from .errors import Error, InvalidArgumentError, NotFoundError, ResourceError, UnsupportedError

_WEIGHTS, _INDEX = ".safetensors", ".safetensors.index.json"
_FILES = _WEIGHTS, ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf"
_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# The options of src/cli/serve/mod.rs, and whether each takes a value.
_OPTIONS = {"--device": True, "--dtype": True, "--readonly": False, "--keep": False}
# A mistyped path waits this many seconds for a hub that does not answer.
_PATIENCE = 5


def _path_at(arguments: list[str]) -> int | None:
    """Where the PATH of `serve` is. None for any other line, such as one that asks for help."""
    positions: list[int] = []
    rest = iter(range(1, len(arguments)))
    for at in rest:
        option, equals, _ = arguments[at].partition("=")
        if arguments[at] == "--":
            positions += rest
        elif option in _OPTIONS:
            if _OPTIONS[option] and not equals and next(rest, None) is None:
                return None
        elif option.startswith("-"):
            return None
        else:
            positions.append(at)
    return positions[1] if arguments[:1] == ["serve"] and len(positions) == 2 else None


def _is_id(path: str) -> bool:
    """With a folder `models` here, `models/typo` is a path."""
    is_local = os.path.lexists(path.partition("/")[0]) or path.lower().endswith(_FILES)
    return bool(_ID.fullmatch(path)) and not is_local


def _choose(repository: str, files: list[str]) -> str:
    """The file or the index that src/cli/serve/checkpoint.rs takes from a folder of these."""
    names = sorted(name for name in files if "/" not in name and not name.startswith("."))
    for stem in "model", "diffusion_pytorch_model":
        for end in _WEIGHTS, _INDEX:
            if stem + end in names:
                return stem + end
    indexes, weights = ([it for it in names if it.endswith(end)] for end in (_INDEX, _WEIGHTS))
    found = indexes or weights
    if not indexes and weights and all("-of-" in name for name in weights):
        raise InvalidArgumentError(f"{repository!r} has shards such as {found[0]!r}, but no index.")
    if len(found) == 1:
        return found[0]
    if found := found or sorted(name for name in files if name.endswith(_WEIGHTS)):
        raise InvalidArgumentError(
            f"{repository!r} has no one checkpoint at its top, but {found[:20]}. Get one with "
            "`hf download`, and give its path."
        )
    raise InvalidArgumentError(
        f"{repository!r} has no {_WEIGHTS} file. Load the model and publish it, or convert it with "
        "save_pretrained and give that folder."
    )


def _cause(error: Exception) -> str:
    line = next(iter(str(error).splitlines()), "").rstrip(".")
    return f"{type(error).__name__}: {ascii(line)[1:-1]}"


def _download(hub: Any, repository: str, files: list[str]) -> str:
    chosen = _choose(repository, files)
    wanted = {chosen, CONFIG, GENERATION}
    if chosen.endswith(_INDEX):
        with open(hub.hf_hub_download(repository, chosen), "rb") as index:
            shards = set(json.load(index)["weight_map"].values())
        if absent := sorted(shards - set(files)):
            raise InvalidArgumentError(
                f"{repository!r} lacks {absent[0]!r}, which its index lists."
            )
        wanted |= shards
    patterns = [glob.escape(name) for name in sorted(wanted)]
    return os.path.join(hub.snapshot_download(repository, allow_patterns=patterns), chosen)


def _cached(hub: Any, repository: str) -> str | None:
    try:
        folder = hub.snapshot_download(repository, allow_patterns=[], local_files_only=True)
        return os.path.join(folder, _choose(repository, os.listdir(folder)))
    except (OSError, ValueError):
        return None


def _resolve(repository: str) -> str:
    absent = f"{repository!r} is no file or folder"
    try:
        hub = importlib.import_module("huggingface_hub")
        errors = importlib.import_module("huggingface_hub.utils")
    except ImportError:
        raise UnsupportedError(
            f"{absent}. For a model on the Hugging Face hub, run `pip install huggingface_hub`."
        ) from None
    try:
        files = [it.rfilename for it in hub.model_info(repository, timeout=_PATIENCE).siblings]
    except Exception as error:
        if path := _cached(hub, repository):
            return path
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            why = "nor a model on the Hugging Face hub. A private one needs `hf auth login`."
        elif hub.constants.HF_HUB_OFFLINE:
            why = "nor a model with safetensors in the Hugging Face cache. HF_HUB_OFFLINE is set."
        else:
            why = f"and the Hugging Face hub did not give such a model ({_cause(error)})."
        raise NotFoundError(f"{absent}, {why}") from None
    try:
        return _download(hub, repository, files)
    except Error:
        raise
    except errors.GatedRepoError:
        raise ResourceError(
            f"{repository!r} is gated. Ask for access on its page, and run `hf auth login`."
        ) from None
    except Exception as error:
        raise ResourceError(f"{repository!r} could not be downloaded ({_cause(error)}).") from None


def with_local_path(arguments: list[str]) -> list[str]:
    """The command line, with the downloaded checkpoint in place of a hub id."""
    at = _path_at(arguments)
    if at is None or not _is_id(arguments[at]):
        return arguments
    return [*arguments[:at], _resolve(arguments[at]), *arguments[at + 1 :]]
