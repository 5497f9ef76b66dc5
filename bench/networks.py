"""Published networks, written in plain torch.nn from the descriptions in their papers."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


class EcgBlock(nn.Module):
    """A pre-activation residual block. It maps the activated signal and the sum before it."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.padding = (16 - stride) // 2
        self.first = nn.Conv1d(inputs, outputs, 16, bias=False)
        self.second = nn.Conv1d(outputs, outputs, 16, stride, self.padding, bias=False)
        self.first_norm, self.second_norm = nn.BatchNorm1d(outputs), nn.BatchNorm1d(outputs)
        self.shortcut = nn.Sequential(
            nn.MaxPool1d(stride), nn.Conv1d(inputs, outputs, 1, bias=False)
        )
        self.dropout = nn.Dropout(0.2)

    def forward(self, x, total):
        h = self.dropout(F.relu(self.first_norm(self.first(F.pad(x, (7, 8))))))
        total = self.second(h) + self.shortcut(total)
        return self.dropout(F.relu(self.second_norm(total))), total


class EcgResNet(nn.Module):
    """The classifier of 12-lead ECGs of Ribeiro et al. (2020), for 4096 samples."""

    def __init__(self, widths=(64, 128, 192, 256, 320), length=4096):
        super().__init__()
        self.stem = nn.Sequential(
            nn.ZeroPad1d((7, 8)),
            nn.Conv1d(12, widths[0], 16, bias=False),
            nn.BatchNorm1d(widths[0]),
            nn.ReLU(),
        )
        self.blocks = nn.ModuleList(EcgBlock(*pair, 4) for pair in itertools.pairwise(widths))
        self.head = nn.Linear(widths[-1] * length // 4 ** len(self.blocks), 6)

    def forward(self, x):
        x = total = self.stem(x)
        for block in self.blocks:
            x, total = block(x, total)
        return self.head(x.flatten(1))


class TrimEnd(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.length = length

    def forward(self, x):
        return x[:, :, : -self.length].contiguous()


class TemporalBlock(nn.Module):
    """Two causal convolutions, each padded on both sides and then trimmed."""

    def __init__(self, inputs, outputs, taps, dilation):
        super().__init__()
        padding, layers = (taps - 1) * dilation, []
        for width in (inputs, outputs):
            conv = nn.Conv1d(width, outputs, taps, padding=padding, dilation=dilation)
            layers += [weight_norm(conv), TrimEnd(padding), nn.ReLU(), nn.Dropout1d(0.05)]
        self.layers = nn.Sequential(*layers)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        return F.relu(self.layers(x) + (x if self.shortcut is None else self.shortcut(x)))


def create_tcn(width, taps, levels=8):
    """The temporal convolutional network of Bai, Kolter and Koltun (2018)."""
    pairs = enumerate(itertools.pairwise([1] + [width] * levels))
    return nn.Sequential(*(TemporalBlock(*pair, taps, 2**level) for level, pair in pairs))


def create_layers(conv_class, widths, taps, create_activation=nn.ReLU):
    """Same-padded convolutions, with an activation between each two."""
    layers = []
    for pair, size in zip(itertools.pairwise(widths), taps, strict=True):
        layers += [conv_class(*pair, size, padding=size // 2), create_activation()]
    return layers[:-1]


def create_deepcodec_2d(taps):
    """The layers of Mousavi, Dasarathy and Baraniuk (2017) on two axes, at ratio 4 x 4."""
    layers = create_layers(nn.Conv2d, (16, 8, 4, 1, 4, 8, 16), [taps] * 6)
    return nn.Sequential(nn.PixelUnshuffle(4), *layers, nn.PixelShuffle(4))


def create_espcn():
    """The super-resolution network of Shi et al. (2016), for a factor of 3."""
    layers = create_layers(nn.Conv2d, (1, 64, 32, 9), (5, 3, 3), nn.Tanh)
    return nn.Sequential(*layers, nn.PixelShuffle(3))


class UnrolledDenoiser(nn.Module):
    """The convolutions in one stage of `pycsx.models.Unrolled`."""

    def __init__(self, width=32):
        super().__init__()
        self.read, self.mix, self.merge, self.write = (
            nn.Conv2d(*pair, 3, padding=1, bias=False)
            for pair in itertools.pairwise((12, width, width, width, 4))
        )

    def forward(self, x):
        features = self.read(x)
        return self.write(features + self.merge(F.relu(self.mix(features))))


def create_mobilenet():
    """The first stages of MobileNet (Howard et al., 2017), whose layers are not pycsx's kind."""

    def create_unit(inputs, outputs, taps, **options):
        conv = nn.Conv2d(inputs, outputs, taps, padding=taps // 2, bias=False, **options)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = create_unit(3, 32, 3, stride=2)
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)):
        layers += create_unit(inputs, inputs, 3, stride=stride, groups=inputs)
        layers += create_unit(inputs, outputs, 1)
    return nn.Sequential(*layers)


class Network(NamedTuple):
    create: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    fft_size: int | None = None  # the fastest block size for torch.fft, if it can compete
    compiles: bool = True  # False if torch.compile is slower than another peer, and slow to set up


NETWORKS = {
    "ECG ResNet": Network(EcgResNet, (16, 12, 4096), 64),
    "TCN, 7 taps": Network(lambda: create_tcn(25, 7), (32, 1, 784), compiles=False),
    "TCN, 11 taps": Network(lambda: create_tcn(64, 11), (4, 1, 4096), 96, compiles=False),
    "2-D DeepCodec, 5 x 5": Network(lambda: create_deepcodec_2d(5), (16, 1, 256, 256)),
    "2-D DeepCodec, 9 x 9": Network(lambda: create_deepcodec_2d(9), (16, 1, 256, 256), 72),
    "ESPCN": Network(create_espcn, (8, 1, 96, 96)),
    "Unrolled's denoiser": Network(UnrolledDenoiser, (8, 12, 64, 64)),
    "3-tap stack": Network(
        lambda: nn.Sequential(*create_layers(nn.Conv1d, [64] * 7, [3] * 6)), (16, 64, 1024)
    ),
}
OTHER_NETWORKS = {
    "MobileNet": Network(create_mobilenet, (8, 3, 96, 96)),
    "MobileNet, one small image": Network(create_mobilenet, (1, 3, 32, 32)),
}
