"""Graphs as exporters write them, against ONNX Runtime; and what is refused."""

import io
import re
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

from benchmarks import onnx_cases
from convgen import Error
from convgen.importers.onnx import importer
from convgen.importers.onnx.graph import graph_of
from convgen.importers.onnx.shape_check import check_shapes
from tests.onnx_tools import as_the_graph_would, assert_agrees, body, error_of, from_onnx, graph, in_runtime

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
NORM = (
    "m=ReduceMean<axes=[1]>(c); d=Sub(c,m); s=Mul(d,d); v=ReduceMean<axes=[1]>(s); e=Add(v,0.001f); r=Sqrt(e);"
    "z=Div(d,r);"
)
SOFTMAX = "e=Exp(c); s=ReduceSum(e,[1]); z=Div(e,s);"
# The input's shape, the nodes, the layers that they must become, and perhaps an opset.
SPELLINGS = {
    "flatten from shapes": (
        "N,2,3,4",
        "s=Shape(x); n=Gather(s,[0]); t=Concat<axis=0>(n,[-1]); f=Reshape(x,t); m=MatMul(f,w24x5); y=Add(m,w5)",
        "flatten; dense classes",
    ),
    "the mean of a stack": (
        "N,2,3,4",
        "t=Tanh(x); a=Unsqueeze(x,[0]); b=Unsqueeze(t,[0]); s=Concat<axis=0>(a,b);y=ReduceMean<axes=[0],keepdims=0>(s)",
        None,
    ),
    "a signed root": ("N,2,5", "s=Sign(x); a=Abs(x); r=Sqrt(a); y=Mul(s,r)", None),
    "count_include_pad is off by default": (
        "N,2,5",
        "y=AveragePool<kernel_shape=[3],pads=[1,1]>(x)",
        "avgpool 3 stride=1 pad=1 count_pad=false",
    ),
    "channels last": (
        "N,7,6,3",
        f"a=Mul(x,0.5f); b=Sub(a,w3); c={FIRST}(b); d=Conv(c,w4x3x3x3); e={LAST}(d); f=Add(e,w4); g=Relu(f);"
        f"h={FIRST}(g); i=MaxPool<kernel_shape=[2,2],strides=[2,2]>(h); j={LAST}(i); k=Reshape(j,[-1,16]);"
        "l=Tanh(k); y=MatMul(l,w16x2)",
        "conv 4 3; relu; maxpool 2; tanh; flatten; dense classes bias=false",
    ),
    "a channels-last flatten at the end": (
        "N,7,6,3",
        f"a={FIRST}(x); c=Conv(a,w4x3x3x3); t={LAST}(c); f=Flatten(t); y=Relu(f)",
        "conv 4 3 bias=false; relu; pixel_shuffle 1x4; flatten",
    ),
    "one in 1-D": ("N,2,9", "c=Conv(x,w4x2x3); t=Transpose<perm=[0,2,1]>(c); y=Flatten(t)", None),
    "one in front of a softmax": ("N,2,4,5", f"c=Conv(x,w4x2x3x3); t={LAST}(c); f=Flatten(t); y=Softmax(f)", None),
    "one channel, last": ("N,6,6,1", "a=Reshape(x,[-1,1,6,6]); y=Conv(a,w2x1x3x3,w2)", "conv classes 3"),
    "Keras's 1-D convolution": (
        "N,9,2",
        f"p=Pad(x,[0,4,0,0,0,0]); a=Unsqueeze(p,[1]); b={FIRST}(a); c=Conv<dilations=[1,2]>(b,w3x2x1x3,w3);"
        "d=Squeeze(c,[2]); y=ReduceMean<axes=[2],keepdims=0>(d)",
        "conv classes 3 pad=causal dilation=2; global_avgpool",
    ),
    "Keras's decoder": (
        "N,3",
        f"a=Gemm(x,w3x12,w12); b=Relu(a); c=Reshape(b,[-1,2,3,2]); d={FIRST}(c);"
        'y=ConvTranspose<strides=[2,2],auto_pad="SAME_UPPER">(d,w2x1x3x3,w1)',
        "dense 12; relu; reshape 2x2x3; deconv classes 3 stride=2 pad=same",
    ),
    "Keras's upsampling": (
        "N,2,3,4",
        "a=Unsqueeze(x,[2]); b=Tile(a,[1,1,2,1,1]); c=Reshape(b,[-1,4,3,4]);"
        "d=Unsqueeze(c,[3]); e=Tile(d,[1,1,1,2,1]); y=Reshape(e,[-1,4,6,4])",
        "upsample 2",
    ),
    "Keras's layer norm": (
        "N,4,3,5",
        "m=ReduceMean<axes=[1]>(x); n=Reshape(m,[-1,1,3,5]); d=Sub(x,n); s=Mul(d,d); v=ReduceMean<axes=[1]>(s);"
        "k=Max(v,[0]f); e=Add(k,0.001f); r=Sqrt(e); i=Reciprocal(r); g=Mul(i,w1x4x1x1); z=Mul(d,g); y=Add(z,w1x4x1x1)",
        "layernorm eps=0.001",
    ),
    "Keras's group norm": (
        "N,3,5,6",
        "g=Reshape(x,[-1,3,5,2,3]); m=ReduceMean<axes=[1,2,4]>(g); d=Sub(g,m); s=Pow(d,2f);"
        "v=ReduceMean<axes=[1,2,4]>(s); e=Add(v,0.01f); r=Sqrt(e); i=Div(w2x3,r); z=Mul(d,i); y=Reshape(z,[-1,3,5,6])",
        "groupnorm 2 eps=0.01",
    ),
    "Keras's PReLU": (
        "N,4",
        "p=Relu(x); n=Neg(x); r=Relu(n); s=Mul(r,w4); y=Add(p,s)",
        "prelu per_channel=true",
    ),
    "Transposes inside a formula": (
        "N,3,3,3",
        f"h=Mul(x,0.5f); t={LAST}(x); p=Pow(t,3f); q=Mul(p,0.044715f); u={FIRST}(q); s=Add(x,u);"
        "a=Mul(s,0.7978846f); b=Tanh(a); c=Add(b,1f); y=Mul(h,c)",
        "gelu approximate=tanh",
    ),
    "hardswish": ("N,9", "a=Add(x,3f); b=Clip(a,0f,6f); c=Mul(x,b); y=Div(c,6f)", "hardswish"),
    "a GELU whose half joins a scale": (
        "N,9",
        "a=Div(x,1.4142135f); e=Erf(a); p=Add(e,1f); m=Mul(x,p); h=Mul(m,0.5f); y=Mul(h,w9)",
        "gelu; scale 1 learn=true",
    ),
    "relu6 in two parts": ("N,9", "a=Relu(x); y=Min(a,6f)", "relu6"),
    "leaky relu by choice": ("N,9", "p=Greater(x,0f); n=Mul(x,0.2f); y=Where(p,x,n)", "leaky_relu slope=0.2"),
    "nearly a SiLU": (
        "N,9",
        "t=Tanh(x); a=Mul(t,1.001f); s=Sigmoid(a); y=Mul(t,s)",
        "skip: tanh; scale 1.001; sigmoid; mul skip",
    ),
    "nearly a relu": ("N,9", "y=Clip(x,0f,1e9f)", "clamp low=0 high=1000000000"),
    "a bound near the end of float32": ("N,9", "y=Clip(x,0f,1e33f)", "clamp low=0 high=1e+33"),
    "one bound": ("N,9", "y=Max(x,0.25f)", "clamp low=0.25"),
    "Celu": ("N,9", "t=Tanh(x); y=Celu<alpha=2.0>(t)", "tanh; scale 0.5; elu; scale 2"),
    "a norm between far bounds": (
        "N,64",
        f"c=Clip(x,-1e5f,1e5f); {NORM} y=Clip(z,-2.5f,2.5f)",
        "clamp low=-100000 high=100000; layernorm eps=0.001; clamp low=-2.5 high=2.5",
    ),
    "a norm whose relu seldom acts": (
        "N,64",
        f"c=Identity(x); {NORM} b=Add(z,2.5f); y=Relu(b)",
        "layernorm eps=0.001; relu",
    ),
    "a softmax between far bounds": (
        "N,64",
        f"c=Clip(x,-500f,500f); {SOFTMAX} y=Max(z,1e-7f)",
        "clamp low=-500 high=500; softmax; clamp low=1e-07",
    ),
    "a dilated average that hangs over its padding": (
        "N,2,8,10",
        "y=AveragePool<kernel_shape=[2,3],dilations=[2,2],strides=[2,3],pads=[1,1,0,1],ceil_mode=1>(x)",
        None,
        19,
    ),
    "one that counts its padding": (
        "N,2,10",
        "y=AveragePool<kernel_shape=[3],dilations=[2],strides=[3],pads=[1,1],ceil_mode=1,count_include_pad=1>(x)",
        None,
        19,
    ),
    "HardSigmoid's own slope": ("N,9", "t=Tanh(x); y=HardSigmoid(t)", None),
    "softmax in parts": (
        "N,4,3",
        "m=ReduceMax<axes=[1]>(x); d=Sub(x,m); e=Exp(d); s=ReduceSum(e,[1]); y=Div(e,s)",
        "softmax",
    ),
    "squeeze and excite": (
        "N,4,3,5",
        "p=GlobalAveragePool(x); c=Conv(p,w4x4x1x1,w4); s=Sigmoid(c); t=Shape(x); e=Expand(s,t); y=Mul(x,e)",
        "global_avgpool; dense 4; sigmoid; mul skip",
    ),
    "a gate for each pixel": (
        "N,4,3,5",
        "m=ReduceMean<axes=[1]>(x); s=Sigmoid(m); y=Mul(x,s)",
        "reduce mean; sigmoid; mul skip",
    ),
    "Pad and Conv": (
        "N,2,6,6",
        "p=Pad(x,[0,0,0,0,0,0,1,1]); y=Conv<strides=[2,2]>(p,w3x2x3x3,w3)",
        "conv classes 3 stride=2 pad=same",
    ),
    "Pad and AveragePool": (
        "N,2,6",
        "p=Pad(x,[0,0,1,0,0,1]); y=AveragePool<kernel_shape=[3]>(p)",
        "avgpool 3 stride=1 pad=1",
    ),
    "zeros that cannot win": (
        "N,2,6",
        "r=Relu(x); p=Pad(r,[0,0,1,0,0,1]); y=MaxPool<kernel_shape=[2]>(p)",
        "relu; maxpool 2 stride=1 pad=1",
    ),
    "zeros that can win": (
        "N,2,6",
        "p=Pad(x,[0,0,1,0,0,1]); y=MaxPool<kernel_shape=[2]>(p)",
        "pad 1; maxpool 2 stride=1",
    ),
    "the lowest padding": (
        "N,2,6",
        "p=Pad(x,[0,0,1,0,0,1],-3.4028235e38f); y=MaxPool<kernel_shape=[2]>(p)",
        "maxpool 2 stride=1 pad=1",
    ),
    "a shortcut that pads channels": (
        "N,2,6,6",
        "s=Slice(x,[0,0],[9,9],[2,3],[2,2]); y=Pad(s,[0,1,0,0,0,1,0,0])",
        None,
    ),
    "the last time step": (
        "N,3,7",
        "s=Slice(x,[-1],[7],[2]); f=Squeeze(s,[2]); y=Gemm(f,w3x2,w2)",
        "crop 1 at=end; flatten; dense classes",
    ),
    "a crop, flattened": (
        "N,3,6,5",
        "s=Slice(x,[1,1],[5,4],[2,3]); f=Flatten(s); y=Gemm(f,w36x2,w2)",
        "crop 4x3; flatten; dense classes",
    ),
    "TensorFlow's depth to space": (
        "N,2,3,4",
        "c=Conv(x,w8x2x1x1,w8); y=DepthToSpace<blocksize=2>(c)",
        "conv 8 1; pixel_shuffle 2",
    ),
    "one axis after the other": (
        "N,2,3,4",
        "a=ReduceMean<axes=[3],keepdims=0>(x); y=ReduceMax<axes=[2],keepdims=0>(a)",
        None,
    ),
    "a constant for each cell": ("N,2,3,4", "r=Relu(x); a=Add(r,w3x4); y=Conv(a,w1x2x2x2)", None),
    "a difference": ("N,4", "t=Tanh(x); y=Sub(x,t)", "map (x - tanh(x))"),
    "not quite a GELU": (
        "N,4",
        "t=Relu(x); a=Mul(t,0.70f); e=Erf(a); p=Add(e,1f); m=Mul(t,p); y=Mul(m,0.5f)",
        "relu; map (x * (erf(x * 0.7) + 1) * 0.5)",
    ),
    "a softmax with an epsilon": (
        "N,4",
        "e=Exp(x); s=ReduceSum(e,[1]); t=Add(s,1e-3f); y=Div(e,t)",
        "skip: map (exp(x)); reduce sum; map (skip / (x + 0.001))",
    ),
    "a notch": (
        "N,4",
        "r=Relu(x); a=Sub(r,1.15f); b=Abs(a); c=Less(b,0.5f); y=Where(c,0f,r)",
        "relu; map (where(abs(x - 1.15) < 0.5, 0, x))",
    ),
    "logic": ("N,9", "a=Greater(x,0f); b=Less(x,2f); c=And(a,b); d=Not(c); e=Or(d,a); y=Where(e,x,1f)", None),
    "a bound for each channel": ("N,4,3", "c=Conv(x,w4x4x1); y=Max(c,w4x1)", None),
    "mish": ("N,9", "s=Softplus(x); t=Tanh(s); y=Mul(x,t)", "mish"),
    "an L2 norm": ("N,4,3", "n=ReduceL2<axes=[1]>(x); c=Clip(n,1e-6f); y=Div(x,c)", "l2norm eps=1e-06"),
    "a variance from two means": (
        "N,9",
        "m=ReduceMean<axes=[1]>(x); s=Mul(x,x); q=ReduceMean<axes=[1]>(s); n=Mul(m,m); v=Sub(q,n); e=Add(v,0.1f);"
        "r=Pow(e,-0.5f); a=Mul(x,r); b=Mul(m,r); y=Sub(a,b)",
        "layernorm eps=0.1",
    ),
    "rows for columns": (
        "N,3,4,4",
        "c=Relu(x); t=Transpose<perm=[0,1,3,2]>(c); d=Conv(t,w3x3x1x1); y=Add(c,d)",
        None,
    ),
    "a fixed batch": ("5,2,4", "a=Reshape(x,[5,8]); y=Gemm<alpha=2.0,beta=0.5>(a,w8x3,w1x3)", "flatten; dense classes"),
    "a squeezed batch": (
        "1,4,2,2",
        "p=GlobalMaxPool(x); s=Squeeze(p); y=MatMul(s,w4x3)",
        "global_maxpool; dense classes bias=false",
    ),
    "a branch on the shape": (
        "N,4,1",
        "s=Shape(x); l=Gather(s,[2]); c=Equal(l,[1]); y=If<then_branch=a()=>(float[] p){p=Flatten(x)},"
        "else_branch=b()=>(float[] q){q=Abs(x)}>(c)",
        "flatten",
    ),
    "attributes of old opsets": (
        "N,2,5,5",
        "a=Clip<min=0.0,max=6.0>(x); b=Pad<pads=[0,0,1,1,0,0,1,1]>(a); c=Conv(b,w3x2x3x3,w3); d=Dropout<ratio=0.3>(c);"
        "e=Upsample<scales=[1.0,1.0,2.0,2.0]>(d); f=Slice<axes=[2],starts=[0],ends=[4]>(e); y=Softmax(f)",
        "relu6; conv 3 3 pad=1; dropout 0.3; upsample 2; crop 4x10 at=start; flatten; softmax; reshape 3x4x10",
        7,
    ),
    "broadcasting before opset 7": (
        "N,3,4,5",
        "r=Relu(x); y=Mul<broadcast=1,axis=1>(r,w3)",
        "relu; scale 1 learn=true",
        6,
    ),
    "TensorFlow's nearest": (
        "N,2,3,4",
        'y=Resize<coordinate_transformation_mode="tf_half_pixel_for_nn",nearest_mode="floor">(x,[]f,[1,1,3,2]f)',
        "upsample 3x2",
        11,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name):
    shape, nodes, layers, *opset = SPELLINGS[name]
    model = graph(shape, nodes, *opset)
    if opset == [6]:  # which ONNX Runtime no longer runs
        result, x = from_onnx(model), np.ones((2, 3, 4, 5))
        expected = x * numpy_helper.to_array(model.graph.initializer[0])[:, None, None]
        assert error_of(as_the_graph_would(result, x), expected) < 1e-6
    else:
        result = assert_agrees(model)
    assert layers is None or re.sub(r"^.*?input [\dx]+; ", "", body(result)) == layers


@pytest.mark.parametrize("rest", ["Relu", "Identity"])
@pytest.mark.parametrize("start", [-7000, 1.125, 100, 3e5])
def test_a_narrow_bump_is_not_passed_over(rest, start):
    low, peak, high = (start + step / 16 for step in range(3))
    bump = f"a=Clip(x,{low}f,{peak}f); b=Clip(x,{peak}f,{high}f); d=Sub(a,b); h=Add(d,0.0625f); k=Mul(h,1000f)"
    model, x = graph("N,3", f"{bump}; r={rest}(x); y=Add(r,k)"), np.float32([[low, peak, high]])
    assert error_of(as_the_graph_would(from_onnx(model), x), in_runtime(model, x)) < 1e-6


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ("N,3,15000,15000", "y=Relu(x)"),
        ("N,4", "y=Tile(x,[1,200000000])"),
        ("N,4,1", "y=Expand(x,[1,4,200000000])"),
        ("N,4", "c=ConstantOfShape([900000000]); s=ReduceSum(c); y=Add(x,s)"),
        ("N,1,4", 'y=Resize<mode="linear">(x,[]f,[1,1,3e5]f)'),
        ("N,1,4", "y=Resize(x,[]f,[1,1,1e30]f)"),
        ("N,1,9,9", "y=ConvTranspose<strides=[3000,3000]>(x,w1x1x2x2)"),
        ("N,1,30000", "t=Transpose<perm=[0,2,1]>(x); y=Add(x,t)"),
        ("N,1,1000000", f"y=Concat<axis=2>({','.join('x' * 200)})"),
    ],
    ids=lambda text: text[:20],
)
def test_absurd_sizes_are_refused_before_they_take_memory(shape, nodes):
    model = graph(shape, nodes)
    tracemalloc.start()
    try:
        with pytest.raises(Error, match="limit of"):
            from_onnx(model)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 4, padding="same"), nn.BatchNorm2d(8), nn.Hardswish(), nn.PReLU(8))
        self.pools = nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 1, 1), nn.GroupNorm(2, 8))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.SiLU(), nn.PixelShuffle(2), nn.ReLU6())
        self.signal = nn.Sequential(nn.Conv1d(10, 4, 3, 2), nn.ELU(), nn.Upsample(scale_factor=2, mode="linear"))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4 * 118, 5), nn.BatchNorm1d(5), nn.Softmax(1))

    def forward(self, x):
        skip = self.stem((x - 0.5) / 0.25)
        x = self.pools(skip)
        x = x * self.gate(x)
        x = self.up(x + self.mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        x = torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=True), skip], 1)
        x = self.signal(x.flatten(2))
        return self.head(x.view(x.size(0), -1))


@pytest.mark.parametrize("opset", [11, 20, "dynamo"])
def test_pytorchs_exporters(opset):
    torch.manual_seed(0)
    module, x = Everything().eval(), torch.randn(3, 3, 12, 10)
    for tensor in module.state_dict().values():
        tensor += torch.rand(tensor.shape) / 2 if tensor.ndim == 1 else 0
    with warnings.catch_warnings(action="ignore"):
        if opset == "dynamo":
            model = torch.onnx.export(module, (x,), dynamic_shapes=({0: "n"},), verbose=False).model_proto
        else:
            options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": opset}
            torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=False, **options)
            model = onnx.load_from_string(file.getvalue())
        expected = module(x).detach().numpy()
    result = from_onnx(model)
    assert error_of(as_the_graph_would(result, x.numpy()), expected) < 1e-5
    assert " ".join(layer.kind for layer in result.definition.layers) == (
        "input conv hardswish prelu maxpool avgpool groupnorm global_avgpool dense hardsigmoid mul layernorm conv gelu "
        "add deconv silu relu6 pixel_shuffle upsample concat reshape conv elu upsample flatten dense "
        + "batchnorm " * (opset != "dynamo")
        + "softmax"
    )


@pytest.mark.parametrize("name", ["resnet50", "squeezenet", "densenet121"])
def test_the_onnx_packages_light_models(name):
    result = from_onnx(onnx.load(LIGHT / f"light_{name}.onnx"))
    assert (result.definition.input_shape, result.definition.output_shape[0]) == ((3, 224, 224), 1000)
    assert result.definition.text.count("\n") < 60
    assert "frozen" not in result.definition.text


@pytest.mark.slow
def test_the_onnx_packages_own_cases_pass_or_are_refused():
    outcomes = {case.name: onnx_cases.outcome(case, compiled=False) for case in onnx_cases.cases()}
    assert [name for name, outcome in outcomes.items() if outcome == "WRONG"] == []
    windows = [name for name in outcomes if re.match("test_(basic_conv|conv|maxpool|averagepool|global)", name)]
    refused = [name for name in windows if outcomes[name] != "passes"]
    assert len(windows) > 40
    assert [name for name in refused if not re.search("averagepool_3d_dilations|uint8", name)] == []


def test_repeated_structure_becomes_blocks():
    nodes = ["a0=Relu(x)"]
    for i, (before, width, stride) in enumerate([(4, 6, 1), (6, 6, 1), (6, 6, 1), (6, 8, 2), (8, 8, 1)]):
        slide = f"Conv<strides=[{stride}],pads=[1,1]>"
        nodes += [f"b{i}={slide}(a{i},w{width}x{before}x3,w{width})", f"c{i}=Tanh(b{i})"]
        nodes += [f"d{i}=Conv<strides=[{stride}]>(a{i},w{width}x{before}x1)"] * (before != width)
        nodes += [f"e{i}=Add(c{i},{'d' if before != width else 'a'}{i})", f"a{i + 1}=Relu(e{i})"]
    result = assert_agrees(graph("N,4,8", "; ".join([*nodes, "f=Flatten(a5); y=Gemm(f,w32x3,w3)"])))
    assert body(result) == (
        "let classes = auto(3); "
        "block projection(width, stride=1) {; conv width 3 stride=stride pad=1; main: tanh; from in; "
        "conv width 1 stride=stride bias=false; add main; relu; }; "
        "block residual {; conv channels 3 pad=1; tanh; add in; relu; }; "
        "input 4x8; relu; projection 6; repeat 2 { residual }; projection 8 stride=2; residual; flatten; dense classes"
    )


def test_open_sizes_need_a_shape():
    model = graph("N,H,W,3", f"a={FIRST}(x); c=Conv(a,w2x3x3x3); y=GlobalAveragePool(c)")
    assert assert_agrees(model, (6, 8, 3)).definition.input_shape == (3, 6, 8)
    with pytest.raises(Error, match=r"is \?x\?x3. Give all of it, as in --shape 224x224x3"):
        from_onnx(model)
    with pytest.raises(Error, match=r"--shape is 3x6x8, but the shape of one sample is \?x\?x3"):
        from_onnx(model, shape=(3, 6, 8))


def test_bytes_may_come_in_but_not_be_computed_with():
    assert_agrees(graph("N,4", "f=Cast<to=1>(x); y=Div(f,255f)", kind="uint8"))
    with pytest.raises(Error, match="Add: it computes with whole numbers"):
        from_onnx(graph("N,4", "a=Add(x,x); y=Cast<to=1>(a)", kind="uint8"))


@pytest.mark.parametrize(
    ("shape", "nodes", "reason"),
    [
        ("N,4", "y=ReduceMean<axes=[0]>(x)", "ReduceMean: no layer reduces over these axes"),
        ("N,4", "y=Softmax<axis=0>(x)", "Softmax: `softmax` works over channels"),
        ("N,4", "s=Shape(x); n=Gather(s,[0]); f=Cast<to=1>(n); y=Div(x,f)", "Div: .* depends on the size of the batch"),
        ("N,4", "s=Shape(x); r=ConstantOfShape(s); n=RandomNormalLike(r); y=Add(x,n)", "RandomNormalLike: convgen has"),
        ("N,2,6", "p=Pad(x,[0,0,1,0,0,1],-3.4028235e38f); y=Conv(p,w1x2x2)", "Conv: .* minus infinity"),
        ("N,4", "y=Floor(x)", "Floor: convgen has no layer"),
        ("N,3,4,4", "g=Gather<axis=2>(x,[2,0,3,1,1]); y=Conv(g,w1x3x2x2)", "Gather: no layer rearranges"),
        ("N,2,6", "y=Conv(x,w1x3x2)", "Conv: its weight is 1x3x2, but must be 1x2x2"),
        ("N,2,6", "y=Conv<strides=[0]>(x,w1x2x2)", "Conv: it has a stride or a dilation below 1"),
        ("N,2,6", "y=Conv<shift=1>(x,w1x2x2)", "Conv: it is malformed: Unrecognized attribute: shift"),
        ("N,2,6", "y=Conv(x,x)", "Conv: its input 2 must be a constant"),
        ("N,2,6", "y=Relu(nowhere)", "its output depends on no input"),
        ("N,2,6", "y=Add(x,nowhere)", 'Add: no node gives its input "nowhere"'),
        ("N,2,6", "m,y=MaxPool<kernel_shape=[2]>(x)", 'MaxPool: only its first output has a layer, and not "y"'),
        ("N,2,3,4", "a=Unsqueeze(x,[2]); b=LpPool<kernel_shape=[1,2,2]>(a); y=Flatten(b)", "LpPool: convgen has no"),
        ("N,4", "t=Tanh(x); y=ArgMax<axis=1>(t)", "last node. To end the model in front of it, add --output=t$"),
        (
            "N,4",
            "s=Shape(x); n=Gather(s,[0]); c=Less(n,[3]); y=If<then_branch=a()=>(float[] p){p=Relu(x)},"
            "else_branch=b()=>(float[] q){q=Tanh(x)}>(c)",
            "If: its result depends on the size of the batch",
        ),
        ("N,4", "c=Equal([1],[1]); b=If(c); y=Add(x,b)", "If: it is malformed"),
        ("N,2,6,6,6,6", "y=Relu(x)", "three spatial axes at most"),
    ],
)
def test_what_is_refused(shape, nodes, reason):
    with pytest.raises(Error, match=reason):
        from_onnx(graph(shape, nodes))


@pytest.mark.parametrize(
    ("shape", "nodes", "reason"),
    [
        ("N,9000000,3,3", "p=Pad(x,[0,0,0,1,0,0,0,0]); y=Conv(p,w3x2x3x3)", "Conv: .* fit: 2x9000000x3x4, 3x2x3x3"),
        ("N,9000000,4,2", f"a={FIRST}(x); f=Flatten(a); y=MatMul(f,w24x3)", "MatMul: .* fit: 2x72000000, 24x3"),
        ("1,2,130000000", "s=Shape(x); n=Gather(s,[0]); t=Concat<axis=0>(n,[8]); y=Reshape(x,t)", "Reshape: .* fit"),
        ("N,8,8,2000000", "r=Reshape(x,[-1,1,8,8]); y=Conv(r,w1x1x3x3)", "Conv: .* batch as its first axis"),
        ("N,8,16000000", "r=Reshape(x,[-1,8]); y=MatMul(r,w8x3)", "the output: it does not keep the batch"),
        ("N,4,33000000", "r=Relu(x); y=ConvTranspose(r,w2x1x1)", "ConvTranspose: .* do not fit"),
        ("N,4,33000000", "r=Relu(x); y=Conv(r,w8x4x1)", "Conv: 2x8x33000000 is past the import's limit"),
    ],
)
def test_a_damaged_size_is_refused_before_any_work_for_each_element(shape, nodes, reason, monkeypatch):
    monkeypatch.delattr(importer, "Translator")
    with pytest.raises(Error, match=reason):
        from_onnx(graph(shape, nodes))


@pytest.mark.parametrize("name", SPELLINGS)
def test_screening_lets_a_sound_graph_through(name):
    shape, nodes, _, *opset = SPELLINGS[name]
    assert check_shapes(graph_of(graph(shape, nodes, *opset))) is None


@pytest.mark.parametrize(
    ("node", "length"),
    [
        ("MaxPool<kernel_shape=[2],strides=[2],pads=[1,1],ceil_mode=1>(x)", 5),
        ("AveragePool<kernel_shape=[2],strides=[3],ceil_mode=1>(x)", 3),
        ('ConvTranspose<strides=[2],auto_pad="SAME_UPPER">(x,w2x2x1)', 18),
        ("ConvTranspose<strides=[2],output_shape=[1,2,18]>(x,w2x2x3)", 18),
    ],
)
def test_screening_passes_shapes_that_the_onnx_package_misjudges(node, length, monkeypatch):
    monkeypatch.setattr(importer, "_SHAPE_CHECK_FROM", 0)
    model = graph("1,2,9", f"a={node}; f=Flatten(a); y=MatMul(f,w{2 * length}x3)")
    assert from_onnx(model).definition.layers[1].shape == (2, length)


def test_a_very_long_axis_is_not_tried_as_the_channels(monkeypatch):
    axes, translation = [], importer.Translator
    monkeypatch.setattr(importer, "Translator", lambda *given: axes.append(given[1]) or translation(*given))
    for shape in ("N,2,300000", "N,2,30000"):
        with pytest.raises(Error, match="Atan"):
            from_onnx(graph(shape, "y=Atan(x)"))
    assert axes == [1, 1, -1]


def test_picking_from_very_many_channels_is_refused():
    with pytest.raises(Error, match="20001x20000 is past the import's limit"):
        from_onnx(graph("N,20000,2", "y=Pad(x,[0,1,0,0,0,0])"))


def test_one_message_lists_every_node_that_is_refused():
    nodes = (
        "a=Round(x); b=Conv(a,w2x3x3x3); c=Round(b); d=Pad(c,[0,0,1,1,0,0,1,1],2f);"
        "e=MaxPool<kernel_shape=[2,2],dilations=[2,2]>(d); f=Exp(e); g=Conv(f,w2x2x1x1); h=my.Own(g); i=Relu(h);"
        "s=Shape(i); t=ReduceProd(s); j=Reshape(i,t); y=Atan(j)"
    )
    model = graph("N,3,9,9", nodes)
    model.graph.node[0].name = "first\x1b[2J\nnorm"
    with pytest.raises(Error) as caught:
        from_onnx(model)
    assert str(caught.value).splitlines() == [
        "cannot import model.onnx: convgen cannot take 5 of its nodes",
        "  Atan: convgen has no layer for this operator",
        '    "y"',
        "  Pad: `pad` has no constant but zero, and this is 2",
        '    "d"',
        "  Round: convgen has no layer for this operator",
        '    "first?[2J norm", "c"',
        "  my.Own: convgen has no layer for this operator",
        '    "h"',
    ]


def test_any_tensor_may_be_the_output():
    model = graph("N,4", "a=Tanh(x); y=Atan(a)")
    assert body(from_onnx(model, output="a")) == "input 4; tanh"
    model.graph.output.add(name="a")
    assert body(from_onnx(model, output="a,x")) == "fork: input 4; tanh; output a; from fork; output x"
    with pytest.raises(Error, match='no node gives "b"'):
        from_onnx(model, output="b")


@pytest.mark.parametrize("name", ["channels last", "squeeze and excite", "a branch on the shape"])
def test_nodes_in_any_order(name):
    model = graph(*SPELLINGS[name][:2])
    expected = from_onnx(model)
    model.graph.node.reverse()
    result = from_onnx(model)
    assert body(result) == body(expected)
    assert all((result.tensors[name] == values).all() for name, values in expected.tensors.items())


def test_a_cycle_is_refused():
    with pytest.raises(Error, match="it depends on its own output"):
        from_onnx(graph("N,4", "a=Add(x,y); y=Relu(a)"))


@pytest.mark.parametrize("opset", [10, 13, 17, 19, 21])
def test_quantized_weights(opset):
    scales = "w1" if opset < 13 else "w3"  # one for all, or one for each filter
    weights = f"r=Mul(w3x2x3,100f); q=Cast<to=3>(r); w=DequantizeLinear{'<axis=0>' * (opset >= 13)}(q,{scales})"
    bias = "i=Cast<to=6>([1000,-2000,3]); b=DequantizeLinear(i,0.01f)"
    result = assert_agrees(graph("N,2,6", f"{weights}; {bias}; y=Conv(x,w,b)", opset))
    assert body(result).endswith("input 2x6; conv classes 3")


@pytest.mark.parametrize("groups", [1, 2])
def test_a_scale_and_shift_fold_into_a_transposed_convolution(groups):
    nodes = f"d=ConvTranspose<group={groups}>(x,w4x{6 // groups}x2x2); m=Mul(d,w6x1x1); y=Add(m,w6x1x1)"
    layers = assert_agrees(graph("N,4,3,3", nodes)).definition.layers
    assert [layer.kind for layer in layers] == ["input", "deconv"]
