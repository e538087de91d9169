"""Small PyTorch modules that between them meet every rule of the translator."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """`forward` is a function of the module and its inputs. The keywords become its attributes."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(channels=4, filters=4):
    return nn.Conv2d(channels, filters, 3, padding=1)


def residual():
    def forward(m, x):
        x = m.stem(x)
        y = m.branch(x)
        y += x
        y.relu_()
        return m.head(y)

    return Net(
        forward,
        stem=nn.Sequential(conv(3, 6), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        branch=nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), conv(6, 6)),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(6, 5)),
    )


def mobile():
    """Uneven padding, a depthwise layer, a gate of each kind, ConvNeXt's block, and a flattened map."""

    def forward(m, x):
        x = F.hardswish(m.stem(F.pad((x - m.mean) * 0.5, (0, 1, 0, 1))))
        x = x * torch.sigmoid(m.gate(x.mean((2, 3), keepdim=True)))
        x = x * x.mean(1, keepdim=True).tanh()
        y = m.up(m.norm(m.depthwise(x).permute(0, 2, 3, 1)))
        y = m.down(F.gelu(y))
        x = x + torch.addcmul(m.bias, m.gain.view(1, 1, 1, -1), y / y.norm(dim=(1, 2), keepdim=True)).permute(
            0, 3, 1, 2
        )
        x = F.dropout(x, p=0.1, training=m.training)
        x = F.avg_pool2d(F.silu(m.group(x)), 3, 2, 1, count_include_pad=False)
        return F.log_softmax(m.head(x.reshape(x.size(0), -1)), dim=1)

    return Net(
        forward,
        mean=torch.rand(1, 3, 1, 1),
        stem=nn.Conv2d(3, 18, 3, stride=2),
        gate=nn.Conv2d(18, 18, 1),
        depthwise=nn.Conv2d(18, 18, 3, padding="same", groups=18),
        norm=nn.LayerNorm(18),
        up=nn.Linear(18, 35),
        down=nn.Linear(35, 18),
        gain=nn.Parameter(torch.rand(18)),
        bias=nn.Parameter(torch.rand(18)),
        group=nn.GroupNorm(3, 18),
        head=nn.Linear(72, 5),
    )


def segmenter():
    """Resizing, joining, splitting, shuffling and formulas."""

    def forward(m, x):
        fine = m.slope(m.first(F.pad(x, (1, 1, 1, 1), mode="reflect")))
        coarse = F.leaky_relu(F.instance_norm(m.second(F.max_pool2d(fine, 3, 2, 1))), 0.2)
        both = torch.cat([m.up(coarse), F.interpolate(coarse, scale_factor=2, mode="bilinear"), fine], 1)
        batch, channels, *size = both.shape
        left, right = both.view(batch, 2, channels // 2, *size).transpose(1, 2).reshape(both.shape).chunk(2, 1)
        mixed = (
            (left - right.clamp(-0.5, 0.5)) / (1 + right**2) / torch.linalg.vector_norm(left, dim=(2, 3), keepdim=True)
        )
        return F.pixel_shuffle(m.last(F.mish(mixed)), 2)[:, :, 1:-1, 1:-1].softmax(1)

    up = nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1, output_padding=1)
    return Net(forward, first=nn.Conv2d(3, 4, 3), slope=nn.PReLU(4), second=conv(), up=up, last=conv(6, 8))


def signal():
    return nn.Sequential(
        *(nn.Flatten(2), nn.Conv1d(3, 4, 5, dilation=2), nn.BatchNorm1d(4), nn.ReLU6(), nn.Dropout1d(0.2)),
        *(nn.Conv1d(4, 6, 3, groups=2), nn.MaxPool1d(2), nn.MaxPool1d(3, ceil_mode=True), nn.ELU()),
        nn.LocalResponseNorm(2, alpha=0.5),
        *(nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(24, 7), nn.BatchNorm1d(7), nn.Linear(7, 5)),
    )


def volume():
    return nn.Sequential(
        *(nn.Unflatten(2, (2, 4)), nn.Conv3d(3, 4, (2, 3, 3), padding=1), nn.BatchNorm3d(4), nn.ReLU()),
        *(nn.MaxPool3d(2), nn.ConvTranspose3d(4, 2, 2, 2), nn.AdaptiveAvgPool3d(1), nn.Flatten()),
    )


WHOLLY_SUPPORTED = (residual, mobile, segmenter, signal, volume)
