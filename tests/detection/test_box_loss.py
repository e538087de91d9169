"""The head's loss, and targets that move with their image."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.check.comparisons import check
from convgen.graph.module import Graph
from convgen.language import parse_model
from tests.agreement import assert_close

MODEL = "input 2x16x24\nconv 5 4 stride=4; tanh\ndetect 3\ntrain { batch 3; normalize none; %s }"
BOXES = [
    [[0, 1, 1, 23.5, 15, 0], [2, 9.25, 6.125, 12, 8.5, 0], [1, 17, -1, 25, 5, 0]],
    [],
    [[1, 0, 0, 13, 13, 2], [0, 7, 5, 15, 12, 0], [2, 21, 9, 40, 15, 0], [2, 15, 1, 21, 7, 1]],
]


def compiled(folder, text, target="cpu"):
    (folder / "toy.net").write_text(text)
    return convgen.compile(folder / "toy.net", target=target, threads=1)


def reference_loss(outputs, samples):
    """One point at a time, for a 16x24 input at stride 4."""
    total, objects = 0, len(samples)
    for output, rows in zip(outputs, samples, strict=True):
        learnt, ignored = [], []
        for label, *edges, flag in rows:
            cut = np.clip(edges, 0, [24, 16, 24, 16]).astype(float)
            is_seen = np.prod(cut[2:] - cut[:2]) > 0.6 * (edges[2] - edges[0]) * (edges[3] - edges[1])
            (learnt if is_seen and not flag else ignored).append((label, cut))
        objects += len(learnt)
        points = np.indices((4, 6))[::-1].reshape(2, -1).T * 4 + 2.0
        spreads = [np.maximum((box[2:] - box[:2]) / 10, 2) for _, box in learnt]
        bells = [
            np.exp(-(((points - (box[:2] + box[2:]) / 2) / spread) ** 2).sum(axis=1) / 2)
            for (_, box), spread in zip(learnt, spreads, strict=True)
        ]
        for at, (point, values) in enumerate(zip(points, output.flatten(1).T, strict=True)):
            target, closeness = torch.zeros(3, dtype=values.dtype), 0
            if learnt:
                shares = [
                    bell[at] / (2 * np.pi * spread.prod() / 16) for bell, spread in zip(bells, spreads, strict=True)
                ]
                owner = np.argmax(shares)
                target[learnt[owner][0]] = closeness = bells[owner][at] / bells[owner].max()
                sides, (start, end) = 16 * torch.exp(values[2:4] / 4), torch.tensor(learnt[owner][1]).view(2, 2)
                first = torch.tensor(point) + (values[:2] / 16 - 0.5) * sides
                overlap = (torch.minimum(first + sides, end) - torch.maximum(first, start)).clamp(0).prod()
                hull = (torch.maximum(first + sides, end) - torch.minimum(first, start)).prod()
                union = sides.prod() + (end - start).prod() - overlap
                total += 2 * shares[owner] * (1 - overlap / union + (hull - union) / hull)
            weight = (
                closeness if any((box[:2] <= point).all() and (point <= box[2:]).all() for _, box in ignored) else 1
            )
            surprise = F.binary_cross_entropy_with_logits(values[4:], target, reduction="none")
            total += weight * (surprise * (values[4:].sigmoid() - target) ** 2).sum()
    return total / objects


def test_the_loss_and_its_gradients_match_pytorch(target, tmp_path):
    model, random = compiled(tmp_path, MODEL % "precision float64", target), np.random.default_rng(0)
    model.load({name: random.normal(0, 0.7, each.shape) for name, each in model.parameters().items()})
    x = random.normal(size=(3, 2, 16, 24))
    twins = {name: torch.tensor(each.astype(float), requires_grad=True) for name, each in model.parameters().items()}
    first, first_bias, *last = twins.values()
    wanted = reference_loss(F.conv2d(F.conv2d(torch.tensor(x), first, first_bias, 4).tanh(), *last), BOXES)
    wanted.backward()
    loss, gradients = model.gradients(x, BOXES)
    assert_close(loss, wanted.item(), "the loss")
    for name, twin in twins.items():
        assert_close(gradients[name], twin.grad.numpy(), name)


@pytest.mark.sweep(every=2)
def test_check_passes(target):
    assert check(parse_model(MODEL % "augment flip; augment mixup", "toy.net"), target=target).passed


def augmented(model, x, y):
    """What a training step sees."""
    state = model.state
    task, x, y = state.checked(x, y)
    new = {old.op.name: tensor for old, tensor in state.definition.network(task.loss).augmented.items()}
    engine = state.engine_for({"augment": Graph({"x": new["inputs"], "y": new["targets"]}, training=True)}, len(x))
    step = state.step_inputs(engine.interface, np.zeros(1), augmenting=True)
    outputs = engine.run(("augment",), engine.hold({"inputs": x, "targets": y}), step)
    return outputs["x"].reshape(x.shape), outputs["y"].reshape(y.shape)


MOVES = "augment flip both; augment shift 3; augment crop 0.7; augment rotate 25"


def test_boxes_move_with_their_pixels(target, tmp_path):
    x = np.zeros((24, 1, 48, 64), np.float32)
    x[:, :, 17:27, 22:38] = 1
    model = compiled(tmp_path, f"input 1x48x64; maxpool 8; detect 3; train {{ {MOVES} }}", target)
    images, targets = augmented(model, x, [[[2, 22, 17, 38, 27, 1]]] * len(x))
    assert targets[:, 0, 1].std() > 2 and (targets[:, 0, [0, 5]] == [2, 1]).all() and (targets[:, 1:, 0] == -1).all()
    for image, (_, *edges, _) in zip(images, targets[:, 0], strict=True):
        rows, columns = np.nonzero(image[0] > 0.3)
        np.testing.assert_allclose(edges, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)


@pytest.mark.parametrize(("units", "order"), [("pixels", "xy"), ("fractions", "yx")])
def test_keypoints_move_with_their_pixels(units, order, target, tmp_path):
    places, grid = np.array([[20, 22], [40, 21], [31, 28]]), np.indices((48, 64))[::-1]
    spots = np.exp(-((grid - places[..., None, None]) ** 2).sum(axis=1) / 4)
    offset, scale, step = (0.5, [64, 48], -1) if units == "fractions" else (0, 1, 1)
    y = np.append(((places + offset) / scale)[:, ::step], [np.nan, 0.5])
    line = f"augment keypoints {units} order={order} mirrored=[1, 0, 2, 3]; loss mse ignore=nan"
    model = compiled(tmp_path, f"input 3x48x64; global_avgpool; dense 8; train {{ {MOVES}; {line} }}", target)
    images, targets = augmented(model, np.tile(spots, (24, 1, 1, 1)), np.tile(y, (24, 1)))
    centres = (images[:, :, None] * grid).sum(axis=(3, 4)) / images.sum(axis=(2, 3))[..., None]
    is_mirrored = np.linalg.det(centres[:, 1:] - centres[:, :1]) < 0
    centres[is_mirrored] = centres[is_mirrored][:, [1, 0, 2]]
    assert 4 < is_mirrored.sum() < 20 and np.isnan(targets[:, 6:]).all()
    np.testing.assert_allclose(targets[:, :6].reshape(-1, 3, 2)[..., ::step] * scale - offset, centres, atol=0.05)


def test_keypoints_in_other_units_are_refused(tmp_path):
    model = compiled(tmp_path, "input 1x8x8; flatten; dense 2; train { augment flip; augment keypoints }")
    with pytest.raises(convgen.Error, match="fractions"):
        model.fit((np.zeros((2, 1, 8, 8)), [[0.2, 0.9], [0.4, 0.1]]))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("detect 2; relu", "only output"),
        ("a: relu; detect 2; output boxes; from a; output map", "only output"),
        ("flatten; detect 2", "2-D map"),
        ("detect 2; train { tta flip }", "no `tta`"),
        ("detect 2; train { augment cutmix }", "cover objects"),
        ("detect 2; train { loss mse }", "only `loss detection`"),
        ("conv 6 1; train { loss detection }", "needs boxes"),
        ("flatten; dense 2; train { augment keypoints; tta flip }", "mirror images"),
        ("flatten; dense 3; train { augment keypoints }", "an x and a y"),
        ("flatten; dense 4; train { augment keypoints mirrored=[0] }", "2 keypoints"),
    ],
)
def test_what_cannot_go_with_coordinates_is_refused(text, problem):
    with pytest.raises(convgen.Error, match=problem):
        parse_model(f"input 3x8x8; {text}", "toy.net")


@pytest.mark.parametrize(
    ("y", "problem"),
    [([[[3, 1, 1, 4, 4]]], "class from 0 to 2"), ([[[0, 6, 6, 4, 4]]], "left below right"), (np.zeros((1, 4)), "5")],
)
def test_bad_arrays_of_boxes_are_refused(y, problem, tmp_path):
    with pytest.raises(convgen.Error, match=problem):
        compiled(tmp_path, MODEL % "").step(np.zeros((1, 2, 16, 24)), y)
