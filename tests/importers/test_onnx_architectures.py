"""What sets popular architectures apart, as both of PyTorch's exporters write it."""

import io
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.onnx_tools import as_the_graph_would, error_of, from_onnx


class Net(nn.Module):
    """A convolution to 8 channels, then `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.stem, self.function = nn.Conv2d(3, 8, 3, padding=1), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.stem(x).relu())


def cbam(net, x):
    x = x * (net.mlp(F.adaptive_avg_pool2d(x, 1)) + net.mlp(F.adaptive_max_pool2d(x, 1))).sigmoid()
    return x * net.spatial(torch.cat([x.mean(1, True), x.max(1, True).values], 1)).sigmoid()


def global_response_norm(net, x):
    x = x.permute(0, 2, 3, 1)
    sizes = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
    return (net.gamma * (x * (sizes / (sizes.mean(-1, True) + 1e-6))) + net.beta + x).permute(0, 3, 1, 2)


def split_attention(net, x):
    x = x.reshape(len(x), 2, 4, *x.shape[2:])
    logits = net.fc(x.sum(1).mean((2, 3), True))
    shares = logits.view(len(x), 1, 2, -1).transpose(1, 2).softmax(1).reshape(len(x), -1)
    return (x * shares.reshape(len(x), 2, 4, 1, 1)).sum(1)


def shuffle_unit(net, x):
    kept, changed = x.chunk(2, 1)
    x = torch.cat([kept, net.conv(changed)], 1)
    return x.view(len(x), 2, 4, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


def yolo_head(net, x):
    levels = [net.head(each) for each in (x, F.max_pool2d(x, 2))]
    sides, scores = torch.cat([each.view(len(x), 19, -1) for each in levels], 2).split((16, 3), 1)
    distances = net.bins(sides.view(len(x), 4, 4, -1).transpose(2, 1).softmax(1)).view(len(x), 4, -1)
    before, after = distances.chunk(2, 1)
    first, last = net.anchors - before, net.anchors + after
    return torch.cat([torch.cat([(first + last) / 2, last - first], 1) * net.strides, scores.sigmoid()], 1)


def weights(*shape):
    return nn.Parameter(torch.rand(shape))


BLUR = torch.outer(*[torch.tensor([0.25, 0.5, 0.25])] * 2).repeat(8, 1, 1, 1)
NETS = {
    "CBAM": lambda: Net(cbam, mlp=nn.Conv2d(8, 8, 1), spatial=nn.Conv2d(2, 1, 7, padding=3)),
    "ConvNeXt V2": lambda: Net(global_response_norm, gamma=weights(1, 1, 1, 8), beta=weights(1, 1, 1, 8)),
    "ResNeSt": lambda: Net(split_attention, fc=nn.Conv2d(4, 8, 1)),
    "ShuffleNet V2": lambda: Net(shuffle_unit, conv=nn.Conv2d(4, 4, 1)),
    "YOLOv8": lambda: Net(
        yolo_head,
        head=nn.Conv2d(8, 19, 1),
        bins=nn.Conv2d(4, 1, 1),
        anchors=weights(1, 2, 150),
        strides=weights(1, 150),
    ),
    "blur pool": lambda: Net(lambda _, x: F.conv2d(F.pad(x, [1] * 4, "reflect"), BLUR, stride=2, groups=8)),
    "Real-ESRGAN": lambda: Net(lambda _, x: F.interpolate(F.pixel_unshuffle(x * 0.2 + x.tanh(), 2), scale_factor=2)),
    "style transfer": lambda: Net(
        lambda net, x: net.body(x),
        body=nn.Sequential(nn.ReflectionPad2d(4), nn.Conv2d(8, 4, 9), nn.InstanceNorm2d(4, affine=True), nn.Mish()),
    ),
    "circular padding": lambda: Net(lambda net, x: net.conv(x), conv=nn.Conv2d(8, 2, 3, 1, 1, padding_mode="circular")),
    "GeM": lambda: Net(
        lambda net, x: F.normalize(x.clamp(min=1e-6).pow(net.p + 2).mean((2, 3)).pow(1 / (net.p + 2))), p=weights(1)
    ),
    "AlexNet": lambda: Net(lambda net, x: net.norm(x), norm=nn.LocalResponseNorm(5, alpha=0.5, k=2)),
    "3-D U-Net": lambda: Net(
        lambda net, x: torch.cat([(x := x.unflatten(1, (2, 4))), net.up(net.down(x))], 1),
        down=nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.MaxPool3d(2)),
        up=nn.Sequential(nn.Upsample(scale_factor=2, mode="trilinear"), nn.ConvTranspose3d(4, 2, 3, padding=1)),
    ),
    "any factor": lambda: Net(lambda _, x: F.interpolate(x, scale_factor=(1.3, 0.75), mode="bilinear")),
    "a factor that adds no pixel": lambda: Net(lambda _, x: F.interpolate(x, scale_factor=1.05, mode="bilinear")),
}


def exported(module, x, dynamo, **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, (x,), verbose=False, **options).model_proto
        torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NETS)
@pytest.mark.sweep(every=5)
def test_it_imports_and_matches(name, dynamo):
    torch.manual_seed(0)
    module, x = NETS[name]().eval(), torch.randn(2, 3, 12, 10)
    result = from_onnx(exported(module, x, dynamo))
    print(result.definition.text)
    assert error_of(as_the_graph_would(result, x.numpy()), module(x).detach().numpy()) < 1e-5
