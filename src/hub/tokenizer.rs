//! Text to tokens and back.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value as Json, json};
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Encoding, Inputs, TruncationParams};

use super::chat::{self, Message};
use crate::checkpoint::{gguf, json};
use crate::data::file::{Bytes, about};
use crate::data::{PaddedBatch, read_text};
use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

/// A model's tokenizer, with its added tokens and its chat template. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    folder: PathBuf,
    /// The texts of the tokens that have a role, such as `eos_token`.
    special: BTreeMap<String, String>,
    template: Option<String>,
    longest: Option<usize>,
}

/// Turns tokens into text as they come. A character may take several tokens, and is held back until it is whole.
pub struct Pieces(DecodeStream);

fn failure(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Format, format!("the tokenizer has failed ({cause}): check its files and the text"))
}

fn ids(encoding: &Encoding) -> Vec<i64> {
    encoding.ids().iter().map(|&id| id.into()).collect()
}

fn narrowed(tokens: &[i64]) -> Result<Vec<u32>> {
    tokens
        .iter()
        .map(|&token| u32::try_from(token).or_else(|_| bail!(Index, "{token} is no token: leave it out")))
        .collect()
}

impl Tokenizer {
    /// The tokenizer in a model's folder: its `tokenizer.json` or a BERT's `vocab.txt`, and the settings beside that. It also
    /// opens the one in a GGUF file.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, path) = (folder.as_ref(), folder.as_ref().join("tokenizer.json"));
        if folder.is_file() {
            let [description, config] = gguf::tokenizer_files(folder)?;
            return Self::of(folder, folder, description, &config);
        }
        let config = json::read_if_there(&folder.join("tokenizer_config.json"))?;
        let description = match (path.exists(), folder.join("vocab.txt")) {
            (true, _) => exact_text(&path).and_then(|text| about(&path, || json::parse(&text)))?,
            (false, words) if words.exists() => word_pieces(&exact_text(&words)?, &config),
            _ => bail!(
                Io,
                "{}: there is no such file: have `transformers` save the tokenizer, which writes one",
                path.display()
            ),
        };
        Self::of(folder, &path, description, &config)
    }

    /// `path` is the file that the `description` is from.
    fn of(folder: &Path, path: &Path, mut description: Json, config: &Json) -> Result<Self> {
        add_tokens(&mut description, config);
        let inner =
            about(path, || Error::catching(|| tokenizers::from_str(&description.to_string()).map_err(failure)))?;

        let roles = json::read_if_there(&folder.join("special_tokens_map.json"))?;
        let named = [&roles, config]
            .into_iter()
            .filter_map(Json::as_object)
            .flatten()
            .filter(|(key, _)| key.ends_with("_token"));
        let special = named
            .filter_map(|(key, token)| Some((key.clone(), token.as_str().or(token["content"].as_str())?.to_owned())));
        let listed = config["chat_template"].as_array().into_iter().flatten().find(|own| own["name"] == "default");
        let template = match folder.join("chat_template.jinja") {
            file if file.exists() => Some(read_text(file)?),
            _ => listed.map_or(&config["chat_template"], |own| &own["template"]).as_str().map(str::to_owned),
        };
        Ok(Self { inner, folder: folder.to_owned(), special: special.collect(), template, longest: None })
    }

    /// Cuts the end off each text that it encodes, so that it has at most this many tokens. The special ones stay.
    #[must_use]
    pub fn truncate(self, tokens: usize) -> Self {
        Self { longest: Some(tokens), ..self }
    }

    fn run(&self, inputs: impl Into<Inputs>, adds_special: bool) -> Result<Vec<Encoding>> {
        let options = EncodeOptions::default().with_add_special_tokens(adds_special).without_padding();
        let options = match self.longest {
            Some(longest) => {
                let mut truncation = TruncationParams::default();
                truncation.max_length = longest;
                options.with_truncation(truncation)
            }
            None => options.without_truncation(),
        };
        self.inner.encode(inputs, &options).wait().map_err(failure)
    }

    /// The tokens of `text`, with those that the model expects around a text, such as BERT's `[CLS]` and `[SEP]`.
    pub fn encode(&self, text: &str) -> Result<Vec<i64>> {
        Ok(ids(&self.run(text, true)?[0]))
    }

    /// The tokens of two texts as one, and for each whether it belongs to the first or to the second: its segment.
    pub fn encode_pair(&self, first: &str, second: &str) -> Result<(Vec<i64>, Vec<i64>)> {
        let encoding = &self.run((first, second), true)?[0];
        Ok((
            ids(encoding),
            encoding.type_ids().map_or(vec![0; encoding.len()], |ids| ids.iter().map(|&id| id.into()).collect()),
        ))
    }

    /// The tokens of several texts, padded at their ends to one length.
    pub fn encode_batch(&self, texts: &[impl AsRef<str>]) -> Result<PaddedBatch> {
        let sequences = texts.iter().map(|text| self.encode(text.as_ref())).collect::<Result<Vec<_>>>()?;
        let named = ["[PAD]", "<pad>"].into_iter().find_map(|text| self.token(text));
        Ok(PaddedBatch::of(&sequences, self.role("pad_token").or(named).or(self.end_token()).unwrap_or(0), 1))
    }

    /// The tokens of a conversation in the model's own form, up to where its answer starts.
    pub fn chat(&self, messages: &[Message]) -> Result<Vec<i64>> {
        Ok(ids(&self.run(self.chat_text(messages, true)?, false)?[0]))
    }

    /// The tokens of a whole conversation, to train on.
    pub fn encode_conversation(&self, messages: &[Message]) -> Result<Vec<i64>> {
        Ok(ids(&self.run(self.chat_text(messages, false)?, false)?[0]))
    }

    /// What the chat template makes of a conversation, with the start of an answer if it `wants_answer`.
    pub fn chat_text(&self, messages: &[Message], wants_answer: bool) -> Result<String> {
        about(&self.folder, || {
            let Some(template) = &self.template else {
                bail!(
                    Setting,
                    "this model has no chat template: give it plain text, or choose one that follows instructions"
                )
            };
            ensure!(!messages.is_empty(), Feed, "the conversation is empty: give at least one message");
            chat::render(template, &self.special, messages, wants_answer)
        })
    }

    /// The text of these tokens, without the special ones.
    pub fn decode(&self, tokens: &[i64]) -> Result<String> {
        self.inner.decode(&narrowed(tokens)?, &DecodeOptions::default().with_skip_special_tokens(true)).map_err(failure)
    }

    /// Decodes the tokens that follow `prompt`, one at a time.
    pub fn pieces(&self, prompt: &[i64]) -> Result<Pieces> {
        Ok(Pieces(self.inner.decode_stream(narrowed(prompt)?, DecodeOptions::default().with_skip_special_tokens(true))))
    }

    /// The token that has exactly this text.
    pub fn token(&self, text: &str) -> Option<i64> {
        self.inner.token_to_id(text).map(i64::from)
    }

    /// The token that ends a text, if the tokenizer's settings name one.
    pub fn end_token(&self) -> Option<i64> {
        self.role("eos_token").or_else(|| ["<|endoftext|>", "</s>"].into_iter().find_map(|text| self.token(text)))
    }

    fn role(&self, role: &str) -> Option<i64> {
        self.token(self.special.get(role)?)
    }
}

impl Pieces {
    /// The text that this token adds, which may be empty.
    pub fn add(&mut self, token: i64) -> Result<String> {
        Ok(self.0.step(&narrowed(&[token])?).map_err(failure)?.unwrap_or_default())
    }
}

/// A vocabulary tells apart what `read_text` would make the same, such as composed and decomposed accents.
fn exact_text(path: &Path) -> Result<String> {
    about(path, || {
        String::from_utf8(Bytes::open(path)?.into_vec()?)
            .or_else(|_| bail!(Format, "it is not UTF-8: download it again"))
    })
}

/// Adds the tokens that only the settings have.
fn add_tokens(description: &mut Json, config: &Json) {
    let Some(known) = description.get_mut("added_tokens").and_then(Json::as_array_mut) else { return };
    let added = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let added =
        BTreeMap::from_iter(added.filter_map(|(id, token)| Some((id.parse::<u32>().ok()?, token.as_object()?))));
    let taken = std::collections::HashSet::<u64>::from_iter(known.iter().filter_map(|token| token["id"].as_u64()));
    for (id, token) in added.into_iter().filter(|(id, _)| !taken.contains(&u64::from(*id))) {
        known.push(Map::from_iter(token.clone().into_iter().chain([("id".to_owned(), json!(id))])).into());
    }
}

/// The `tokenizer.json` of a BERT that has only the list of its `words`.
fn word_pieces(words: &str, config: &Json) -> Json {
    let vocabulary = Map::from_iter(
        words.trim_start_matches('\u{feff}').lines().enumerate().map(|(id, word)| (word.to_owned(), json!(id))),
    );
    let added = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].into_iter().filter_map(|text| {
        let id = vocabulary.get(text)?;
        Some(json!({ "id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false }))
    });
    json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(added),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
            "strip_accents": config["strip_accents"], "lowercase": config["do_lower_case"] != false,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", vocabulary.get("[CLS]")], "sep": ["[SEP]", vocabulary.get("[SEP]")] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": { "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": vocabulary },
    })
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("folder", &self.folder).finish_non_exhaustive()
    }
}

impl fmt::Debug for Pieces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pieces").finish_non_exhaustive()
    }
}
