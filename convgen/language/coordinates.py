"""Refuses what cannot go with boxes or keypoints."""

from collections.abc import Mapping

from convgen.language.binding import BoundCall
from convgen.language.definition import Definition
from convgen.language.source import ModelError
from convgen.layers.arguments import StatementError

_NOT_FOR_BOXES = {
    "tta": "its boxes cannot be averaged over mirror images",
    "augment cutmix": "it would cover objects whose boxes stay",
    "augment keypoints": "its boxes move without it",
    "augment keep_targets": "its boxes always move",
}


def check_coordinates(definition: Definition, lines: Mapping[str, BoundCall]) -> None:
    """`lines` are those of the train section."""
    for layer in (layer for layer in definition.layers if layer.kind == "detect"):
        if definition.has_several or definition.output.name != layer.name:
            hint = "a detector has one input, and no other layer or output follows `detect`"
            raise ModelError(layer.span, "`detect` must give the model's only output", hint)
        _check_detector(definition, lines)
    if not definition.detector and (line := lines.get("augment keypoints")):
        with line.located():
            _check_keypoints(definition)
        if definition.settings.tta:
            with lines["tta"].located():
                raise StatementError("`tta` would average keypoints with their mirror images", "leave it out")


def _check_detector(definition: Definition, lines: Mapping[str, BoundCall]) -> None:
    for name, line in lines.items():
        with line.located():
            if name in _NOT_FOR_BOXES and (name != "tta" or definition.settings.tta):
                raise StatementError(f"a detector takes no `{name}`, as {_NOT_FOR_BOXES[name]}", "leave it out")
            if name.split()[0] == "loss" and line.call.name != "detection":
                raise StatementError("a detector takes only `loss detection`", "leave this line out")


def _check_keypoints(definition: Definition) -> None:
    augmenter, shapes = definition.augmenter(), definition.output_shapes
    assert augmenter.keypoints
    losses = {name: definition.loss_of(name, False) for name in shapes}
    fitting = [name for name, shape in shapes.items() if augmenter.keypoints.applies_to(losses[name], shape)]
    fitting = [name for name in fitting if not definition.outputs[name].logits("softmax")]
    if len(fitting) != 1:
        found = f"{' and '.join(fitting)} may each be" if fitting else "the model has none"
        hint = "for 5 keypoints, end in `dense 10`"
        raise StatementError(f"keypoints need one flat output with an x and a y for each, but {found}", hint)
    if (mirrored := augmenter.keypoints.mirrored) and len(mirrored) != (count := shapes[fitting[0]][0] // 2):
        message = f"`mirrored` has {len(mirrored)} numbers, but there are {count} keypoints"
        raise StatementError(message, "give one for each", "mirrored")
