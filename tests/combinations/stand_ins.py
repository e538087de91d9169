"""Patches that let tiny models take the paths of real ones. Run as a module, this is `convgen` with them."""

import sys

import pytest

from convgen import cli
from convgen.backends.cpu import library
from convgen.graph.passes.casts import hidden_feature_maps
from convgen.runtime.cuda import device
from tests import emulator


def narrow_everything(patch):
    """bfloat16 stores only maps that leave the cache, and these never would."""

    def narrowed(plan):
        return hidden_feature_maps(results := plan.schedule.program.results) - set(results)

    patch.setattr(library, "worth_narrowing", narrowed)


def provide_gpu(patch):
    if device.why_unusable():
        emulator.install(patch)


if __name__ == "__main__":
    narrow_everything(lasting := pytest.MonkeyPatch())
    if "--target=cuda" in sys.argv:
        provide_gpu(lasting)
    cli.main()
