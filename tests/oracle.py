"""A PyTorch twin of a model: the tests' oracle and the benchmarks' peer.

It reads only each layer's kind and arguments, and works out padding and shapes by itself. Each entry of `LAYERS`
takes those once, with the input's shape, and gives the function that runs, so a step costs what a hand-written
model's does.
"""

import operator
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from convgen.layers.formulas import interpreted, leaves
from convgen.layers.initializers import frozen_parts
from tests.sound_reference import torch_mel_power

FILTERS = {
    "edge": ([-1, 2, -1], [[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]),
    "sobel_x": ([-1, 0, 1], [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]),
    "sobel_y": (None, [[-1, -2, -1], [0, 0, 0], [1, 2, 1]]),
    "gaussian": (np.array([1, 2, 1]) / 4, np.array([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16),
    "sharpen": ([-1, 3, -1], [[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
}
_UNTIL_LEARNT = {"mean": 0, "std": 1, "running_mean": 0, "running_var": 1}
_ONLY_MOVE = ("identity", "flatten", "reshape", "crop", "pixel_shuffle", "pixel_unshuffle", "shuffle", "slice")
_MAY_BE_OVERWRITTEN = ("conv", "depthwise", "batchnorm", "dense", "add")  # their gradients do not need their outputs


def _axes(value, shape):
    return tuple(value) if isinstance(value, tuple) else (value,) * (len(shape) - 1)


def _extents(kernel, dilation, shape):
    return [(k - 1) * d + 1 for k, d in zip(_axes(kernel, shape), _axes(dilation, shape), strict=True)]


def _padding(pad, extents, strides, shape):
    """(before, after) for each axis."""
    pairs = []
    for given, extent, stride, size in zip(_axes(pad, shape), extents, strides, shape[1:], strict=True):
        if given == "same":
            total = max((-(-size // stride) - 1) * stride + extent - size, 0)
            given = (total // 2, total - total // 2)
        given = {"valid": 0, "full": extent - 1, "causal": (extent - 1, 0)}.get(given, given)
        pairs.append(given if isinstance(given, tuple) else (given, given))
    return pairs


def _last_axis_first(pairs):
    return [side for pair in reversed([*pairs]) for side in pair]


def _convolution(shape, kernel, stride, pad, dilation, groups):
    strides, dilations = _axes(stride, shape), _axes(dilation, shape)
    pairs = _padding(pad, _extents(kernel, dilation, shape), strides, shape)
    run = getattr(F, f"conv{len(shape) - 1}d")
    if all(before == after for before, after in pairs):
        even = tuple(before for before, _ in pairs)
        return lambda x, weight, bias: run(x, weight, bias, strides, even, dilations, groups)
    sides = _last_axis_first(pairs)
    return lambda x, weight, bias: run(F.pad(x, sides), weight, bias, strides, 0, dilations, groups)


def _conv(shape, kernel, stride, pad, dilation, bias, groups=None, **_):
    run = _convolution(shape, kernel, stride, pad, dilation, groups or shape[0])
    return lambda own, x: run(x, own.weight, own.bias if bias else None)


def _separable(shape, kernel, stride, pad, dilation, bias, **_):
    first, second = _convolution(shape, kernel, stride, pad, dilation, shape[0]), _convolution(shape, 1, 1, 0, 1, 1)
    return lambda own, x: second(
        first(x, own.depthwise_weight, None), own.pointwise_weight, own.pointwise_bias if bias else None
    )


def _deconv(shape, kernel, stride, pad, dilation, output_pad, groups, bias, **_):
    strides, extras, extents = _axes(stride, shape), _axes(output_pad, shape), _extents(kernel, dilation, shape)
    if pad == "same":  # the transpose of such a convolution from `stride` times the size
        large = (shape[0], *(size * step for size, step in zip(shape[1:], strides, strict=True)))
        pairs = _padding(pad, extents, strides, large)
        extras = tuple(max(step - extent, 0) for step, extent in zip(strides, extents, strict=True))
    elif pad == "causal":
        pairs = [(0, extent - step) for step, extent in zip(strides, extents, strict=True)]
    else:
        pairs = _padding(pad, extents, strides, shape)
    run = getattr(F, f"conv_transpose{len(shape) - 1}d")
    if all(before == after for before, after in pairs):
        even = tuple(before for before, _ in pairs)
        return lambda own, x: run(x, own.weight, own.bias if bias else None, strides, even, extras, groups, dilation)
    growth = _last_axis_first([(0, extra + max(-after, 0)) for (_, after), extra in zip(pairs, extras, strict=True)])
    cuts = _last_axis_first([(-before, -max(after, 0)) for before, after in pairs])

    def uneven(own, x):
        y = F.pad(F.pad(run(x, own.weight, None, strides, 0, 0, groups, dilation), growth), cuts)
        return y + _over_map(own.bias[None], y) if bias else y

    return uneven


def _filter(shape, kernel, stride, pad, dilation):
    cells = torch.tensor(np.array(FILTERS[kernel][len(shape) > 2] if isinstance(kernel, str) else kernel, float))
    size = (1, *cells.shape)[1 - len(shape) :]
    weight = cells.reshape(size).expand(shape[0], 1, *size)
    run = _convolution(shape, size, stride, pad, dilation, shape[0])
    return lambda own, x: run(x, weight.to(x), None)


def _pool(shape, size, stride, pad, ceil, count_pad=None, dilation=1):
    """`count_pad` makes it an average. PyTorch pads only evenly, and by half a window at most."""
    kernel, strides = _axes(size, shape), _axes(stride or size, shape)
    extents = [step * (k - 1) + 1 for k, step in zip(kernel, _axes(dilation, shape), strict=True)]
    pairs = _padding(pad, extents, strides, shape)
    largest, mean = (getattr(F, f"{kind}_pool{len(shape) - 1}d") for kind in ("max", "avg"))
    largest = partial(largest, dilation=dilation)
    fits = len(shape) < 4 or all(k <= length for k, length in zip(kernel, shape[1:], strict=True))
    if fits and all(before == after <= k // 2 for (before, after), k in zip(pairs, kernel, strict=True)):
        even = tuple(before for before, _ in pairs)
        if count_pad is None:
            return lambda own, x: largest(x, kernel, strides, even, ceil_mode=ceil)
        return lambda own, x: mean(x, kernel, strides, even, ceil, count_pad)
    sides = _last_axis_first(pairs)
    starts_inside = [
        slice(-(-(length + before) // step))
        for length, (before, _), step in zip(shape[1:], pairs, strides, strict=True)
    ]

    if count_pad is not None:  # `avg_pool3d` refuses a kernel past the input's size, of which `ceil` takes a part
        kernel = [min(k, length + sum(pair)) for k, length, pair in zip(kernel, shape[1:], pairs, strict=True)]

    def padded(pool, x, fill=0.0):
        return pool(F.pad(x, sides, value=fill), kernel, strides, ceil_mode=ceil)[..., *starts_inside]

    if count_pad is None:
        return lambda own, x: padded(largest, x, -torch.inf)
    return lambda own, x: padded(mean, x) / (1 if count_pad else padded(mean, torch.ones_like(x)))


def _batchnorm(shape, momentum, eps, frozen, **_):
    moves = "statistics" not in frozen_parts(frozen)
    return lambda own, x: F.batch_norm(
        x, own.running_mean, own.running_var, own.weight, own.bias, own.training and moves, momentum, eps
    )


def _layernorm(shape, eps, **_):
    return lambda own, x: F.layer_norm(x.movedim(1, -1), shape[:1], own.weight, own.bias, eps).movedim(-1, 1)


def _scale(shape, factor, learn, **_):
    return lambda own, x: x * (_over_map(own.weight[None], x) if learn else factor)


def _upsample(shape, factor, like, size, mode, align_corners):
    size = like.shape[1:] if like else size
    mode = ("linear", "bilinear", "trilinear")[len(shape) - 2] if mode != "nearest" else mode
    return lambda own, x: F.interpolate(x, size, factor, mode=mode, align_corners=align_corners or None)


def _pixel_unshuffle(shape, factor):
    factors = _axes(factor, shape)
    if factors == factors[:1] * 2:
        return lambda own, x: F.pixel_unshuffle(x, factors[0])

    def run(own, x):
        for axis, times in enumerate(factors, 2):
            x = x.unfold(axis, times, times)
        return x.movedim(tuple(range(-len(factors), 0)), tuple(range(2, 2 + len(factors)))).flatten(1, 1 + len(factors))

    return run


def _pad(shape, margins, mode):
    sides = _last_axis_first(each if isinstance(each, tuple) else (each, each) for each in _axes(margins, shape))
    return lambda own, x: F.pad(x, sides, "constant" if mode == "zeros" else mode)


def _instancenorm(shape, eps, affine, **_):
    return lambda own, x: F.instance_norm(x, None, None, *((own.weight, own.bias) if affine else ()), eps=eps)


def _dropout(shape, rate, per_channel):
    if per_channel:
        return lambda own, x: F.dropout1d(x.reshape(*x.shape[:2], -1), rate, own.training).reshape(x.shape)
    return lambda own, x: F.dropout(x, rate, own.training)


_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


def _call(function, *operands):
    tensor = next(each for each in operands if isinstance(each, torch.Tensor))
    if function in _OPERATORS:
        return _OPERATORS[function](*operands)
    if function in ("min", "max") and (bounds := [each for each in operands if isinstance(each, float)]):
        return tensor.clamp(**{"max" if function == "min" else "min": bounds[0]})
    first, *others = (tensor.new_tensor(each) if isinstance(each, float) else each for each in operands)
    if function == "where":
        return torch.where(first != 0, *others)
    if function[0] in "<>=!":
        return _COMPARISONS.get(function, operator.ne)(first, *others).to(tensor)
    return (F.softplus if function == "softplus" else getattr(torch, function))(first, *others)


def _evaluated(formula, values):
    """`values` has a tensor for each leaf's name."""
    widest = max(values.values(), key=torch.Tensor.dim)
    return interpreted(formula, lambda leaf: _over_map(values[str(leaf)], widest), _call)


def _pixel_shuffle(shape, factor):
    factors = _axes(factor, shape)
    if factors == factors[:1] * 2:
        return lambda own, x: F.pixel_shuffle(x, factors[0])

    def run(own, x):
        x = x.unflatten(1, (-1, *factors))
        for _ in factors:  # each factor goes behind its axis, and the pair behind the others
            x = x.movedim((x.ndim - len(factors), 2), (-2, -1)).flatten(-2)
        return x

    return run


def _crop(shape, size, like, at):
    sizes = like.shape[1:] if like else _axes(size, shape)
    starts = [
        (old - new) * ("start", "center", "end").index(at) // 2 for old, new in zip(shape[1:], sizes, strict=True)
    ]
    window = (..., *(slice(start, start + new) for start, new in zip(starts, sizes, strict=True)))
    return lambda own, x: x[window]


def _over_map(values, other):
    return values if values.ndim >= other.ndim else values.reshape(*values.shape, *[1] * (other.ndim - values.ndim))


def _merge(combine):
    def run(own, x, *others):
        for other in others:
            x = combine(_over_map(x, other), _over_map(other, x))
        return x

    return lambda shape, labels: run


def _plain(function):
    return lambda shape, **arguments: lambda own, x: function(x, **arguments)


def _input(own, x):
    return (x - _over_map(own.mean[None], x)) / _over_map(own.std[None], x) if own.scales else x


def _melspectrogram(shape, db, top_db, **framing):
    def run(own, x):
        values = torch_mel_power(x, own.rate, **framing)
        values = 10 * values.clamp(min=1e-10).log10() if db else values
        return values.maximum(values.amax((1, 2), True) - top_db) if db and top_db != "none" else values

    return run


LAYERS = {
    "input": lambda _, shape, rate: _input,
    "melspectrogram": _melspectrogram,
    "conv": _conv,
    "detect": lambda shape, **_: _conv(shape, 1, 1, 0, 1, True, 1),
    "whiten": lambda shape, kernel, pad, **_: _conv(shape, kernel, 1, pad, 1, True, 1),
    "depthwise": _conv,
    "separable": _separable,
    "deconv": _deconv,
    "filter": _filter,
    "dense": lambda shape, bias, **_: lambda own, x: F.linear(x, own.weight, own.bias if bias else None),
    "maxpool": _pool,
    "avgpool": _pool,
    "global_avgpool": lambda shape: lambda own, x: x.mean(tuple(range(2, x.ndim))),
    "global_maxpool": _plain(lambda x: x.flatten(2).max(2).values),
    "adaptive_avgpool": _plain(lambda x, size: getattr(F, f"adaptive_avg_pool{x.ndim - 2}d")(x, size)),
    "reduce": _plain(lambda x, how: x.max(1, True).values if how == "max" else getattr(x, how)(1, True)),
    "batchnorm": _batchnorm,
    "groupnorm": lambda shape, groups, eps, **_: lambda own, x: torch.group_norm(x, groups, own.weight, own.bias, eps),
    "instancenorm": _instancenorm,
    "layernorm": _layernorm,
    "l2norm": _plain(F.normalize),
    "lrn": _plain(lambda x, **given: F.local_response_norm(x.reshape(*x.shape[:2], -1), **given).reshape(x.shape)),
    "relu": lambda shape: lambda own, x: F.relu(x, own.in_place),
    "relu6": lambda shape: lambda own, x: F.relu6(x, own.in_place),
    "clamp": lambda shape, low, high: lambda own, x: x.clamp(low, high),
    "elu": lambda shape, alpha: lambda own, x: F.elu(x, alpha),
    "gelu": lambda shape, approximate: lambda own, x: F.gelu(x, approximate=approximate),
    "leaky_relu": lambda shape, slope: lambda own, x: F.leaky_relu(x, slope),
    "prelu": lambda shape, **_: lambda own, x: F.prelu(x, own.weight),
    # The gradient of PyTorch's own has its 1/6 in float32.
    "hardsigmoid": _plain(lambda x: F.relu6(x + 3) / 6 if x.dtype == torch.float64 else F.hardsigmoid(x)),
    "softmax": _plain(lambda x: x.softmax(1)),
    "log_softmax": _plain(lambda x: x.log_softmax(1)),
    "dropout": _dropout,
    "droppath": lambda shape, rate: lambda own, x: x * _over_map(F.dropout(x.new_ones(len(x)), rate, own.training), x),
    "scale": _scale,
    "identity": _plain(lambda x: x),
    "flatten": _plain(lambda x: x.flatten(1)),
    "reshape": lambda _, shape: lambda own, x: x.reshape(-1, *shape),
    "upsample": _upsample,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "shuffle": _plain(lambda x, groups: x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)),
    "permute": _plain(lambda x, order: x.permute(0, *(axis + 1 for axis in order))),
    "slice": _plain(lambda x, start, stop: x[:, start:stop]),
    "pad": _pad,
    "crop": _crop,
    "map": lambda shape, formula: lambda own, *xs: _evaluated(formula, dict(zip(own.inputs, xs, strict=True))),
    "add": _merge(torch.add),
    "mul": _merge(torch.mul),
    "concat": lambda shape, labels: lambda own, *parts: torch.cat(parts, 1),
}


class _Step(nn.Module):
    """One layer and its weights. A kind that `LAYERS` lacks is PyTorch's function of that name."""

    def __init__(self, layer, input_shape, weights, dtype):
        super().__init__()
        self.name, self.kind, self.inputs = layer.name, layer.kind, layer.inputs
        make = LAYERS.get(layer.kind) or _plain(getattr(F, layer.kind))
        self.run = make(input_shape, **layer.arguments)
        self.in_place = False
        self.roles = {}
        for variable in layer.variables if layer.kind not in ("filter", "melspectrogram") else ():
            role = self.roles[variable.name] = variable.name.removeprefix(f"{layer.name}.").replace(".", "_")
            if role in _UNTIL_LEARNT and variable.name not in weights:
                values = torch.full(variable.shape, _UNTIL_LEARNT[role], dtype=dtype)
            else:
                values = torch.tensor(np.asarray(weights[variable.name]), dtype=dtype)
            is_frozen = role.split("_")[-1] in frozen_parts(layer.arguments.get("frozen", False))
            if role in _UNTIL_LEARNT or is_frozen or (layer.kind, role) == ("whiten", "weight"):
                self.register_buffer(role, values)
            else:
                self.register_parameter(role, nn.Parameter(values))
        self.scales = layer.kind == "input" and bool(self.mean.any() or (self.std != 1).any())


class Twin(nn.Module):
    """`weights` is keyed like convgen's parameters. Statistics that it lacks, and the input scaling, start afresh."""

    def __init__(self, definition, weights, dtype=torch.float32):
        super().__init__()
        layers = {layer.name: layer for layer in definition.layers}
        self.steps = nn.ModuleList(
            _Step(layer, layers[layer.inputs[0]].shape if layer.inputs else None, weights, dtype)
            for layer in definition.layers
        )
        places = {name: place for place, name in enumerate(layers)}
        for step, layer in zip(self.steps, definition.layers, strict=True):
            step.own = places[layer.owner or layer.name]  # the step with its weights
            if layer.kind == "melspectrogram":  # it reads the samples in front of their scaling
                self.steps[places[layer.inputs[0]]].scales, step.rate = False, layers[layer.inputs[0]].output.rate
        self.ends = {name: value.name for name, value in definition.outputs.items()}
        self.output = last = next(iter(self.ends.values()))
        while layers[last].kind in _ONLY_MOVE:
            last = layers[last].inputs[0]
        self.squash = last, layers[last].kind
        loss = definition.settings.loss
        self.loss_weights = {term.on: term.weight for term in loss.terms} if loss else {}
        kept = [self.output, *map(str, leaves(loss.arguments.get("formula", 0.0) if loss else 0.0))]
        kept = list(layers) if len(self.ends) > 1 else kept
        reads = [*kept, *(name for layer in definition.layers for name in layer.inputs)]
        last_reader = {name: step for step in self.steps for name in step.inputs if name not in kept}
        for step in self.steps:
            step.spent = tuple(name for name in set(step.inputs) if last_reader.get(name) is step)
            step.in_place = all(
                reads.count(name) == 1 and layers[name].kind in _MAY_BE_OVERWRITTEN for name in step.inputs
            )

    def forward(self, x, without=None):
        """`without` is "softmax" or "sigmoid": if the model ends in that, its logits come out."""
        values = self.outputs(x, without)
        return {name: values[end] for name, end in self.ends.items()} if len(self.ends) > 1 else values[self.output]

    def outputs(self, x, without=None):
        """The model's output, and those that its loss reads, by layer."""
        values, steps = {}, list(self.steps)
        for step in steps:
            inputs = [values[name] for name in step.inputs] or [x[step.name] if isinstance(x, dict) else x]
            values[step.name] = inputs[0] if (step.name, without) == self.squash else step.run(steps[step.own], *inputs)
            for name in step.spent:
                del values[name]
        return values

    def tensors(self):
        """Parameters and buffers under convgen's names."""
        return {name: getattr(step, role) for step in self.steps for name, role in step.roles.items()}


class _Head:
    """Stands in for a twin that has only this output, and has already run."""

    def __init__(self, twin, name, values):
        self.output, self.values = twin.ends[name], values
        self.last = next(step for step in twin.steps if step.name == self.output)

    def __call__(self, x, without):
        return self.outputs(x, without)[self.output]

    def outputs(self, _, without):
        return self.values | ({self.output: self.values[self.last.inputs[0]]} if self.last.kind == without else {})


def _summed_loss(loss, twin, x, y):
    """NaN marks a missing class number. An output that has no labels adds nothing."""
    values, total = twin.outputs(x), 0
    for name, part in loss.parts.items():
        targets, weight = y[name], twin.loss_weights.get(name, 1)
        if part.target_shape != values[twin.ends[name]].shape[1:] and targets.is_floating_point():
            part, targets = replace(part, ignore=-100), targets.nan_to_num(-100).long()
        elif part.ignore is not None and np.isnan(part.ignore) and not targets.is_floating_point():
            part = replace(part, ignore=None)
        if part.ignore is None or not ((targets == part.ignore) | targets.isnan()).all():
            part = replace(part, name=part.name.rpartition(" ")[2])
            total = total + weight * torch_loss(part)(_Head(twin, name, values), x, targets)
    return total


def _sigmoid_focal(logits, y, gamma, alpha, **_):
    """As in torchvision."""
    p = logits.sigmoid()
    terms = F.binary_cross_entropy_with_logits(logits, y, reduction="none") * (1 - p * y - (1 - p) * (1 - y)) ** gamma
    return terms if alpha is None else terms * (alpha * y + (1 - alpha) * (1 - y))


_TERMS = {  # of the losses that have one for each element
    "binary_cross_entropy": lambda output, y, pos_weight, **_: F.binary_cross_entropy_with_logits(
        output, y, reduction="none", pos_weight=None if pos_weight == 1 else output.new_tensor(pos_weight)
    ),
    "focal": _sigmoid_focal,
    "mse": lambda output, y, **_: F.mse_loss(output, y, reduction="none"),
    "mae": lambda output, y, **_: F.l1_loss(output, y, reduction="none"),
    "huber": lambda output, y, delta, **_: F.huber_loss(output, y, "none", delta),
    "contrastive": lambda output, y, margin, **_: y * output**2 + (1 - y) * F.relu(margin - output) ** 2,
}


def torch_loss(loss, class_weights=None):
    """The function `(twin, x, y) -> mean loss` that matches a convgen `Loss`."""
    if loss.parts:
        return partial(_summed_loss, loss)
    given, ignore = loss.arguments, -100 if loss.ignore is None else loss.ignore
    if isinstance(given.get("weights"), tuple):
        class_weights = torch.tensor(given["weights"], dtype=torch.float64)
    if loss.name == "cross_entropy":
        return lambda twin, x, y: F.cross_entropy(
            twin(x, "softmax"), y, class_weights, ignore_index=ignore, label_smoothing=given["smoothing"]
        )

    def measure(twin, x, y):
        output = (values := twin.outputs(x, loss.activation))[twin.output]
        is_hard, kept = y.ndim < output.ndim, None if loss.ignore is None else (y != ignore) & ~y.isnan()
        y = y if kept is None else torch.where(kept, y, 1)
        if is_hard:
            y = F.one_hot(y, output.shape[1]).movedim(-1, 1).to(output)
            kept = None if kept is None else kept[:, None].expand_as(y)
        if loss.name == "dice":
            p = output.softmax(1) if loss.activation == "softmax" else output.sigmoid()
            p, y = ((each if kept is None else each * kept).flatten(2) for each in (p, y))
            return 1 - ((2 * (p * y).sum(2) + given["smooth"]) / ((p + y).sum(2) + given["smooth"])).mean()
        if loss.activation == "softmax":  # focal
            y = y * (1 if kept is None else kept) * (1 if class_weights is None else _over_map(class_weights[None], y))
            total = -(y * (1 - output.softmax(1)) ** given["gamma"] * output.log_softmax(1)).sum()
            return total / (y.sum() if is_hard else y[:, 0].numel())
        if loss.name == "formula":
            terms = _evaluated(given["formula"], values | {"prediction": output, "target": y})
        else:
            terms = _TERMS[loss.name](output, y, **given)
        return (terms if kept is None else terms[kept]).mean()

    return measure


class MuonWithAdamW:
    """PyTorch's Muon on kernels as matrices, without its rounding to bfloat16, and its AdamW on the rest."""

    def __init__(self, parameters, unit_norm, adamw_lr, betas, decay, **muon):
        self.unit_norm = unit_norm
        parameters = [each for each in parameters if each.requires_grad]
        self.matrices = {each: each.detach().flatten(1) for each in parameters if each.ndim > 1}
        self.muon = torch.optim.Muon(self.matrices.values(), **muon)
        rate, decay = muon["lr"] if adamw_lr is None else adamw_lr, muon["weight_decay"] * (decay == "all")
        others = [{"params": [each for each in parameters if each.ndim == 1]}]
        self.adamw = torch.optim.AdamW(others, rate, betas, weight_decay=decay)

    def step(self):
        for kernel, matrix in self.matrices.items():
            matrix.grad = kernel.grad.flatten(1)
            matrix *= len(matrix) ** 0.5 / matrix.norm() if self.unit_norm else 1
        with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.clone()):
            self.muon.step()
        self.adamw.step()


def torch_optimizer(settings, parameters, **extra):
    """`extra` is for PyTorch's own switches, such as `fused=True`. Clipping is the caller's."""
    if settings.optimizer.name == "muon":
        return MuonWithAdamW(parameters, **settings.optimizer.arguments)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer.name]
    arguments = dict(settings.optimizer.arguments)
    if arguments.pop("decay") == "kernels":
        parameters = [{"params": [each], **({} if each.ndim > 1 else {"weight_decay": 0})} for each in parameters]
    return kind(parameters, **arguments, **extra)
