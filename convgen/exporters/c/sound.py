"""Exports a model of sound: a front end that works a frame at a time, around the export of the network behind it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from convgen.backends.common.formulas import literal
from convgen.backends.common.templates import render
from convgen.errors import Error
from convgen.exporters.c import interface
from convgen.exporters.c.folder import Exported, Folder, Sizes
from convgen.layers.spectra import DECIBELS_PER_LOG, LEAST_POWER, FrontEnd
from convgen.util.arithmetic import ceil_div

_NETWORK = "_network"
_BYTES = {"int16_t": 2, "uint16_t": 2, "int32_t": 4, "float": 4}
_KERNELS = 2  # the FFT, and the bands with their logarithms
_ALIGNMENT = 64  # no network's arena needs more


@dataclass(frozen=True)
class SoundFolder(Folder):
    """The network is exported under the name NAME_network, with its source at the start of NAME.c."""

    front_end: FrontEnd

    @staticmethod
    def around(folder: Folder, front_end: FrontEnd) -> "SoundFolder":
        return SoundFolder(folder.path, folder.title, folder.prefix + _NETWORK, front_end)

    def write(
        self, templates: Mapping[str, str], ready: Mapping[str, bytes], values: Mapping[str, Any], sizes: Sizes
    ) -> Exported:
        outer, front = Folder(self.path, self.title, self.prefix.removesuffix(_NETWORK)), self.front_end
        if stream := values["stream"]:
            front.check_causal()
            stream = replace(stream, first_result=front.samples_for(stream.first_result), hop=front.hop * stream.hop)
        elif not values.get("ends", True):
            raise Error(f"the last layer of {self.title} leaves no result in the arena. Export it with --batch 2")

        def renamed(text: str) -> str:
            for ending in ("_weights.c", "_weights.bin", "_support.h", ".c"):
                text = text.replace(self.prefix + ending, outer.prefix + ending)
            return text

        comment = ["// It is the features of sound: a channel for each band or coefficient, along the frames."]
        inner = {
            **values,
            **self.names,
            "tables": {},
            "inputs": [replace(values["inputs"][0], comments=comment)],
            "has_predict_file": False,
        }
        texts = {file: render(f"exporters/c/{each}.jinja", **inner) for file, each in templates.items()}
        texts |= {file: content.decode() for file, content in ready.items() if file.endswith(".c")}
        texts.pop(f"{self.prefix}_predict.c", None)  # the front end needs floats too
        source = renamed(texts.pop(f"{self.prefix}.c"))
        files = {renamed(file): content for file, content in ready.items()}
        files |= {renamed(file): renamed(text).encode() for file, text in texts.items()}

        members = _members(front, is_stream=bool(stream))
        constants = _constants(front)
        table_bytes = sum(_BYTES[kind] * len(numbers) for kind, numbers in constants["tables"].values())
        own_bytes = sum(_BYTES[kind] * count for kind, count in members.values())
        arena_bytes = ceil_div(sizes.arena_bytes + own_bytes, _ALIGNMENT) * _ALIGNMENT
        shape = (1,) if stream else (1, front.length)
        values = {
            **values,
            **interface.sound_input(values["inputs"][0], shape, front.rate),
            "front": front,
            "network": {"prefix": self.prefix, "PREFIX": self.prefix.upper(), "source": source},
            "arena": {"members": members, "bytes": arena_bytes, "alignment": _ALIGNMENT},
            "stream": stream,
            "sound": constants,
        }
        own = {f"{outer.prefix}.h": "sound/model.h", f"{outer.prefix}.c": "sound/model.c"}
        sizes = Sizes(sizes.weight_bytes + table_bytes, arena_bytes, sizes.kernels + _KERNELS)
        return outer.write(own, files, values, sizes)


def _points(front: FrontEnd) -> int:
    """Of the complex FFT. An even number of real samples go through it in pairs."""
    return front.fft if front.fft % 2 else front.fft // 2


def _members(front: FrontEnd, *, is_stream: bool) -> dict[str, tuple[str, int]]:
    """What the arena has beside the network's: the type and the length of each array."""
    members = {"work": ("float", 4 * _points(front))}
    if is_stream:
        return members | {"taken": ("int32_t", 1), "samples": ("int16_t", front.fft)}
    return members | {"samples": ("int16_t", front.length)}


def _constants(front: FrontEnd) -> dict[str, Any]:
    def floats(numbers: Any) -> list[str]:
        return [literal(each, "float32") for each in np.ravel(numbers).astype(np.float32).tolist()]

    bins = [np.flatnonzero(band) for band in front.mel_filters]
    angles = 2 * np.pi * np.arange(front.fft) / front.fft
    tables = {
        "window": ("float", floats(front.taper)),
        "twiddles": ("float", floats(np.column_stack([np.cos(angles), -np.sin(angles)]).round(12))),
        "first_bins": ("uint16_t", [int(each[0]) if len(each) else 0 for each in bins]),
        "filter_starts": ("uint16_t", [*accumulate(map(len, bins), initial=0)]),
        "filters": ("float", floats(front.mel_filters[front.mel_filters > 0]) or ["0"]),
    }
    if front.coefficients:
        tables["dct"] = "float", floats(front.dct)
    least, factor, ratio = floats([LEAST_POWER, DECIBELS_PER_LOG, 10 ** (-(front.top_db or 0) / 10)])
    return {"tables": tables, "points": _points(front), "least_power": least, "db_per_log": factor, "top_ratio": ratio}
