"""The small workloads in PyTorch."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A model, its optimizer, and what draws a batch and its labels.
Workload = tuple[nn.Module, torch.optim.Optimizer, Callable[[], tuple[Tensor, Tensor]]]


class Residual(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(cin, cout, 3, stride, 1, bias=False), nn.BatchNorm2d(cout), nn.ReLU(True),
            nn.Conv2d(cout, cout, 3, 1, 1, bias=False), nn.BatchNorm2d(cout),
        )
        self.skip: nn.Module = nn.Identity()
        if stride != 1:
            self.skip = nn.Sequential(nn.Conv2d(cin, cout, 1, stride, bias=False), nn.BatchNorm2d(cout))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, context: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, 256)
        self.positions = nn.Parameter(torch.randn(context, 256) * 0.02)
        self.body = nn.Sequential(*(Block(256, 4) for _ in range(layers)), nn.LayerNorm(256), nn.Linear(256, 256))

    def forward(self, ids: Tensor) -> Tensor:
        return self.body(self.tokens(ids) + self.positions).flatten(0, 1)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(100, 128)
        self.lstm = nn.LSTM(128, 256, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(256, 100))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(ids))[0]).flatten(0, 1)


def mlp(*widths: int) -> nn.Module:
    hidden = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def normed_conv(cin: int, cout: int, size: int, stride: int, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(cin, cout, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(cout), nn.ReLU(True)]


def mobile() -> nn.Module:
    layers, cin = normed_conv(3, 32, 7, 2), 32
    for cout, size, stride in [(64, 3, 1), (128, 3, 2), (128, 7, 1), (256, 3, 2), (256, 3, 1), (512, 3, 2)]:
        layers += normed_conv(cin, cin, size, stride, groups=cin) + normed_conv(cin, cout, 1, 1)
        cin = cout
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(cin, 10))


def labels(count: int, classes: int = 10) -> Tensor:
    return torch.randint(classes, (count,))


def pictures(batch: int, channels: int, side: int) -> Tensor:
    return torch.randn(batch, channels, side, side).to(memory_format=torch.channels_last)


def workload(name: str) -> Workload:
    model: nn.Module
    if name == "tiny":
        model = mlp(784, 64)
        return model, torch.optim.SGD(model.parameters(), 0.01, fused=True), lambda: (torch.randn(32, 784), labels(32))
    if name in ("mlp", "single", "ragged"):
        batch, *widths = {"mlp": (128, 784, 512, 256), "single": (1, 784, 512, 256), "ragged": (100, 301, 515, 250, 77)}[name]
        model = mlp(*widths)
        return model, torch.optim.Adam(model.parameters(), 1e-3, fused=True), lambda: (torch.randn(batch, widths[0]), labels(batch))
    if name == "cnn":
        model = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2),
            nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(True), nn.Linear(128, 10),
        ).to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), 1e-3, fused=True), lambda: (pictures(64, 1, 28), labels(64))
    if name == "resnet":
        stages = [(16, 16, 1), (16, 32, 2), (32, 64, 2)]
        blocks = [
            block for cin, cout, stride in stages
            for block in (Residual(cin, cout, stride), Residual(cout, cout, 1), Residual(cout, cout, 1))
        ]
        model = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True), *blocks,
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10),
        ).to(memory_format=torch.channels_last)
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True), lambda: (pictures(64, 3, 32), labels(64))
    if name in ("gpt", "long"):
        batch, context, layers = (16, 128, 4) if name == "gpt" else (1, 2048, 2)
        model = Gpt(context, layers)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        return model, optimizer, lambda: (torch.randint(256, (batch, context)), labels(batch * context, 256))
    if name == "mobile":
        model = mobile().to(memory_format=torch.channels_last)
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True), lambda: (pictures(16, 3, 96), labels(16))
    if name == "lstm":
        model = Lstm()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        return model, optimizer, lambda: (torch.randint(100, (32, 50)), labels(32 * 50, 100))
    raise SystemExit(f"unknown workload {name}")
