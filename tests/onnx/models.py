"""Exports common architectures with both of PyTorch's exporters, in the layout of ONNX's own tests.

    python tests/onnx/models.py FOLDER [NAME..]

Each folder gets `model.onnx`, and two sets of data with other batch sizes and lengths, whose outputs are ONNX Runtime's.
"""

import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

Inputs = dict[str, torch.Tensor]
Recipe = tuple[nn.Module, Callable[[int, int], Inputs], dict[int, str]]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())

        self.down, self.middle, self.bottom = block(3, 8), block(8, 16), block(16, 16)
        self.spread, self.up, self.last = nn.ConvTranspose2d(16, 8, 2, stride=2), block(32, 16), block(16, 8)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Conv2d(8, 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first = self.down(x)
        second = self.middle(nn.functional.max_pool2d(first, 2))
        bottom = self.bottom(nn.functional.avg_pool2d(second, 2))
        bottom = nn.functional.interpolate(bottom, scale_factor=2.0, mode="bilinear", align_corners=True)
        up = self.spread(self.up(torch.cat([bottom, second], 1)))
        return self.head(self.norm(self.last(torch.cat([up, first], 1))))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, 12)
        self.lstm = nn.LSTM(12, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 5)

    def forward(self, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states, (last, _) = self.lstm(self.embedding(input_ids))
        return self.head(states), last[-1]


class Encoder(nn.Module):
    """PyTorch's own attention, which puts the batch second and merges it with other axes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, 32), nn.Linear(32, 5)
        self.layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0))


class Text(nn.Module):
    """A model of `transformers` that takes its inputs by position, and gives one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def pictures(model: nn.Module, side: int) -> Recipe:
    return model, lambda batch, _: {"x": torch.randn(batch, 3, side, side)}, {0: "batch"}


def tokens(batch: int, length: int) -> Inputs:
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[0] = length
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": (torch.arange(length) < lengths).long()}


def text(kind: type, config: type, attention: str = "sdpa", **settings: int) -> Recipe:
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    made = config(
        **sizes, **settings, max_position_embeddings=64, use_cache=False, initializer_range=0.2, attn_implementation=attention
    )
    return Text(kind(made)), tokens, {0: "batch", 1: "length"}


RECIPES: dict[str, Callable[[], Recipe]] = {
    "resnet": lambda: pictures(timm.create_model("resnet18", zero_init_last=False), 64),
    "mobilenet": lambda: pictures(timm.create_model("mobilenetv3_small_100"), 64),
    "efficientnet": lambda: pictures(timm.create_model("efficientnet_b0"), 64),
    "tf_efficientnet": lambda: pictures(timm.create_model("tf_efficientnet_lite0"), 64),
    "convnext": lambda: pictures(timm.create_model("convnextv2_atto", ls_init_value=0.5), 64),
    "vit": lambda: pictures(timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2), 64),
    "swin": lambda: pictures(timm.create_model("swin_tiny_patch4_window7_224", img_size=56, depths=(2, 2), num_heads=(3, 6)), 56),
    "unet": lambda: (
        UNet(),
        lambda batch, length: {"x": torch.randn(batch, 3, 4 * length, 4 * length + 8)},
        {0: "batch", 2: "height", 3: "width"},
    ),
    "bert": lambda: text(transformers.BertModel, transformers.BertConfig, intermediate_size=48),
    "bert_eager": lambda: text(transformers.BertModel, transformers.BertConfig, "eager", intermediate_size=48),
    "gpt2": lambda: text(transformers.GPT2LMHeadModel, transformers.GPT2Config),
    "llama": lambda: text(transformers.LlamaForCausalLM, transformers.LlamaConfig, intermediate_size=48, num_key_value_heads=2),
    "t5": lambda: (
        Text(
            transformers.T5EncoderModel(
                transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
            )
        ),
        tokens,
        {0: "batch", 1: "length"},
    ),
    "encoder": lambda: (Encoder(), tokens, {0: "batch", 1: "length"}),
    "lstm": lambda: (Tagger(), lambda *sizes: {"input_ids": tokens(*sizes)["input_ids"]}, {0: "batch", 1: "length"}),
}


def stir(model: nn.Module, inputs: Inputs) -> nn.Module:
    """Gives norms and biases values of their own. Fresh ones are all 0 or 1, which exporters merge and which hide mistakes."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.1 * torch.randn_like(weight))
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
        model.train()(*inputs.values())
    return model.eval()


def export(model: nn.Module, inputs: Inputs, variable: dict[int, str], path: Path, opset: int | None) -> None:
    """Uses the older exporter for an `opset`, and otherwise the newer one."""
    options: dict[str, object] = {"dynamic_axes": {name: variable for name in inputs}, "opset_version": opset}
    if opset is None:
        options = {"dynamic_shapes": tuple(variable for _ in inputs), "verbose": False}
    torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamo=opset is None, **options)
    # The exporters note the source file of each node.
    saved = onnx.load(path, load_external_data=False)
    for part in [saved.graph, *saved.graph.node, *saved.graph.value_info]:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    path.write_bytes(saved.SerializeToString())


def write_data(folder: Path, feeds: list[Inputs]) -> None:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for index, feed in enumerate(feeds):
        data = folder / f"test_data_set_{index}"
        data.mkdir(exist_ok=True)
        arrays = {own.name: np.asarray(feed[own.name]) for own in session.get_inputs()}
        for kind, tensors in [("input", arrays.values()), ("output", session.run(None, arrays))]:
            for position, array in enumerate(tensors):
                onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{kind}_{position}.pb")


def published(folder: Path) -> None:
    """A model as its publisher exported it, with opset 11."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "model.onnx")
    write_data(folder, [{**tokens(*sizes), "token_type_ids": torch.randint(2, sizes)} for sizes in [(3, 11), (1, 5)]])


def exported(root: Path, name: str) -> None:
    model, draw, variable = RECIPES[name]()
    model = stir(model, draw(8, 7))
    # Before opset 17, a layer norm is written as its parts.
    opset = 14 if name.endswith("eager") else 17
    # PyTorch's newer exporter fails on T5, and its older one builds the length into its own attention.
    for exporter in {"t5": ["script"], "encoder": ["dynamo"]}.get(name, ["script", "dynamo"]):
        folder = root / f"{name}_{exporter}"
        folder.mkdir(parents=True, exist_ok=True)
        export(model, draw(2, 7), variable, folder / "model.onnx", opset if exporter == "script" else None)
        write_data(folder, [draw(3, 11), draw(1, 5)])


def main() -> None:
    warnings.simplefilter("ignore")
    for name in sys.argv[2:] or [*RECIPES, "minilm"]:
        torch.manual_seed(0)
        if name == "minilm":
            published(Path(sys.argv[1]) / name)
        else:
            exported(Path(sys.argv[1]), name)


if __name__ == "__main__":
    main()
