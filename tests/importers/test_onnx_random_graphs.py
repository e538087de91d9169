"""Random graphs, most of which no exporter would write: each is refused, or agrees with ONNX Runtime."""

import random
from math import prod

import numpy as np
import pytest

from convgen import Error
from tests.onnx_tools import assert_agrees, graph, in_runtime


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.batch = self.pick("N", "N", 1, 2)
        self.sample = [self.pick(1, 2, 3, 4, 4, 6) for _ in range(self.pick(1, 2, 3, 3))]
        self.nodes, self.shapes = [], {"x": (1 if self.batch == 1 else 2, *self.sample)}

    def pick(self, *choices):
        return self.random.choice(choices)

    def model(self, nodes, last):
        return graph(",".join(map(str, [self.batch, *self.sample])), "; ".join([*nodes, f"y=Identity({last})"]))

    def add(self):
        x, name = list(self.shapes)[-1], f"t{len(self.nodes)}"
        while True:
            node = f"{name}={self.pick(self.moving, self.moving, self.arithmetic, self.layer)(x, self.shapes[x])}"
            try:
                model = self.model([*self.nodes, node], name)
                y = in_runtime(model, np.ones(self.shapes["x"], np.float32))
                if self.batch == "N":
                    in_runtime(model, np.ones((3, *self.sample), np.float32))
            except Exception:  # the runtime's, for a node that does not fit
                continue
            if 0 < y.size < 2000 and y.ndim > 1:
                self.nodes.append(node)
                self.shapes[name] = y.shape
                return

    def moving(self, x, shape):
        axes = range(1, len(shape))
        axis, size = self.pick(*axes), prod(shape[1:])
        part = self.pick(*(each for each in range(1, size + 1) if size % each == 0))
        pads = [0, *(self.pick(0, 0, 1, -1) for _ in axes)]
        return self.pick(
            f"Transpose<perm={[0, *self.random.sample(axes, len(axes))]}>({x})",
            f"Transpose<perm={[0, *axes[1:], 1]}>({x})",
            f"Transpose<perm={[0, axes[-1], *axes[:-1]]}>({x})",
            f"Reshape({x},{self.pick([0, -1], [0, part, -1], [0, shape[1], -1], [0, 2, part, -1])})",
            f"{self.pick('Squeeze', 'Unsqueeze')}({x},[{axis}])",
            f"Slice({x},[{self.pick(0, 1)}],[{self.pick(-1, 9)}],[{axis}],[{self.pick(1, 1, 2)}])",
            f"Pad({x},{pads + self.pick(pads, [0] * len(pads))})",
            f"Gather<axis={axis}>({x},{[self.random.randrange(shape[axis]) for _ in range(self.pick(1, 2, 3))]})",
            f"Tile({x},{[1 + (each == axis) for each in range(len(shape))]})",
            f'DepthToSpace<blocksize=2,mode="{self.pick("DCR", "CRD")}">({x})',
            f"Concat<axis={axis}>({x},{self.pick(*self.shapes)})",
        )

    def arithmetic(self, x, shape):
        constant = "w" + "x".join(str(self.pick(1, 1, size)) for size in shape[1:])
        return self.pick(
            f"{self.pick('Add', 'Sub', 'Mul', 'Div', 'PRelu')}({x},{constant})",
            f"{self.pick('Add', 'Sub', 'Mul')}({x},{self.pick(*self.shapes)})",
            f"{self.pick('Relu', 'Sigmoid', 'Tanh', 'Neg', 'HardSigmoid', 'Elu')}({x})",
            f"Clip({x},-0.5f,2f)",
        )

    def layer(self, x, shape):
        axes = range(1, len(shape))
        kernel, strides, before, after = (
            [self.pick(*each) for _ in axes[1:]] for each in [(1, 2, 3), (1, 2)] + [(0, 0, 1)] * 2
        )
        padding = self.pick(f"pads={before + after}", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
        window, taps, channels = f"strides={strides or [1]},{padding}", "x".join(map(str, kernel or [1])), shape[1]
        explicit = f"strides={strides or [1]},pads={before + after or [0]}"
        pool = f"kernel_shape={kernel or [1]},{explicit},ceil_mode={self.pick(0, 1)}"
        some = sorted(self.random.sample(axes, self.pick(*axes)))
        return self.pick(
            f"Conv<{window}>({x},w3x{channels}x{taps},w3)",
            f"Conv<{window},group={channels}>({x},w{2 * channels}x1x{taps})",
            f"ConvTranspose<{explicit}>({x},w{channels}x2x{taps},w2)",
            f"MaxPool<{pool}>({x})",
            f"AveragePool<{pool},count_include_pad={self.pick(0, 1)}>({x})",
            f"MatMul({x},w{shape[-1]}x4)",
            f"Softmax<axis={self.pick(*axes)}>({x})",
            f"{self.pick('ReduceMean', 'ReduceMax')}<axes={some},keepdims={self.pick(0, 1)}>({x})",
            f"BatchNormalization({x},{','.join([f'w{channels}'] * 4)})",
            f"InstanceNormalization<epsilon=0.1>({x},w{channels},w{channels})",
            f"LayerNormalization<epsilon=0.1>({x},w{shape[-1]})",
            f'Resize<mode="{self.pick("nearest", "linear")}">({x},[]f,{[1, *(self.pick(1, 2) for _ in axes)]}f)',
        )


def is_taken(seed):
    writer = _Writer(seed)
    for _ in range(writer.random.randint(2, 7)):
        writer.add()
    try:
        assert_agrees(writer.model(writer.nodes, list(writer.shapes)[-1]))
    except Error as error:
        assert "malformed" not in str(error) and ".net:" not in str(error), writer.nodes
        return False
    except AssertionError as error:
        error.add_note(f"{seed}: {writer.batch}, {writer.sample}: {'; '.join(writer.nodes)}")
        raise
    return True


@pytest.mark.slow
def test_a_graph_is_refused_or_right():
    assert sum(map(is_taken, range(150))) > 75
