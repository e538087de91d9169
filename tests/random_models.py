"""Seeded random models: odd sizes, non-square maps, every kind of padding, and branches."""

import random
from math import prod

from convgen import Error
from convgen.language import parse_model

_ACTIVATIONS = ("relu", "relu6", "leaky_relu 0.2", "prelu", "sigmoid", "tanh", "gelu", "silu", "hardswish", "softmax")
_ACTIVATIONS += ("mish", "softplus", "log_softmax", "l2norm", "lrn 3 alpha=0.5")
# Each is finite wherever its operands are, and does not amplify rounding errors.
_FORMULAS = (
    *("{} + {}", "{} - {}", "{} * tanh({})", "{} / (1 + {} ** 2)", "max({}, {})", "min({}, {})", "-{}", "0.7 * {}"),
    *("abs({})", "sigmoid({})", "softplus({})", "erf({})", "sin({})", "cos({})", "exp(-{} ** 2)", "max({}, -0.3)"),
    *("log(1 + {} ** 2)", "sqrt(0.5 + {} ** 2)", "abs(tanh({})) ** 1.5", "(1 + sigmoid({})) ** cos({})"),
    *("where({} > 0.13, {}, {})", "({} <= -0.17) + {}"),
)


def _erases_its_input(layer):
    """Normalising a single value gives a constant, and leaves only rounding errors to compare."""
    if layer.kind == "groupnorm":
        return prod(layer.shape) == layer.arguments["groups"]
    if layer.kind == "instancenorm":
        return prod(layer.shape[1:]) == 1
    return layer.kind in ("layernorm", "softmax", "log_softmax", "l2norm") and layer.shape[0] == 1


class _Writer:
    """Proposes statements, and keeps those that the language accepts at that point."""

    most_elements = 3000

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shape = self.input_shape()
        self.lines = [f"t0: input {list(self.shape)}"]
        self.ends = []

    def input_shape(self):
        axes = self.pick(1, 2, 2, 3)
        spatial = [self.random.randint(3, 14 if axes < 3 else 7) for _ in range(axes)]
        return self.random.randint(1, 5), *spatial

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self, *choices):
        return [self.pick(*choices) for _ in self.shape[1:]] or 1

    def pad(self):
        uneven = [[self.pick(0, 1, 2), self.pick(0, 1, 2)] for _ in self.shape[1:]]
        return self.pick("valid", "same", "same", "full", "causal", 1, self.size(0, 1), uneven)

    def sliding(self):
        return f"{self.size(1, 2, 3, 3, 4, 5)} stride={self.size(1, 1, 1, 2, 3)} pad={self.pad()}"

    def weighted(self):
        return f"{self.sliding()} dilation={self.size(1, 1, 1, 2)} bias={self.pick('true', 'true', 'false')}"

    def convolution(self):
        groups = self.pick(1, 1, 1, 2, 3)
        filters = groups * self.pick(1, 2, 3, 4, 5, 8, 9, 17)
        return self.pick(
            *[f"conv {filters} {self.weighted()} groups={groups} frozen={self.pick(*['false'] * 7, 'true')}"] * 3,
            f"conv {filters} {self.pick(1, 3)} pad=same",
            f"depthwise {self.weighted()} multiplier={self.pick(1, 1, 2)}",
            f"separable {filters} {self.weighted()}",
            f"deconv {filters} {self.weighted()} groups={groups} output_pad={self.pick(0, 0, 1)}",
            f"dense {filters}",
        )

    def formula(self, *names, depth=3):
        if not depth:
            return self.pick(*names)
        operands = (self.formula(*names, depth=self.random.randrange(depth)) for _ in range(3))
        return f"({self.pick(*_FORMULAS).format(*operands)})"

    def pointwise(self):
        return self.pick(
            f"map {self.formula('x')}",
            f"instancenorm affine={self.pick('true', 'false')}; silu",  # or a mean over the pixels could be zero
            *[self.pick(*_ACTIVATIONS)] * 3,
            *["batchnorm", "batchnorm; relu", "batchnorm frozen=true", "layernorm", "scale 2 learn=true"],
            f"groupnorm {self.pick(1, 2, 3)}",
        )

    def resizing(self):
        pool = f"{self.sliding()} ceil={self.pick('true', 'false')}"
        return self.pick(
            *["maxpool 2", "relu; maxpool 2", f"maxpool {pool}", "pixel_shuffle 2"],
            f"avgpool {pool} count_pad={self.pick('true', 'false')}",
            f"upsample {self.size(1, 2, 3)} mode={self.pick('nearest', 'bilinear')}",
            f"crop {self.size(2, 3, 5, 8)} at={self.pick('center', 'start', 'end')}",
            f"filter {self.pick('edge', 'gaussian', 'sobel_x')} pad={self.pad()}",
            f"pad {self.pad()} mode={self.pick('zeros', 'reflect', 'replicate', 'circular')}",
            f"slice {self.pick(0, 1, 2, -2)} {self.pick('', 2, 3, -1)}",
            self.pick(f"shuffle {self.pick(2, 3)}", f"pixel_unshuffle {self.size(1, 2, 3)}"),
            self.pick(f"adaptive_avgpool {self.size(1, 2, 3, 7)}", f"upsample {self.pick(0.7, 1.5)} mode=bilinear"),
            f"permute {self.random.sample(range(len(self.shape)), len(self.shape))}",
            f"reshape {[*self.shape[1:], self.shape[0]]}",
            self.pick("flatten", "global_avgpool", "global_maxpool"),
        )

    def branch(self):
        here, earlier = f"t{len(self.lines) - 1}", f"t{self.random.randrange(len(self.lines))}"
        merge = self.pick("add", "mul", "concat")
        fit = self.pick(f"upsample like={here} mode=bilinear", f"crop like={here}")
        return self.pick(
            f"{merge} {earlier}",
            f"shared block s{here} {{ conv channels 3 pad=same; {self.pointwise()} }}; s{here}; add {here}; s{here}",
            f"map {self.formula('x', earlier)}",
            f"reduce {self.pick('mean', 'max', 'sum')}; map {self.formula('x', here)}; add {here}",
            f"slice 0 {self.pick(1, 2, 3)}; {self.pointwise()}; concat {here}",
            f"from {earlier}; {fit}; conv {self.shape[0]} 1; {merge} {here}",
            f"conv channels 3 pad=same; {self.pointwise()}; {merge} {here}",
            f"global_avgpool; dense channels; sigmoid; mul {here}",
        )

    def add(self, *proposers, joining=""):
        """`joining` labels the end of another input's branch."""
        while True:
            here = f"t{len(self.lines)}"
            fits = (
                f"upsample like={joining} mode=bilinear; concat {joining}",
                f"global_avgpool; dense 1; mul {joining}",
            )
            join = self.pick(*fits, f"dense 1; add {joining}") if joining else "identity"
            line = f"{self.pick(*proposers)()}; {join + '; ' if joining else ''}{here}: identity"
            try:
                model = parse_model("\n".join([*self.lines, line]), "random.net")
            except Error:
                continue
            if prod(model.output_shape) <= self.most_elements and not any(map(_erases_its_input, model.layers)):
                self.lines.append(line)
                self.shape = model.output_shape
                return


class _LargeWriter(_Writer):
    """Long rows, many pixels, whole vectors of channels and wide pools, which have plans of their own."""

    most_elements = 300_000

    def input_shape(self):
        side, channels = self.random.randint, self.pick(1, 2, 3, 4, 16)
        spatial = self.pick([side(300, 9000)], [side(2, 6), side(200, 1200)], [side(20, 90), side(20, 90)], [48, 96])
        return channels, *spatial

    def convolution(self):
        plain = f"conv {self.pick(2, 3, 6, 16, 24, 32, 48)} {self.pick(1, 3)} pad=same"
        return self.pick(plain, super().convolution())

    def pointwise(self):
        return self.pick(f"groupnorm {self.pick(1, 2, 4, 'channels')}", *[super().pointwise()] * 3)

    def resizing(self):
        pool = f"maxpool {self.size(5, 7, 9)} stride={self.size(1, 1, 2)} pad={self.pad()}"
        cropped = [max(1, side - self.random.randint(0, 9)) for side in self.shape[1:]] or 1
        return self.pick(pool, f"crop {cropped} at={self.pick('center', 'start', 'end')}", *[super().resizing()] * 2)


def random_model(seed, large=False):
    """A model's text, and whether its targets are class numbers."""
    writer = _LargeWriter(seed) if large else _Writer(seed)
    writer.add(writer.convolution)
    for _ in range(writer.random.randint(2, 6)):
        writer.add(writer.convolution, writer.pointwise, writer.resizing, writer.branch)
    end, class_labels = _end(writer)
    return "\n".join([*writer.lines, end]), class_labels


def random_branched_model(seed):
    """With up to three inputs and three outputs. Its text, and for each output whether its targets are classes."""
    writer, losses, class_labels = _Writer(seed), [], {}
    inputs, outputs = writer.pick((1, 2), (1, 3), (2, 1), (2, 2), (3, 2))
    for number in range(inputs):
        joint = f"t{len(writer.lines) - 1}"
        if number:
            writer.shape = writer.pick(writer.input_shape(), writer.input_shape(), (writer.pick(1, 4),))
            writer.lines.append(f"t{len(writer.lines)}: input {list(writer.shape)}")
        writer.add(
            writer.convolution, lambda: "conv 3 1" if writer.shape[1:] else "dense 3", joining=joint * bool(number)
        )
        writer.add(writer.convolution, writer.pointwise, writer.resizing, writer.branch)
    for name in "abc"[:outputs]:
        writer.add(writer.convolution, writer.pointwise, writer.resizing, writer.branch)
        end, class_labels[name] = _end(writer)
        layers, _, loss = end.removesuffix(" }").partition("; train { ")
        losses += [f"{loss} on={name} weight={writer.pick(1, 0.3, 2)}"] if loss and outputs > 1 else [loss]
        writer.ends.append(f"from t{len(writer.lines) - 1}; {layers}" + f"; output {name}" * (outputs > 1))
    text = "\n".join([*writer.lines, *writer.ends, f"train {{ {'; '.join(losses)} }}"])
    return text, class_labels if outputs > 1 else class_labels["a"]


def _end(writer):
    head = "conv 3 1" if writer.shape[1:] else "dense 3"
    overlap = "dice" if writer.shape[1:] else "huber"
    return writer.pick(
        *[("flatten; dense 5; softmax", True), (head, True), (f"{head}; sigmoid", False), ("scale 2", False)],
        (f"{head}; train {{ loss {writer.pick('focal', 'focal 0.5 ignore=1', overlap)} }}", True),
        (f"{head}; train {{ loss {writer.pick('huber 0.3', 'mae ignore=nan', 'mse ignore=-1')} }}", False),
        (f"{head}; softmax", "soft"),
        (f"{head}; train {{ loss ((prediction - target) * {writer.formula('prediction', 'target')}) }}", False),
    )
