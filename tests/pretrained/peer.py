"""PyTorch's side of `.ci/pretrained`.

`peer.py expect FOLDER` writes inputs and the results that the tests beside it must match.
`peer.py verify FOLDER` loads what the examples then saved there, with the programs that users have.
"""

import csv
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import families
import gguf
import numpy as np
import peft
import pyarrow as pa
import sentencepiece
import timm
import tokenizers
import torch
from PIL import Image
from pyarrow import parquet
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.optim import Lion
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

GPT2 = "distilbert/distilgpt2"
RESNET = "resnet18.a1_in1k"
ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
import to_gguf


def three_losses(loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> np.ndarray:
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return np.array(losses)


def finish(writer: gguf.GGUFWriter) -> str:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return str(writer.path)


def expect_pieces(folder: Path, text: str) -> dict[str, object]:
    """A tokenizer of Llama 2's kind."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(input=ROOT / "LICENSE-APACHE", model_prefix=folder / "pieces", vocab_size=900, minloglevel=2, **settings)
    model, writer = sentencepiece.SentencePieceProcessor(str(folder / "pieces.model")), gguf.GGUFWriter(folder / "pieces.gguf", "llama")
    ids = range(model.vocab_size())
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(own) for own in ids])
    writer.add_token_scores([model.get_score(own) for own in ids])
    writer.add_token_types([2 if model.is_unknown(own) else 3 if model.is_control(own) else 6 if model.is_byte(own) else 1 for own in ids])
    writer.add_bos_token_id(model.bos_id())
    tokens = model.encode(text, add_bos=True)
    return {"folder": finish(writer), "text": text, "tokens": tokens, "cut": tokens[:9], "decoded": model.decode(tokens), "chat": None}


def expect_tokenizers(folder: Path) -> None:
    pieces = [" ", "  ", "\n", "\t", "'s", "'ll", "'", "I", "word", "12", "é", "日本", "कि", "🙂", "²", "\u00a0", "!", "<|endoftext|>", "<new>"]
    licence = (ROOT / "LICENSE-APACHE").read_text("utf-8")
    (folder / "prose.txt").write_text(" ".join(licence.split()), "utf-8")
    text = licence + "".join(random.Random(0).choices(pieces, k=3000)) + "a" * 999
    turns = [("user", "Hello {{ 1 }}"), ("assistant", "Hi."), ("user", "Who are you?")]
    cases = []
    for name in [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"]:
        tokenizer, saved = AutoTokenizer.from_pretrained(name), folder / "tokenizers" / name
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(saved)
        tokens, cut = (tokenizer(text, truncation=most is not None, max_length=most)["input_ids"] for most in [None, 9])
        decoded = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        messages = [{"role": role, "content": content} for role, content in turns]
        chat = tokenizer.chat_template and tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        cases.append({"folder": str(saved), "text": text, "tokens": tokens, "cut": cut, "decoded": decoded, "chat": chat})
        if splitting := {GPT2: "gpt-2", "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm"}.get(name):
            writer = gguf.GGUFWriter(saved / "model.gguf", "llama")
            to_gguf.write_tokenizer(writer, tokenizer, len(tokenizer), splitting)
            # `transformers` leaves out the step in which SmolLM2's published tokenizer splits digits.
            published = tokenizers.Tokenizer.from_pretrained(name)
            published.add_tokens(["<new>"])
            cases.append(cases[-1] | {"folder": finish(writer), "tokens": published.encode(text).ids})
    cases.append(expect_pieces(folder, text))
    (folder / "tokenizers.json").write_text(json.dumps(cases), "utf-8")


def expect_pickles(folder: Path) -> dict[str, np.ndarray]:
    model = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(8, 2, batch_first=True)})
    torch.nn.init.normal_(model["attention"].in_proj_bias)
    x, optimizer = torch.randn(2, 3, 8), torch.optim.Adam(model.parameters())
    model["attention"](x, x, x)[0].sum().backward()
    optimizer.step()
    view = torch.arange(40.0).view(5, 8).t()[1::2, 1:4]
    checkpoint = {"epoch": 3, "best": np.float64(0.5), "model": model.state_dict(), "optimizer": optimizer.state_dict(), "extra": {"view": view}}
    torch.save(checkpoint, folder / "nested.pt")
    torch.save(checkpoint, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save(checkpoint, folder / "protocol4.bin", pickle_protocol=4)
    torch.save(model, folder / "module.pt")
    return {"view": view.contiguous().numpy(), "unattended": x.numpy(), "attended": model["attention"](x, x, x)[0].detach().numpy()}


def expect_optimizers() -> dict[str, np.ndarray]:
    start = torch.randn(24)

    def moved(rows: int, make: Callable[[list[torch.Tensor]], torch.optim.Optimizer]) -> np.ndarray:
        weight = start.view(rows, -1).clone().requires_grad_()
        three_losses(lambda: weight.sin().sum(0).square().sum(), make([weight]))
        return weight.detach().numpy()

    muon = {name: moved(rows, lambda own: torch.optim.Muon(own, 0.02)) for name, rows in [("muon_tall", 6), ("muon_wide", 4)]}
    return muon | {"start": start.numpy(), "lion": moved(4, lambda own: Lion(own, 0.02, weight_decay=0.1))}


def write_records(folder: Path) -> None:
    columns = {"text": ["één", None, "two\nlines", "3"], "label": [10, 2, 2, 10], "messages": [[{"role": "user", "content": "Hi"}]] * 4}
    for compression in ["snappy", "zstd", "gzip", "none"]:
        parquet.write_table(pa.table(columns), folder / f"{compression}.parquet", compression=compression, row_group_size=3)
    things = {"food": ["soup", "bread", "an apple", "rice", "cheese", "cake"], "animal": ["a dog", "the cat", "a horse", "birds", "a lion", "mice"]}
    forms = ["I saw {}.", "Look, {}!", "We talked about {} all day", "{}", 'She said "{}"']
    rows = [(form.format(thing), label) for label, own in things.items() for thing in own for form in forms]
    with (folder / "things.csv").open("w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table, delimiter=";").writerows([("text", "label"), *rows])
    chats = [{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": label}]} for text, label in rows]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats), "utf-8")


def standardised(images: torch.Tensor) -> torch.Tensor:
    return (images - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def expect_resnet() -> dict[str, np.ndarray]:
    images = torch.nn.functional.interpolate(torch.rand(4, 3, 14, 14), size=224, mode="bilinear")
    x, labels = standardised(images), torch.tensor([1, 10, 100, 999])

    def losses(scope: str, batch_statistics: bool, rate: float) -> np.ndarray:
        model = timm.create_model(RESNET, pretrained=True).train(batch_statistics)
        optimizer = torch.optim.SGD(model.get_submodule(scope).parameters(), rate)
        return three_losses(lambda: cross_entropy(model(x), labels), optimizer)

    return {
        "resnet_images": images.numpy(),
        "resnet_logits": timm.create_model(RESNET, pretrained=True).eval()(x).detach().numpy(),
        "resnet_head": losses("fc", False, 1e-2),
        "resnet_weights": losses("", False, 1e-4),
        # Each step lowers the loss by 0.03. From a rate of 1e-5 on, PyTorch's own f32 and f64 differ by over 1e-3.
        "resnet_all": losses("", True, 1e-6),
    }


def expect_files(folder: Path) -> dict[str, np.ndarray]:
    values = np.arange(-5, 19).reshape(2, 3, 4)
    np.save(folder / "little.npy", values)
    np.save(folder / "big-fortran.npy", np.asfortranarray(values.astype(">f8")))
    np.save(folder / "half.npy", values.astype("f2"))

    generator = np.random.default_rng(0)
    picture = Image.fromarray(generator.integers(0, 256, (50, 90, 3), dtype=np.uint8))
    picture.save(folder / "picture.png")
    picture.resize((431, 302), Image.Resampling.BICUBIC).save(folder / "photo.png")
    scaled = np.asarray(picture.crop((20, 0, 70, 50)).resize((20, 20), Image.Resampling.BICUBIC)).transpose(2, 0, 1) / 255
    for name, axis in [("across", 0), ("down", 1)]:
        (folder / "stripes" / name).mkdir(parents=True)
        for index in range(20):
            stripes = np.indices(generator.integers(60, 120, 2))[axis] // generator.integers(3, 9) % 2 * 255
            mode, suffix = [("RGB", "JPG"), ("L", "png"), ("RGBA", "png"), ("CMYK", "jpeg")][index % 4]
            Image.fromarray(stripes.astype(np.uint8)).convert(mode).save(folder / "stripes" / name / f"{index}.{suffix}")
    return {"picture": scaled}


def last_number(path: Path) -> float:
    return float(path.read_text("utf-8").split()[-1])


def verify_language_models(folder: Path) -> None:
    """Computes the example's validation loss again, from the saved folder alone."""
    model, report = AutoModelForCausalLM.from_pretrained(folder / "gpt2", output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(folder / "gpt2")
    ids = torch.tensor(tokenizer((folder / "prose.txt").read_text("utf-8"))["input_ids"])
    trained, held_out = (part.unfold(0, 33, 32) for part in ids.tensor_split([len(ids) - len(ids) // 10]))
    assert len(held_out) <= 16, "the example validates on only some of so many windows"

    @torch.no_grad()
    def loss(network: torch.nn.Module, windows: torch.Tensor) -> float:
        return cross_entropy(network.eval()(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()).item()

    # Four steps show that it learns its text, but are too few to say anything about text that it has not seen.
    before, after = loss(AutoModelForCausalLM.from_pretrained(GPT2), trained[::3]), loss(model, trained[::3])
    print(f"transformers loads the fine-tuned GPT-2: the loss on its text went from {before:.4f} to {after:.4f}")
    assert after < before - 0.05 and abs(loss(model, held_out) - last_number(folder / "gpt2.txt")) < 1e-3

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "chat", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(adapted.peft_config["default"].base_model_name_or_path)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "I saw soup."}], add_generation_prompt=True, return_tensors="pt")
    answer = adapted.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :].tolist()
    line = json.loads((folder / "answer.txt").read_text("utf-8").splitlines()[-1])
    print(f"PEFT loads the adapters, and both answer {line['text']!r}")
    assert [token for token in answer if token != tokenizer.eos_token_id] == line["tokens"] and line["tokens_per_second"] > 0


def verify_classifier(folder: Path) -> None:
    answers = pipeline("text-classification", str(folder / "classifier"))(["I saw cheese.", "Look, a horse!"])
    print(f"transformers loads the classifier: {answers}")
    assert [answer["label"] for answer in answers] == ["food", "animal"] and last_number(folder / "classifier.txt") >= 0.9


def verify_resnet(folder: Path) -> None:
    model = timm.create_model(f"local-dir:{folder / 'resnet'}", pretrained=True).eval()
    published = timm.create_model(RESNET, pretrained=True)
    weights = {name: value for name, value in published.state_dict().items() if "num_batches_tracked" not in name}
    assert all(torch.equal(model.state_dict()[name], value) for name, value in weights.items() if not name.startswith("fc."))
    files = sorted(folder.glob("stripes/*/*"))
    images = torch.tensor(np.stack([Image.open(file).convert("RGB").resize((64, 64)) for file in files])).permute(0, 3, 1, 2)
    names = json.loads((folder / "resnet/config.json").read_text("utf-8"))["label_names"]
    guesses = model(standardised(images / 255)).argmax(1)
    right = sum(names[guess] == file.parent.name for guess, file in zip(guesses, files))
    print(f"timm loads the fine-tuned ResNet: {right} of {len(files)} pictures are right")
    assert right >= 0.9 * len(files) and last_number(folder / "resnet.txt") >= 0.85

    index = json.loads((folder / "resnet-shards/model.safetensors.index.json").read_text("utf-8"))["weight_map"]
    shards = {name: value for file in set(index.values()) for name, value in load_file(folder / "resnet-shards" / file).items()}
    assert all(torch.equal(shards[name], value.bfloat16()) for name, value in weights.items())
    published.load_state_dict(shards)


def verify_logs(folder: Path) -> None:
    events = EventAccumulator(str(folder)).Reload()
    read = sorted((tag, event.step, event.value) for tag in events.Tags()["scalars"] for event in events.Scalars(tag))
    with (folder / "metrics.csv").open() as table:
        rows = sorted((row["name"], int(row["step"]), float(np.float32(row["value"]))) for row in csv.DictReader(table))
    print(f"TensorBoard reads {len(read)} points")
    assert read == rows and "validation/accuracy" in events.Tags()["scalars"]
    assert len(ElementTree.parse(folder / "loss.svg").findall("{http://www.w3.org/2000/svg}polyline")) == 2


def main(command: str, folder: Path) -> None:
    torch.manual_seed(0)
    if command == "expect":
        expect_tokenizers(folder)
        write_records(folder)
        np.savez_compressed(folder / "expected.npz", allow_pickle=False, **expect_resnet(), **expect_files(folder), **expect_pickles(folder), **expect_optimizers())
        families.expect(folder)
    else:
        families.verify(folder)
        verify_language_models(folder)
        verify_classifier(folder)
        verify_resnet(folder)
        verify_logs(folder / "logs")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
