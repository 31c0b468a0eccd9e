//! The tokenizer in a GGUF file, as `transformers` would have saved it.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value as Json, json};

use super::Gguf;
use crate::Result;
use crate::data::file::about;
use crate::error::{bail, ensure};

/// The types of token that are found in a text before it is cut up.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// The `tokenizer.json` and the `tokenizer_config.json` of the file's model.
pub(crate) fn tokenizer_files(path: &Path) -> Result<[Json; 2]> {
    let metadata = Gguf::open(path)?.metadata;
    let get = |key: &str| &metadata[format!("tokenizer.ggml.{key}")];
    about(path, || {
        let Some(tokens) =
            get("tokens").as_array().and_then(|all| all.iter().map(Json::as_str).collect::<Option<Vec<_>>>())
        else {
            bail!(Format, "it has no tokenizer: open that of the original model")
        };
        let role =
            |role: &str| get(&format!("{role}_token_id")).as_u64().and_then(|id| Some((id, *tokens.get(id as usize)?)));
        let (mut tokenizer, adds_start) = match get("model").as_str().unwrap_or_default() {
            "gpt2" => {
                let splitting = get("pre").as_str().unwrap_or("gpt-2");
                (of_bytes(splitting, get("merges"))?, splitting.starts_with("llama"))
            }
            "llama" => (of_pieces(&tokens, get("scores"), get("add_space_prefix") != false), true),
            other => {
                bail!(Format, "its kind of tokenizer, `{other}`, is not implemented: open that of the original model")
            }
        };
        tokenizer["version"] = json!("1.0");
        tokenizer["model"]["vocab"] =
            Map::from_iter(tokens.iter().enumerate().rev().map(|(id, &token)| (token.to_owned(), json!(id)))).into();
        let kinds = get("token_type").as_array().into_iter().flatten().map(Json::as_i64);
        let added = tokens
            .iter()
            .enumerate()
            .zip(kinds)
            .filter(|(_, kind)| matches!(kind, Some(UNKNOWN | CONTROL | USER_DEFINED)));
        tokenizer["added_tokens"] = added
            .map(|((id, text), kind)| json!({ "id": id, "content": text, "special": kind != Some(USER_DEFINED), "single_word": false, "lstrip": false, "rstrip": false, "normalized": false }))
            .collect();
        let start = role("bos").filter(|_| get("add_bos_token").as_bool().unwrap_or(adds_start));
        tokenizer["post_processor"] = framing([start, role("eos").filter(|_| get("add_eos_token") == true)]);

        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": metadata["tokenizer.chat_template"] });
        for (own, key) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
        {
            role(own).into_iter().for_each(|(_, text)| config[key] = json!(text));
        }
        Ok([tokenizer, config])
    })
}

/// Merges bytes, as GPT-2 does, within the words that `splitting` finds.
fn of_bytes(splitting: &str, merges: &Json) -> Result<Json> {
    ensure!(merges.is_array(), Format, "its tokenizer has no merges: open that of the original model");
    let bytes = |splits: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
    let words = |number: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!([{ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }, bytes(false)])
    };
    let steps = match splitting {
        "gpt-2" => json!([bytes(true)]),
        "smollm" => json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]),
        "llama3" | "llama-v3" | "llama-bpe" => words(r"\p{N}{1,3}"),
        "qwen2" | "deepseek-r1-qwen" => words(r"\p{N}"),
        _ => bail!(
            Format,
            "its way to split texts, `{splitting}`, is not implemented: open the tokenizer of the original model"
        ),
    };
    Ok(json!({
        "normalizer": splitting.contains("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "type": "BPE", "merges": merges, "ignore_merges": splitting.starts_with("llama") },
    }))
}

/// Merges characters as SentencePiece does: first the two neighbours that make the token with the highest score.
fn of_pieces(tokens: &[&str], scores: &Json, starts_with_space: bool) -> Json {
    /// No trained piece is longer, and the search below takes the square of the length.
    const LONGEST: usize = 256;
    let ids = HashMap::<&str, usize>::from_iter(tokens.iter().enumerate().map(|(id, &token)| (token, id)));
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate().filter(|(_, token)| token.len() <= LONGEST) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let known = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
        merges.extend(known.map(|pair| (scores[id].as_f64().unwrap_or(0.0), pair)));
    }
    merges.sort_by(|left, right| right.0.total_cmp(&left.0));
    let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let prepend = starts_with_space.then(|| json!({ "type": "Prepend", "prepend": "▁" }));
    let strip = starts_with_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    let decoders =
        [replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })].into_iter().chain(strip);
    json!({
        "normalizer": { "type": "Sequence", "normalizers": Vec::from_iter(prepend.into_iter().chain([replace(" ", "▁")])) },
        "decoder": { "type": "Sequence", "decoders": Vec::from_iter(decoders) },
        "model": {
            "type": "BPE", "merges": Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)), "byte_fallback": true, "fuse_unk": true,
            "unk_token": ids.contains_key("<unk>").then_some("<unk>"),
        },
    })
}

/// Puts these tokens, each with its id, before and after each text.
fn framing(tokens: [Option<(u64, &str)>; 2]) -> Json {
    let framed = |text: &str, segment: u8| {
        let [start, end] =
            tokens.map(|token| token.map(|(_, own)| json!({ "SpecialToken": { "id": own, "type_id": segment } })));
        start.into_iter().chain([json!({ "Sequence": { "id": text, "type_id": segment } })]).chain(end)
    };
    let special = tokens
        .into_iter()
        .flatten()
        .map(|(id, own)| (own.to_owned(), json!({ "id": own, "ids": [id], "tokens": [own] })));
    json!({
        "type": "TemplateProcessing", "single": Vec::from_iter(framed("A", 0)),
        "pair": Vec::from_iter(framed("A", 0).chain(framed("B", 1))), "special_tokens": Map::from_iter(special),
    })
}
