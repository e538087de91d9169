"""`convgen summary`."""

import re

import pytest

from convgen.language import parse_model
from convgen.report.summary import lint, summary_lines


def summarize(definition, memory=None):
    return "\n".join(summary_lines(definition, memory))


def test_the_whole_text():
    text = "input 3x9x8; conv 4 2 pad=same frozen=true; maxpool 3x2 pad=0x1; batchnorm; flatten; dense 100"
    assert summarize(parse_model(text, "model.net"), memory=lambda: 2_345_678).splitlines() == [
        "layer       kind       output  padding           parameters   FLOPs  field",
        "----------  ---------  ------  ----------------  ----------  ------  -----",
        "input       input      3x9x8                                           1x1",
        "conv1       conv       4x9x8   [[0, 1], [0, 1]]          52   6,912    2x2",
        "maxpool1    maxpool    4x3x5   0x1                                     4x3",
        "batchnorm1  batchnorm  4x3x5                              8            4x3",
        "flatten1    flatten    60                                              all",
        "dense1      dense      100                            6,100  12,000    all",
        "",
        "Parameters: 6,160, of which 52 are frozen",
        "FLOPs: 18,912 to predict one sample, in convolutions and dense layers",
        "Memory: 2.3 MB (2,345,678 bytes) to train at batch 32",
    ]


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("conv 1 3; conv 1 3; conv 1 3", "7"),
        ("conv 1 5; maxpool 2; conv 1 5; maxpool 2", "16"),
        ("conv 1 3 stride=2; crop 20; separable 1 3 dilation=4", "19"),
        ("a: conv 1 3 pad=same; conv 1 7 pad=same; b: relu; from a; add b", "9"),
        ("maxpool 4; upsample 2; conv 1 3", "8"),
        ("maxpool 2; deconv 1 4 stride=2; conv 1 3", "6"),
        ("a: relu; global_avgpool; mul a", "all"),
        ("groupnorm 1", "all"),
    ],
)
def test_receptive_fields(text, field):
    table = summarize(parse_model(f"input 1x64; {text}", "model.net")).split("\n\n")[0]
    assert table.split()[-1] == field


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("maxpool 2", "maxpool1 drops the last row of its 3x9x8 input; `ceil=true`"),
        ("conv 4 5 stride=5", "drops the last 4 rows and the last 3 columns"),
        ("a: relu; conv 4 1; b: relu; from a; tanh", "the output of b is never used"),
        ("softmax; flatten; softmax", "softmax2 is a second softmax, after softmax1"),
        ("conv 1 1; softmax", "always gives 1"),
        ("softmax; upsample 2; train { loss cross_entropy }", "would take the output of softmax1 for logits"),
        ("map (sigmoid(2 * x)); train { loss binary_cross_entropy }", "would take the output of map1 for logits"),
    ],
)
def test_likely_mistakes(text, warning):
    (found,) = lint(parse_model(f"input 3x9x8\n{text}", "model.net"))
    assert re.match(r"model\.net:2:\d+: warning: ", found)
    assert warning in found


@pytest.mark.parametrize("text", ["conv 4 1 stride=2", "maxpool 2 ceil=true", "softmax; conv 2 1; softmax"])
def test_what_is_no_mistake(text):
    assert lint(parse_model(f"input 3x9x8; {text}", "model.net")) == []
