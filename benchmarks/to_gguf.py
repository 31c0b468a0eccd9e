"""Writes a Llama, Qwen or GPT-2 of `transformers` as a GGUF file: `to_gguf.py MODEL FILE TYPE SPLITTING`."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, count: int, splitting: str) -> None:
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    kinds = {number: gguf.TokenType.CONTROL if own.special else gguf.TokenType.USER_DEFINED for number, own in tokenizer.added_tokens_decoder.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(count)])
    writer.add_token_types([kinds.get(number, gguf.TokenType.NORMAL) for number in range(count)])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def write_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(depth)
    writer.add_value_length(depth)
    writer.add_rope_dimension_count(depth)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write(model: Any, tokenizer: Any, path: Path, kind: str, splitting: str) -> None:
    """The matrices get the type `kind`, such as `F16` or `Q8_0`. `splitting` is llama.cpp's name for how the tokenizer finds words."""
    config, writer = model.config, gguf.GGUFWriter(path, model.config.model_type)
    write_settings(writer, config)
    if tokenizer is not None:
        write_tokenizer(writer, tokenizer, config.vocab_size, splitting)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for own, weight in model.named_parameters():
        name, values = names.get_name(own, try_suffixes=(".weight", ".bias")), weight.detach().float().numpy()
        assert name is not None, own
        if config.model_type == "gpt2" and name.startswith("blk."):
            values = values.T
        if config.model_type == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(model: str, path: str, kind: str, splitting: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    write(AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model), Path(path), kind, splitting)


if __name__ == "__main__":
    convert(*sys.argv[1:])
