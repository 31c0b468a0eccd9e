//! A language model in a GGUF file, as `transformers` would have saved it.

use std::path::Path;

use serde_json::{Value as Json, json};

use super::Gguf;
use crate::Result;
use crate::checkpoint::WeightFile;
use crate::checkpoint::shards::Shard;
use crate::data::file::about;
use crate::error::{bail, ensure};

/// The layers of a file, and their names in `transformers`. `#` stands for the number of a block.
type Names = &'static [(&'static str, &'static str)];

const LLAMA: Names = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "model.layers.#.input_layernorm"),
    ("attn_q", "model.layers.#.self_attn.q_proj"),
    ("attn_k", "model.layers.#.self_attn.k_proj"),
    ("attn_v", "model.layers.#.self_attn.v_proj"),
    ("attn_output", "model.layers.#.self_attn.o_proj"),
    ("attn_q_norm", "model.layers.#.self_attn.q_norm"),
    ("attn_k_norm", "model.layers.#.self_attn.k_norm"),
    ("ffn_norm", "model.layers.#.post_attention_layernorm"),
    ("ffn_gate", "model.layers.#.mlp.gate_proj"),
    ("ffn_up", "model.layers.#.mlp.up_proj"),
    ("ffn_down", "model.layers.#.mlp.down_proj"),
];

const GPT2: Names = &[
    ("token_embd", "wte"),
    ("position_embd", "wpe"),
    ("output_norm", "ln_f"),
    ("output", "lm_head"),
    ("attn_norm", "h.#.ln_1"),
    ("attn_qkv", "h.#.attn.c_attn"),
    ("attn_output", "h.#.attn.c_proj"),
    ("ffn_norm", "h.#.ln_2"),
    ("ffn_up", "h.#.mlp.c_fc"),
    ("ffn_down", "h.#.mlp.c_proj"),
];

/// What divides the frequency of each pair of a head's features, from Llama 3.1 on.
const DIVISORS: &str = "rope_freqs.weight";

/// The `config.json` of the model in the file, and its weights.
pub(crate) fn open_model(path: &Path) -> Result<(Json, WeightFile)> {
    let gguf = Gguf::open(path)?;
    let (metadata, mut file) = (gguf.metadata.clone(), WeightFile::of(path.to_owned(), Shard::Gguf(gguf)));
    let divisors = sizes(&file, DIVISORS).map(|_| file.get(DIVISORS)).transpose()?;
    about(path, || {
        let kind = metadata["general.architecture"].as_str().unwrap_or_default();
        let known = "`llama`, `qwen2`, `qwen3` and `gpt2`";
        ensure!(
            ["llama", "qwen2", "qwen3", "gpt2"].contains(&kind),
            Format,
            "the architecture `{kind}` is not implemented, but {known} are: choose one of those"
        );
        ensure!(metadata["general.type"] != "adapter", Format, "it has only adapters: open their model");
        if let Some(entry) = file.entries.iter().find(|entry| file.describe(entry).element().is_none()) {
            bail!(Format, "`{}` is of the {}: take a file such as `Q4_K_M` or `Q8_0`", entry.name, file.describe(entry))
        }
        let model = Model { metadata: &metadata, kind, file: &file };
        let config = model.config(divisors)?;
        // llama.cpp's rotary embedding pairs neighbouring features of a Llama's heads, so it stores their rows in
        // another order.
        for (layer, key) in [(".attn_q.", "num_attention_heads"), (".attn_k.", "num_key_value_heads")]
            .into_iter()
            .filter(|_| kind == "llama")
        {
            let heads = config[key].as_u64().map_or(0, |heads| heads as usize);
            for index in
                Vec::from_iter((0..file.entries.len()).filter(|&index| file.entries[index].name.contains(layer)))
            {
                let (name, sizes) = (&file.entries[index].name, file.describe(&file.entries[index]).sizes);
                let has_pairs = !sizes.contains(&0)
                    && sizes.first().is_some_and(|rows| rows.is_multiple_of(heads.saturating_mul(2)));
                let is_in_rows = sizes.len() == 2
                    || !file.describe(&file.entries[index]).element().is_some_and(crate::ElementType::is_blocks);
                ensure!(
                    has_pairs && is_in_rows,
                    Format,
                    "the file is damaged: `{name}` has the sizes {sizes:?}, which do not make {heads} heads"
                );
                file.entries[index].interleaved = Some(heads);
            }
        }
        file.entries.retain(|entry| entry.name != DIVISORS);
        // `transformers` has the matrices in the blocks of GPT-2 transposed.
        let file = file.transpose(|name| kind == "gpt2" && name.starts_with("blk."));
        Ok((
            config,
            file.rename(|name| renamed(name, if kind == "gpt2" { GPT2 } else { LLAMA }).unwrap_or(name.to_owned())),
        ))
    })
}

fn renamed(name: &str, names: Names) -> Option<String> {
    let (block, rest) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).unwrap_or(("", name));
    let (layer, ending) = rest.split_once('.')?;
    names.iter().find(|(own, _)| *own == layer).map(|(_, other)| format!("{}.{ending}", other.replace('#', block)))
}

fn sizes(file: &WeightFile, name: &str) -> Option<Vec<usize>> {
    file.tensors().find(|(own, _)| *own == name).map(|(_, sizes)| sizes)
}

struct Model<'a> {
    metadata: &'a Json,
    kind: &'a str,
    file: &'a WeightFile,
}

impl Model<'_> {
    fn get(&self, key: &str) -> &Json {
        &self.metadata[format!("{}.{key}", self.kind)]
    }

    fn needed(&self, key: &str) -> Result<&Json> {
        ensure!(
            self.get(key).is_number(),
            Format,
            "it has no number as `{}.{key}`: convert the model again",
            self.kind
        );
        Ok(self.get(key))
    }

    fn config(&self, divisors: Option<Vec<f32>>) -> Result<Json> {
        let Some(&[vocabulary, width]) = sizes(self.file, "token_embd.weight").as_deref() else {
            bail!(Format, "it has no matrix `token_embd.weight`: take a file with the model's weights")
        };
        ensure!(
            self.get("expert_count").as_u64().unwrap_or(0) == 0,
            Format,
            "a mixture of experts is not implemented: choose another model"
        );
        let (heads, layers) = (self.needed("attention.head_count")?, self.needed("block_count")?);
        let (context, hidden) = (self.needed("context_length")?, self.needed("feed_forward_length")?);
        let has = |name: &str| sizes(self.file, name).is_some();
        let mut config = match self.kind {
            "gpt2" => json!({
                "n_embd": width, "n_head": heads, "n_layer": layers, "n_positions": context, "n_inner": hidden,
                "layer_norm_epsilon": self.needed("attention.layer_norm_epsilon")?,
            }),
            _ => {
                let depth = self
                    .get("attention.key_length")
                    .as_u64()
                    .or((width as u64).checked_div(heads.as_u64().unwrap_or(0)));
                let turned = self.get("rope.dimension_count").as_u64();
                ensure!(
                    turned.is_none() || turned == depth,
                    Format,
                    "turning only a part of each head is not implemented: choose another model"
                );
                json!({
                    "hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, "head_dim": depth,
                    "num_key_value_heads": self.needed("attention.head_count_kv").unwrap_or(heads),
                    "max_position_embeddings": context, "intermediate_size": hidden,
                    "rms_norm_eps": self.needed("attention.layer_norm_rms_epsilon")?,
                    "attention_bias": has("blk.0.attn_output.bias"), "mlp_bias": has("blk.0.ffn_up.bias"),
                    "rope_theta": self.get("rope.freq_base").as_f64().unwrap_or(1e4), "rope_scaling": self.rotary(divisors)?,
                })
            }
        };
        let ends = ["eos", "eot", "eom"].map(|role| self.metadata[format!("tokenizer.ggml.{role}_token_id")].as_u64());
        (config["model_type"], config["vocab_size"]) = (json!(self.kind), json!(vocabulary));
        config["tie_word_embeddings"] = json!(!has("output.weight"));
        config["eos_token_id"] = ends.into_iter().flatten().collect();
        Ok(config)
    }

    fn rotary(&self, divisors: Option<Vec<f32>>) -> Result<Json> {
        let (factor, trained) = (self.get("rope.scaling.factor"), self.get("rope.scaling.original_context_length"));
        Ok(
            match (
                self.get("rope.scaling.type").as_str().unwrap_or(if factor.is_null() { "none" } else { "linear" }),
                divisors,
            ) {
                ("none", None) => Json::Null,
                ("none", Some(own)) => {
                    json!({ "rope_type": "longrope", "short_factor": own, "long_factor": own, "factor": 1.0, "attention_factor": 1.0 })
                }
                ("linear", None) => json!({ "rope_type": "linear", "factor": factor }),
                ("yarn", None) => {
                    json!({ "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained })
                }
                (other, _) => {
                    bail!(Format, "its `{other}` scaling of rotary positions is not implemented: choose another model")
                }
            },
        )
    }
}
