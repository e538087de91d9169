"""The pass from a model's float graph to its int8 graph.

Maps join the convolution or resampling in front of them while they are affine or clip, which folds biases, batch norm
and ReLU. Any other function of one int8 tensor becomes a table.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from itertools import product
from typing import NoReturn

import numpy as np

from convgen.errors import Error
from convgen.graph import primitives, quantized
from convgen.graph.expr import Expr, substitute, walk
from convgen.graph.geometry import Axis, BandMatrix, Window
from convgen.graph.network import Array, Kind
from convgen.graph.primitives import ByMode, Map, Over, Reduce, storage
from convgen.graph.quantized import HIGHEST, LOWEST, Affine, Operation, Quantization, QuantizedGraph, QuantizedTensor
from convgen.graph.tensor import Shape, Tensor, tensors_in
from convgen.language import Definition
from convgen.quantization.features import divided_for_int8
from convgen.quantization.formulas import Polynomial, as_polynomial, evaluated
from convgen.quantization.rounding import Rounding, kernels_of, weight_integers, weight_scale

PROBABILITIES = Quantization(1 / 256, LOWEST)


def named_points(definition: Definition) -> dict[str, Tensor]:
    """All that may be rounded, by its name in the weights file. Layers that change nothing share a tensor."""
    points = {}
    for layer in definition.layers:
        tensor = _in_evaluation(layer.output.tensor)
        if layer.kind == "input":
            points[f"{layer.name}.input"] = next(each for each in tensor.sources if each.shape.batched)
        elif layer.kind == "separable":
            pointwise = tensor if isinstance(tensor.op, primitives.Conv) else tensor.sources[0]
            points[f"{layer.name}.depthwise.output"] = pointwise.sources[0]
        points[f"{layer.name}.output"] = tensor
    return points


def lower(
    definition: Definition, tensors: Mapping[str, Array], rounding: Rounding, outputs: Mapping[str, Tensor]
) -> QuantizedGraph:
    """`tensors` are the model's saved variables, as real numbers. For sound, the graph's input is the features."""
    if division := divided_for_int8(definition):
        features = division.features.output.tensor  # with SpecAugment, evaluation has them in front of the masks
        moved = {**division.tensors, _in_evaluation(features): division.tensors[features]}
        definition, outputs = division.network, {name: moved[each] for name, each in outputs.items()}
    lowering = _Lowering(definition, tensors, rounding, [*outputs.values()])
    results = {name: lowering.rounded(tensor) for name, tensor in outputs.items()}
    needed = set(results.values())
    for tensor in reversed(lowering.made):
        needed.update(tensor.sources if tensor in needed else ())
    return QuantizedGraph(tuple(tensor for tensor in lowering.made if tensor in needed), results, rounding.like_litert)


def rounding_points(definition: Definition, tensors: Mapping[str, Array], raw: Container[str] = ()) -> list[str]:
    """The fewest activations that must be rounded: an input in `raw` before it is normalised, others after."""
    asked: defaultdict[str, Quantization] = defaultdict(lambda: Quantization(1 + len(asked), 0))
    if not divided_for_int8(definition):  # features are rounded behind their batch norm, if they have one
        for layer in definition.inputs.values():
            asked[f"{layer.name}.{'input' if layer.name in raw else 'output'}"] = Quantization(1, 0)
    lower(definition, tensors, Rounding(asked, {}), definition.output_tensors)
    return list(asked)


def _in_evaluation(tensor: Tensor) -> Tensor:
    while isinstance(tensor.op, ByMode):
        tensor = tensor.op.evaluation
    return tensor


def _operands(tensor: Tensor) -> list[Tensor]:
    return [_in_evaluation(source) for source in tensor.sources]


class _Lowering:
    def __init__(
        self, definition: Definition, tensors: Mapping[str, Array], rounding: Rounding, outputs: list[Tensor]
    ) -> None:
        self.made: list[QuantizedTensor] = []
        self._activations, self._layers = rounding.activations, {layer.name: layer for layer in definition.layers}
        self._names: dict[Tensor, str] = {}
        for name, tensor in named_points(definition).items():
            if tensor not in self._names or name in self._activations:
                self._names[tensor] = name
        if unknown := set(self._activations) - set(named_points(definition)):
            raise Error(f"the int8 weights have a scale for {min(unknown)}, which the model lacks")
        self._rounded: dict[Tensor, QuantizedTensor] = {}
        self._formulas: dict[Tensor, Expr] = {}  # of maps, in rounded tensors, constants and at most one sum
        self._derived: dict[Tensor, Quantization] = {}  # of results within a formula, which have no names
        self._constants: dict[Tensor, Array] = {}
        self._kernels: dict[Tensor, tuple[Array, Array]] = {}
        self._softmaxes = {
            layer.output.tensor: logits.tensor
            for layer in definition.layers
            if layer.kind == "softmax" and (logits := layer.output.logits("softmax"))
        }
        kernels = kernels_of(definition)
        for variable in definition.variables:
            is_saved = variable.kind is not Kind.CONSTANT
            values = tensors[variable.name] if is_saved else variable.initial(np.random.default_rng(0))
            if not np.isfinite(values).all():
                raise Error(f"cannot quantise {definition.name}: {variable.name} holds NaN or infinity")
            if variable in kernels:
                scale = rounding.weights.get(variable.name)
                scale = weight_scale(values, kernels[variable]) if scale is None else scale
                integers = weight_integers(values, scale)
                scales = np.broadcast_to(scale, values.shape)
                self._kernels[variable.tensor] = variable.to_stored(integers), variable.to_stored(scales)
            else:
                self._constants[variable.tensor] = variable.to_stored(values).astype(float)
        self._visit(self._readers(definition, outputs))

    def _readers(self, definition: Definition, outputs: list[Tensor]) -> dict[Tensor, set[str]]:
        """The layers that read each tensor that is needed. The empty name stands for the caller and the loss."""
        waiting = [*dict.fromkeys(map(_in_evaluation, (*definition.output_tensors.values(), *outputs)))]
        readers: defaultdict[Tensor, set[str]] = defaultdict(set, {output: {""} for output in waiting})
        while waiting:
            tensor = waiting.pop()
            for source in [_in_evaluation(self._softmaxes[tensor])] if tensor in self._softmaxes else _operands(tensor):
                waiting += [source] * (source not in readers)
                readers[source].add(tensor.origin.name)
        for output in definition.outputs.values():
            if output.pre_activation and (logits := _in_evaluation(output.pre_activation.tensor)) in readers:
                readers[logits].add("")
        return readers

    def _visit(self, readers: dict[Tensor, set[str]]) -> None:
        """Goes through the graph in its order, so that no recursion is deeper than one layer."""
        for tensor in sorted(readers, key=lambda tensor: tensor.serial):
            if tensor in self._constants or tensor in self._kernels:
                continue
            is_map = isinstance(tensor.op, Map) and tensor not in self._softmaxes
            if not tensor.shape.batched:
                value = evaluated(self._expr(tensor), self._constants) if is_map else None
                if value is None or tensor.shape.spatial:
                    self._refuse(tensor)
                self._constants[tensor] = value
                continue
            if is_map:
                self._formulas[tensor] = self._fused(tensor)
            is_shared = len(readers[tensor]) > 1 and tensor in self._names and not self._is_scaled_input(tensor)
            is_moved = not (is_map or self._is_sum(tensor) or isinstance(tensor.op, primitives.Input))
            if self._names.get(tensor) in self._activations or is_shared or (is_moved and not _is_view(tensor)):
                self.rounded(tensor)

    def rounded(self, tensor: Tensor) -> QuantizedTensor:
        tensor = _in_evaluation(tensor)
        if tensor not in self._rounded:
            self._rounded[tensor] = self._lowered(tensor)
        return self._rounded[tensor]

    def _lowered(self, tensor: Tensor) -> QuantizedTensor:
        if tensor in self._softmaxes:
            logits = self.rounded(self._softmaxes[tensor])
            quantization = self._activations.get(self._names[tensor], PROBABILITIES)
            return self._make(tensor, quantized.Softmax(), logits, quantization=quantization)
        if tensor in self._formulas or self._is_sum(tensor):
            return self._from_formula(tensor, self._formulas.get(tensor, tensor))
        match tensor.op:
            case primitives.Input(name):
                ones = np.ones(tensor.shape.channels)
                return self._make(tensor, quantized.Input(name, 0 * ones, ones * self._quantization(tensor).scale))
            case primitives.Reshape(source):
                return self._moved(tensor, quantized.Reshape(), self.rounded(source))
            case primitives.Permute(source, axes, order):
                return self._moved(tensor, quantized.Permute(axes, order), self.rounded(source))
            case primitives.MaxPool(source, window):
                return self._moved(tensor, quantized.MaxPool(window), self.rounded(source))
            case primitives.Resample(source, matrices):
                copy = quantized.Resample(matrices, quantized.IDENTITY)
                return self._moved(tensor, copy, self.rounded(source))
            case Reduce(source, Over.CHANNELS, "max"):
                row, size, count = self.rounded(source), source.shape.size, source.shape.channels
                row = self._add(replace(row, shape=Shape((size,), 1), op=quantized.Reshape(), sources=(row,)))
                return self._moved(tensor, quantized.MaxPool(Window((Axis(size, size // count, count, count),))), row)
            case primitives.Concat(parts, channels):
                sources = [self.rounded(part) for part in parts]
                if len({each.quantization for each in sources}) == 1:
                    return self._moved(tensor, quantized.Concat(channels), *sources)
                return self._make(tensor, quantized.Concat(channels), *sources)
        return self._refuse(tensor)

    def _is_sum(self, tensor: Tensor) -> bool:
        """Whether it is a wide sum that is not yet rounded, so that affine maps can still join it."""
        if isinstance(op := tensor.op, primitives.Resample):
            sums = any(band not in ((), (1.0,)) for matrix in op.matrices for band in matrix.weights)
        else:
            sums = isinstance(op, primitives.Conv) or (isinstance(op, Reduce) and op.kind == "sum")
        return sums and tensor not in self._rounded

    def _expr(self, tensor: Tensor) -> Expr:
        assert isinstance(tensor.op, Map)
        return substitute(tensor.op.expr, lambda leaf: _in_evaluation(leaf) if isinstance(leaf, Tensor) else None)

    def _leaves(self, formula: Expr) -> list[Tensor]:
        return [tensor for tensor in tensors_in(formula) if tensor not in self._constants]

    def _fused(self, tensor: Tensor) -> Expr:
        """The map with those in front of it, if one kernel can do all. Or else their results are rounded."""
        own = self._expr(tensor)
        leaves = self._leaves(own)
        waiting: dict[Expr, Expr] = {t: self._formulas[t] for t in leaves if t in self._formulas}
        fused = substitute(own, lambda leaf: None if leaf in self._rounded else waiting.get(leaf))
        inner = self._leaves(fused)
        if self._polynomial(fused) or (len(inner) == 1 and not self._is_sum(inner[0])):
            return fused
        for leaf in leaves:
            self.rounded(leaf)
        return own if len(leaves) == 1 or self._polynomial(own) else self._of_one_part(tensor, own, leaves)

    def _of_one_part(self, tensor: Tensor, formula: Expr, leaves: list[Tensor]) -> Expr:
        """For a function of one sum or product, such as `abs(a - b)`. That part's range follows from its operands'."""
        for part in walk(formula):
            if len(self._leaves(part)) < len(leaves) or not self._polynomial(part):
                continue
            inner = replace(tensor, op=Map(part))
            if self._leaves(outer := substitute(formula, {part: inner}.get)) == [inner]:
                bounds = [self._rounded[leaf].quantization.reals([LOWEST, HIGHEST]) for leaf in leaves]
                corners = dict(zip(leaves, np.array([*product(*bounds)]).T[..., None], strict=True))
                values = np.asarray(evaluated(part, {**self._constants, **corners}))
                self._derived[inner], self._formulas[inner] = Quantization.covering(values.min(), values.max()), part
                self.rounded(inner)
                return outer
        return self._refuse(tensor)

    def _polynomial(self, formula: Expr) -> Polynomial | None:
        """If it is one that has a kernel: a sum of rounded tensors, a product of two, or affine in a wide sum."""
        polynomial = as_polynomial(formula, self._constants)
        if not polynomial or not polynomial.terms:
            return None
        degrees, factors = [*map(len, polynomial.terms)], [tensor for term in polynomial.terms for tensor in term]
        if any(map(self._is_sum, factors)):
            return polynomial if degrees == [1] else None
        return polynomial if set(degrees) == {1} or (degrees == [2] and factors[0] is not factors[1]) else None

    def _is_scaled_input(self, tensor: Tensor) -> bool:
        """Whether it is the rounded input times one gain plus an offset for each channel, which a convolution folds."""
        if tensor in self._rounded or tensor not in self._formulas:
            return False
        polynomial = self._polynomial(self._formulas[tensor])
        if not polynomial or polynomial.is_clipped or [*map(len, polynomial.terms)] != [1]:
            return False
        (((raw,), gain),) = polynomial.terms.items()
        is_input = raw in self._rounded and isinstance(self._rounded[raw].op, quantized.Input)
        return bool(is_input and np.ptp(gain) == 0 and gain.all())

    def _from_formula(self, tensor: Tensor, formula: Expr) -> QuantizedTensor:
        polynomial, leaves = self._polynomial(formula), self._leaves(formula)
        if not polynomial or (leaves[0].shape.size < tensor.shape.size and len(leaves) == 1):
            return self._lookup(tensor, formula, leaves)
        (factors, gain), *_ = polynomial.terms.items()
        affine = Affine(gain, polynomial.offset, polynomial.low, polynomial.high)
        if self._is_sum(factors[0]):
            return self._from_sum(tensor, factors[0], affine)
        if isinstance(raw := factors[0].op, primitives.Input) and factors[0] not in self._rounded:
            ones, scale = np.ones(tensor.shape.channels), self._quantization(tensor).scale
            return self._make(tensor, quantized.Input(raw.name, -ones * affine.offset / gain, ones * scale / gain))
        sources = [self.rounded(each) for term in polynomial.terms for each in term]
        if len(factors) == 2:
            return self._make(tensor, quantized.Product(affine), *sources)
        total = quantized.Sum(tuple(polynomial.terms.values()), replace(affine, gain=np.ones(1)))
        if len(sources) > 1 or affine.scales_or_shifts:
            return self._make(tensor, total, *sources)
        own = self._activations.get(self._names.get(tensor, ""), sources[0].quantization)
        if own == sources[0].quantization and list(own.integers([affine.low, affine.high])) == [LOWEST, HIGHEST]:
            return sources[0]
        return self._make(tensor, total, *sources, quantization=own)

    def _lookup(self, tensor: Tensor, formula: Expr, leaves: list[Tensor]) -> QuantizedTensor:
        if len(leaves) != 1 or leaves[0].shape != tensor.shape:
            self._refuse(tensor)
        source = self.rounded(leaves[0])
        levels = source.quantization.reals(np.arange(LOWEST, HIGHEST + 1))[:, None]
        if (results := evaluated(formula, {**self._constants, leaves[0]: levels})) is None:
            self._refuse(tensor)
        table = self._quantization(tensor).integers(results).T
        return self._make(tensor, quantized.Lookup(table[:1] if (table == table[0]).all() else table), source)

    def _from_sum(self, tensor: Tensor, head: Tensor, affine: Affine) -> QuantizedTensor:
        op, operand = head.op, _operands(head)[0]
        if isinstance(op, primitives.Conv):
            if op.weights not in self._kernels:
                self._refuse(head)
            weights, scales = (_by_output_channel(each, op) for each in self._kernels[op.weights])
            if (scales != scales[:, :1, :1]).any():
                raise Error(f"the int8 weights of {head.origin.name} have several scales for one filter")
            affine = replace(affine, gain=affine.gain * scales[:, 0, 0])
            return self._conv(tensor, operand, weights, affine, op.window, op.groups, op.transposed)
        if isinstance(op, Reduce) and op.over is Over.CHANNELS:
            window = Window(tuple(Axis(size, size) for size in operand.shape.spatial))
            return self._conv(tensor, operand, np.ones((1, 1, operand.shape.channels), np.int8), affine, window)
        sums = tuple(BandMatrix(size, (0,), ((1.0,) * size,)) for size in operand.shape.spatial)
        matrices = op.matrices if isinstance(op, primitives.Resample) else sums
        return self._make(tensor, quantized.Resample(matrices, affine), self.rounded(operand))

    def _conv(
        self,
        tensor: Tensor,
        operand: Tensor,
        weights: Array,
        affine: Affine,
        window: Window,
        groups: int = 1,
        transposed: bool = False,
    ) -> QuantizedTensor:
        gain, mean = 1.0, np.zeros(1)
        if self._is_scaled_input(scaled := storage(operand)) and (form := self._polynomial(self._formulas[scaled])):
            (((raw,), gains),) = form.terms.items()
            source, gain, mean = self.rounded(raw), float(gains[0]), -form.offset / gains
            source = self._add(replace(source, shape=operand.shape, op=quantized.Reshape(), sources=(source,)))
        else:
            source = self.rounded(operand)
        scale, zero_point = source.quantization.scale, source.quantization.zero_point
        centre = np.resize(zero_point + mean / scale, operand.shape.channels)
        affine = replace(affine, gain=affine.gain * gain * scale)
        return self._make(tensor, quantized.Conv(weights, centre, window, groups, transposed, affine), source)

    def _moved(self, tensor: Tensor, op: Operation, *sources: QuantizedTensor) -> QuantizedTensor:
        """The result of an operation that keeps its source's quantization, unless the weights file gives another."""
        moved = self._make(tensor, op, *sources, quantization=sources[0].quantization)
        if self._activations.get(self._names.get(tensor, ""), moved.quantization) == moved.quantization:
            return moved
        return self._make(tensor, quantized.Sum((np.ones(1),), quantized.IDENTITY), moved)

    def _make(
        self, tensor: Tensor, op: Operation, *sources: QuantizedTensor, quantization: Quantization | None = None
    ) -> QuantizedTensor:
        quantization = quantization or self._quantization(tensor)
        origin = tensor.origin
        while isinstance(op, quantized.Conv | quantized.Resample) and isinstance(tensor.op, Map):
            tensor = next(each for each in _operands(tensor) if each.shape.batched)
            origin = tensor.origin  # a fused kernel is named for its sum
        return self._add(QuantizedTensor(tensor.shape, quantization, op, sources, origin))

    def _add(self, tensor: QuantizedTensor) -> QuantizedTensor:
        self.made.append(tensor)
        return tensor

    def _quantization(self, tensor: Tensor) -> Quantization:
        if tensor not in self._names:
            return self._derived.get(tensor) or self._refuse(tensor)
        try:
            return self._activations[self._names[tensor]]
        except KeyError:
            raise Error(f"the int8 model has no scale for {self._names[tensor]}") from None

    def _refuse(self, tensor: Tensor) -> NoReturn:
        kind, origin = self._layers[tensor.origin.name].kind, tensor.origin
        hint = ". `batchnorm` folds into the convolution in front of it" if kind.endswith("norm") else ""
        raise Error(f"cannot quantise {origin.name} (line {origin.line}): this `{kind}` has no int8 form{hint}")


def _is_view(tensor: Tensor) -> bool:
    """Such tensors wait for their reader, as `dense` reads what lies behind a `flatten`."""
    return isinstance(tensor.op, primitives.Reshape | primitives.Permute)


def _by_output_channel(stored: Array, op: primitives.Conv) -> Array:
    shape = op.weights.shape
    weights = stored.reshape(shape.height, shape.width, op.groups, -1)  # tap, image channel, group, filter
    order = (2, 1, 0, 3) if op.transposed else (2, 3, 0, 1)
    return weights.transpose(order).reshape(-1, shape.height, weights.shape[order[-1]])
