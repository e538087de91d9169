"""Random models against PyTorch. With `-m ""`, CONVGEN_TEST_MODELS and CONVGEN_TEST_FIRST_SEED choose others."""

import os

import numpy as np
import pytest

from convgen.data.arrays import rows_of
from tests.agreement import Pair, assert_close
from tests.random_models import random_branched_model, random_model

FIRST_SEED = int(os.environ.get("CONVGEN_TEST_FIRST_SEED", "0"))
MODELS = int(os.environ.get("CONVGEN_TEST_MODELS", "24"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + MODELS))
@pytest.mark.sweep(every=9)
def test_random_model(seed, target, tmp_path):
    _compare(*random_model(seed), seed, target, tmp_path)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + MODELS // 6))
@pytest.mark.sweep(every=5)
def test_random_model_with_several_inputs_and_outputs(seed, target, tmp_path):
    _compare(*random_branched_model(seed), seed, target, tmp_path)


def _compare(text, class_labels, seed, target, tmp_path):
    print(text)
    batch = 3 + seed % 7
    pair = Pair(tmp_path, text, target, batch, class_labels, seed)
    x, y = pair.samples(batch + 1)
    assert_close(*pair.predictions(x), "the output")
    for count in (batch, 2 + seed % (batch - 2)):
        pair.assert_same_gradients(rows_of(x, np.s_[-count:]), rows_of(y, np.s_[-count:]))
