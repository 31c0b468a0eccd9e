"""The workloads of real sizes in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_small
from torch_small import Block, Residual, Workload, labels, mlp, normed_conv, pictures


class EncoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(768, 768) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768), nn.Dropout(0.1))
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (12, -1)).transpose(1, 2) for layer in [self.q, self.k, self.v])
        mixed = F.scaled_dot_product_attention(q, k, v, is_token[:, None, None, :])
        x = self.norm1(x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1))
        return self.norm2(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, 768), nn.Parameter(torch.randn(128, 768) * 0.02)
        self.norm, self.head = nn.LayerNorm(768), nn.Linear(768, 10)
        self.blocks = nn.ModuleList(EncoderBlock() for _ in range(4))

    def forward(self, ids: Tensor) -> Tensor:
        x, is_token = self.norm(self.words(ids) + self.positions), ids != 0
        for block in self.blocks:
            x = block(x, is_token)
        return self.head((x * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True))


def padded(texts: int, longest: int, vocabulary: int) -> Tensor:
    lengths = longest // 4 + (longest - longest // 4) * torch.arange(texts) // (texts - 1)
    return torch.randint(1, vocabulary, (texts, longest)) * (torch.arange(longest) < lengths[:, None])


class Tied(nn.Module):
    """A language model whose last layer is the table of its tokens."""

    def __init__(self, vocabulary: int, width: int, positions: int, body: list[nn.Module]) -> None:
        super().__init__()
        self.words, self.body = nn.Embedding(vocabulary, width), nn.Sequential(*body)
        self.positions = nn.Parameter(torch.randn(positions, width) * 0.02) if positions else None
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) if self.positions is None else self.words(ids) + self.positions[: ids.shape[1]]
        return F.linear(self.body(x), self.words.weight).flatten(0, 1)


class LlamaBlock(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, length: int, width: int, hidden: int, key_heads: int) -> None:
        super().__init__()
        outputs = [width, 64 * key_heads, 64 * key_heads, width]
        self.q, self.k, self.v, self.out = (nn.Linear(width, count, bias=False) for count in outputs)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down, self.norm1, self.norm2 = nn.Linear(hidden, width, bias=False), nn.RMSNorm(width), nn.RMSNorm(width)
        angles = torch.arange(length)[:, None] * 1e5 ** (-torch.arange(32) / 32)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def turned(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in [self.q, self.k, self.v])
        mixed = F.scaled_dot_product_attention(self.turned(q), self.turned(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Bottleneck(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        narrow = cout // 4
        layers = normed_conv(cin, narrow, 1, 1) + normed_conv(narrow, narrow, 3, stride) + normed_conv(narrow, cout, 1, 1)[:2]
        self.body = nn.Sequential(*layers)
        self.skip = nn.Sequential(*(normed_conv(cin, cout, 1, stride)[:2] if cin != cout else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
    return model.to(memory_format=torch.channels_last)


def resnet(block: type[Residual] | type[Bottleneck], width: int, depths: list[int]) -> nn.Module:
    layers, cin = [*normed_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            layers.append(block(cin, width << stage, 2 if stage > 0 and index == 0 else 1))
            cin = width << stage
    return classifier(layers, cin, 1000)


class Inverted(nn.Module):
    def __init__(self, cin: int, cout: int, size: int, stride: int) -> None:
        super().__init__()
        wide, self.stride = 6 * cin, stride
        expand, depthwise = normed_conv(cin, wide, 1, 1)[:2], normed_conv(wide, wide, size, stride, groups=wide)[:2]
        self.body = nn.Sequential(*expand, nn.SiLU(True), *depthwise, nn.SiLU(True))
        self.gates = nn.Sequential(nn.Linear(wide, cin // 4), nn.SiLU(True), nn.Linear(cin // 4, wide), nn.Sigmoid())
        self.project = nn.Sequential(*normed_conv(wide, cout, 1, 1)[:2])

    def forward(self, x: Tensor) -> Tensor:
        wide = self.body(x)
        y = self.project(wide * self.gates(wide.mean((2, 3)))[..., None, None])
        return x + y if self.stride == 1 else y


def efficient() -> nn.Module:
    layers, cin = [*normed_conv(3, 16, 3, 2)[:2], nn.SiLU(True)], 16
    for cout, size, stride in [(24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (80, 5, 1), (192, 5, 2), (192, 3, 1)]:
        layers.append(Inverted(cin, cout, size, stride))
        cin = cout
    return classifier(layers, cin, 10)


class Table(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table, self.body = nn.Embedding(rows, 64, sparse=True), mlp(64, 128)

    def forward(self, ids: Tensor) -> Tensor:
        return self.body(self.table(ids).mean(1))


def workload(name: str) -> Workload:
    def adamw(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
        return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def momentum(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)

    match name:
        case "bert":
            return *adamw(Bert()), lambda: (padded(8, 128, 30522), labels(8))
        case "gpt2" | "gpt2-full":
            texts, length, layers = (4, 256, 4) if name == "gpt2" else (16, 1024, 12)
            gpt2 = Tied(50257, 768, 1024, [*(Block(768, 12) for _ in range(layers)), nn.LayerNorm(768)])
            return *adamw(gpt2), lambda: (torch.randint(50257, (texts, length)), labels(texts * length, 50257))
        case "llama" | "llama-full":
            texts, length = (2, 512) if name == "llama" else (8, 2048)
            words, layers, width, hidden, key_heads = (8192, 4, 768, 2048, 4) if name == "llama" else (32000, 8, 2048, 8192, 8)
            llama = Tied(words, width, 0, [*(LlamaBlock(length, width, hidden, key_heads) for _ in range(layers)), nn.RMSNorm(width)])
            return *adamw(llama), lambda: (torch.randint(words, (texts, length)), labels(texts * length, words))
        case "resnet18" | "predict":
            batch = 16 if name == "resnet18" else 1
            return *momentum(resnet(Residual, 64, [2, 2, 2, 2])), lambda: (pictures(batch, 3, 224), labels(batch, 1000))
        case "resnet50" | "resnet50-full":
            batch = 8 if name == "resnet50" else 256
            return *momentum(resnet(Bottleneck, 256, [3, 4, 6, 3])), lambda: (pictures(batch, 3, 224), labels(batch, 1000))
        case "efficient":
            return *momentum(efficient()), lambda: (pictures(16, 3, 160), labels(16))
        case "table":
            table = Table(1_000_000)
            return table, torch.optim.SGD(table.parameters(), 0.01), lambda: (torch.randint(1_000_000, (256, 32)), labels(256))
    return torch_small.workload(name)
