"""Compares a compiled model with its PyTorch twin, on random weights and samples."""

from math import prod

import numpy as np
import torch

import convgen
from convgen.graph.named import as_named, for_each
from convgen.graph.network import Kind
from convgen.layers.losses import Form
from tests.oracle import Twin, torch_loss

TOLERANCE = 1e-9  # in float64, of a tensor's largest element


def compiled(folder, text, target, **options):
    path = folder / "model.net"
    path.write_text(text, encoding="utf-8")
    return convgen.compile(path, target=target, **{"precision": "float64", "threads": 2} | options)


def assert_close(actual, expected, what, floor=0.0):
    """`floor` is the least scale, for a tensor that is zero only by cancellation. NaN fails."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), what
        for name, each in expected.items():
            assert_close(actual[name], each, f"{what}: {name}", floor)
        return
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert np.shape(actual) == expected.shape, what
    allowed = TOLERANCE * max(np.abs(expected).max(), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, equal_nan=False, err_msg=what)


def random_weights(definition, generator):
    """Nothing is left at 0 or 1, where a fault could hide."""

    def draw(name, shape):
        if name.endswith((".std", ".running_var")):
            return generator.uniform(0.5, 2, shape)
        if name.endswith(".weight") and len(shape) == 1:
            return generator.uniform(0.5, 1.5, shape) * generator.choice([1, 1, 1, -1], shape)
        return generator.normal(0, prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.5, shape)

    stored = (variable for variable in definition.variables if variable.kind is not Kind.CONSTANT)
    return {variable.name: draw(variable.name, variable.shape) for variable in stored}


class Pair:
    """A model and its twin with the same random weights. `class_labels` says which targets `samples` draws."""

    def __init__(self, folder, text, target, batch, class_labels=False, seed=0, **options):
        self.generator = np.random.default_rng(seed)
        self.model = compiled(folder, text, target, batch=batch, **options)
        self.definition = self.model.definition
        self.loss = self.definition.loss_for(
            for_each(bool, class_labels), is_soft=for_each("soft".__eq__, for_each(str, class_labels))
        )
        weights = random_weights(self.definition, self.generator)
        self.model.load(weights)
        self.twin = Twin(self.definition, weights, torch.float64)

    def samples(self, count):
        x = {name: self.generator.normal(size=(count, *shape)) for name, shape in self.definition.input_shapes.items()}
        return as_named(x), as_named({name: self._targets(name, count) for name in self.loss.by_output})

    def _targets(self, name, count):
        loss = self.loss.by_output[name]
        shape = (count, *loss.target_shape)
        if loss.form is Form.CLASSES:
            y = self.generator.integers(self.definition.output_shapes[name][0], size=shape)
            return y if loss.ignore is None or not np.isnan(loss.ignore) else y.astype(float)
        y = self.generator.uniform(size=shape)
        if loss.ignore is not None:
            y[self.generator.random(shape) < 0.3] = loss.ignore
        return y / y.sum(1, keepdims=True) if loss.takes_classes else y

    def predictions(self, x):
        """The model's, and the twin's."""
        with torch.no_grad():
            return self.model.predict(x), self.twin.eval()(for_each(torch.from_numpy, x))

    def twin_loss(self, x, y, class_weights=None):
        """In training mode, so it moves the twin's statistics. It leaves the gradients in the twin."""
        self.twin.train().zero_grad()
        loss = torch_loss(self.loss, class_weights)(
            self.twin, for_each(torch.from_numpy, x), for_each(torch.from_numpy, y)
        )
        if loss.requires_grad:
            loss.backward()
        return loss

    def assert_same_gradients(self, x, y, describe=str):
        loss, gradients = self.model.gradients(x, y)
        assert_close(loss, self.twin_loss(x, y), "the loss")
        expected = {
            name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            for name, tensor in self.twin.tensors().items()
            if tensor.requires_grad
        }
        assert list(gradients) == list(expected)
        largest = max((float(gradient.abs().max()) for gradient in expected.values()), default=0)
        for name in reversed(gradients):  # the last wrong one is nearest to the fault
            assert_close(gradients[name], expected[name], f"the gradient of {describe(name)}", floor=1e-3 * largest)

    def assert_same_state(self):
        state = self.model.tensors()
        for name, tensor in self.twin.tensors().items():
            assert_close(state[name], tensor, name)
