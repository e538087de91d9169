"""Weights on the Hugging Face hub, with the preprocessing that timm's `config.json` states."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from convgen.data.schema import INTERPOLATIONS, ImageOptions, Resize, Schema
from convgen.errors import Error, reported_as
from convgen.runs.weights import read_weights
from convgen.runtime.engine import Array
from convgen.util.stored import DAMAGE

_NAME = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?(/(?P<file>.+\.safetensors))?")
_WHITE = 255
_LEAST_SHARE = 0.01
_CROP_MODES: dict[str, Resize] = {"center": "crop", "squash": "stretch"}


def read_from_hub(name: str) -> tuple[dict[str, Array], Schema]:
    """The tensors, with `input.mean` and `input.std` if those are stated, and how images are to be read."""
    if not (parts := _NAME.fullmatch(name)):
        raise Error(f"{name} is no name on the hub. Write hf://OWNER/MODEL, and perhaps @REVISION or /FILE.safetensors")
    if not find_spec("huggingface_hub"):
        raise Error(f"{name} needs huggingface_hub, which the `hub` extra brings: pip install huggingface_hub")
    file = parts["file"] or "model.safetensors"
    if not (path := _fetched(name, parts["repository"], parts["revision"], file)):
        raise Error(f"{name} has no {file}. Name its weights, as in {name}/FILE.safetensors")
    tensors, config = read_weights(path)[0], _fetched(name, parts["repository"], parts["revision"], "config.json")
    if not config:
        return tensors, Schema()
    with reported_as(f"cannot use the config.json of {name}", *DAMAGE, AttributeError):
        scaling, schema = _preprocessing(json.loads(config.read_bytes()))
    return scaling | tensors, schema


def _fetched(name: str, repository: str, revision: str | None, file: str) -> Path | None:
    """None if the repository has no such file. What is cached is taken as it is, so later runs need no network."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (known := try_to_load_from_cache(repository, file, revision=revision)) is not None:
            return Path(known) if isinstance(known, str) else None
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        raise Error(
            f"cannot download {name}: the Hugging Face hub cannot be reached, and its cache has no copy of {file}. "
            "Connect once, or let HF_HOME name a cache that has it"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise Error(f"the Hugging Face hub has no {name}, or shows it only after `hf auth login`") from error
    except (errors.HfHubHTTPError, OSError, ValueError) as error:
        raise Error(f"cannot download {name}: {error}") from error


def _preprocessing(config: dict[str, Any]) -> tuple[dict[str, Array], Schema]:
    if not (stated := config.get("pretrained_cfg")):
        return {}, Schema()
    mode, interpolation = stated.get("crop_mode", "center"), stated.get("interpolation", "bilinear")
    share = float(stated.get("crop_pct", 1))
    if mode not in _CROP_MODES or interpolation not in INTERPOLATIONS or not _LEAST_SHARE <= share <= 1:
        raise ValueError(f"convgen has no resizing like crop_mode {mode}, crop_pct {share} and {interpolation}")
    scaling = {f"input.{key}": np.array(stated[key], float) * _WHITE for key in ("mean", "std") if key in stated}
    if not all(np.isfinite(values).all() for values in scaling.values()) or np.min(scaling.get("input.std", 1)) <= 0:
        raise ValueError("its mean must be finite, and its std above zero")
    names = config.get("label_names")
    image = ImageOptions(white=_WHITE, crop_share=share, interpolation=interpolation)
    class_names = tuple(map(str, names)) if isinstance(names, list) else ()
    return scaling, Schema(class_names=class_names, resize=_CROP_MODES[mode], image=image)
