"""Chooses a model's loss by the targets that it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from convgen.data.arrays import Namer, TargetRule, are_class_labels, described
from convgen.data.boxes import BoxRule, with_room
from convgen.data.reshaping import from_one_hot
from convgen.graph.named import SOLE, Named, as_named, by_name
from convgen.language import Definition, Loss
from convgen.layers.losses import Form
from convgen.runtime.engine import Array


@dataclass(frozen=True, eq=False)
class Task:
    """A loss, and the targets that it takes. With several outputs, each that is trained has a task of its own."""

    loss: Loss
    rule: TargetRule
    parts: Mapping[str, "Task"] = field(default_factory=dict)

    @property
    def by_output(self) -> Mapping[str, "Task"]:
        return self.parts or {SOLE: self}

    @cached_property
    def class_labels(self) -> Named[bool | None]:
        return {name: part.loss.takes_classes for name, part in self.parts.items()} or self.loss.takes_classes

    def checked(self, targets: Named[Array], count: int, what: str, namer: Namer = None) -> Named[Array]:
        if not isinstance(targets, dict):
            return self.rule.check(targets, count, what, namer)
        return {
            name: self.parts[name].rule.check(each, count, described(what, name), namer)
            for name, each in targets.items()
        }


class Tasks:
    """The same loss is always the same `Task`, so that it keeps its build."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._shapes = definition, definition.output_shapes
        self._voids: dict[str, int | None] = {}
        self._by_loss: dict[object, Task] = {}
        self._by_shapes: dict[object, Task] = {}
        self._soft: set[str] = set()  # the outputs that have had soft targets
        self._own_loss_takes_classes = cache(lambda name: definition.loss_of(name, False).takes_classes)

    def ignore_void(self, label: int | None, name: str) -> None:
        if label is not None and label != self._voids.get(name):
            self._voids[name], self._by_shapes = label, {}

    def of(self, class_labels: Named[bool | None], is_soft: Named[bool] = False) -> Task:
        loss = self._definition.loss_for(class_labels, self._voids, is_soft=is_soft)
        parts = {name: Task(part, self._rule(name, part)) for name, part in loss.by_output.items()}
        task = parts.get(SOLE) or Task(loss, next(iter(parts.values())).rule, parts)
        key = tuple(
            (name, part.name, part.form, str(part.ignore), part.target_shape) for name, part in loss.by_output.items()
        )
        return self._by_loss.setdefault(key, task)

    def _rule(self, name: str, loss: Loss) -> TargetRule:
        if detector := self._definition.detector:
            return BoxRule(loss.name, loss.target_shape, detector.classes)
        classes = self._shapes[name][0] if loss.form is Form.CLASSES else None
        are_fractions = bool(loss.activation or loss.threshold)
        return TargetRule(loss.name, loss.target_shape, classes, loss.ignore, loss.activation, are_fractions)

    def for_targets(self, given: Named[Array], what: str, trained_on: Named[bool | None]) -> tuple[Task, Named[Array]]:
        """The task that targets of this shape imply. One-hot rows become class numbers, unless soft ones came first."""
        targets, shapes = dict(by_name(given)), []
        if detector := self._definition.detector:  # the room only grows, so that few builds serve any targets
            targets[SOLE] = with_room(targets[SOLE], detector.room, what)
            if targets[SOLE].shape[1] > detector.room:
                self._definition = self._definition.with_room(targets[SOLE].shape[1])
        for name, values in targets.items():
            shape = self._shapes[name]
            if values.shape[1:] == shape and name not in self._soft and self._takes_probabilities(name, trained_on):
                targets[name] = values = from_one_hot(values, described(what, name))
                self._soft |= {name} if values.shape[1:] == shape else set()
            shapes.append((name, values.shape[1:]))
        if (task := self._by_shapes.get(key := tuple(shapes))) is None:
            are_soft = {name: name in self._soft and shape == self._shapes[name] for name, shape in shapes}
            are_classes: dict[str, bool | None] = {
                name: are_soft[name] or are_class_labels(values, self._shapes[name]) for name, values in targets.items()
            }
            task = self._by_shapes[key] = self.of(are_classes, are_soft)
        return task, as_named(targets)

    def _takes_probabilities(self, name: str, trained_on: Named[bool | None]) -> bool:
        loss = self._definition.settings.loss
        if loss and loss.of(name):
            return self._own_loss_takes_classes(name)
        # Weights that were trained on such targets as values go on with their loss.
        return bool(self._definition.outputs[name].logits("softmax")) and by_name(trained_on).get(name) is not False
