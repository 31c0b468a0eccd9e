//! A model as `transformers`, timm or llama.cpp has saved it.

mod family;
mod preprocessing;
mod saving;
mod tasks;

use std::fmt;
use std::path::{Path, PathBuf};

use family::{Family, Network};
use preprocessing::Pictures;
use serde_json::Value as Json;

use super::settings::Settings;
use super::{CONFIG, Gpt2};
use crate::Result;
use crate::checkpoint::{WeightFile, gguf, json};
use crate::data::Framing;
use crate::data::file::about;
use crate::error::{bail, ensure};
use crate::graph::names::is_in_scope;

/// A published model: its configuration, its weights, and the files that say how its inputs are prepared.
///
/// Its methods record it in a graph, and a session's builder [`load`](crate::session::SessionBuilder::load)s its
/// [`weights`](Self::weights). `docs/pretrained.md` is the guide.
#[derive(Clone)]
pub struct Pretrained {
    /// As the user has given it.
    name: String,
    folder: PathBuf,
    config: Json,
    family: Family,
    weights: WeightFile,
    classes: Vec<String>,
}

impl Pretrained {
    /// Opens a folder, a GGUF file or, with the feature `hub`, a model on the Hugging Face hub by its name, which for GGUF is
    /// `owner/model/file.gguf`. `owner/model@revision` names a
    /// branch, a tag or a commit. Its files are downloaded into the cache that Python's libraries use.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let (name, folder) = (model.as_ref().to_string_lossy().into_owned(), locate(model.as_ref())?);
        let ((config, mut family), file) = if folder.is_dir() {
            (configure(&folder)?, WeightFile::open(&folder)?)
        } else {
            let (config, file) = gguf::open_model(&folder)?;
            let family = about(&folder, || Family::read(&Settings::new(&config, true)))?;
            ((config, family), file)
        };
        let weights = family.adopt(file)?;
        let classes = classes(&config, &family, &weights);
        Ok(Self { name, folder, config, family, weights, classes })
    }

    /// The same model without any dropout, so that training draws no random numbers.
    pub fn without_dropout(mut self) -> Result<Self> {
        self.family = Family::read(&Settings::new(&self.config, false))?;
        self.family.adopt(self.weights.clone()).map(|_| self)
    }

    /// The same model as a classifier of these classes. Unless they are its own already, its last layer starts fresh.
    #[must_use]
    pub fn with_classes(mut self, classes: &[impl AsRef<str>]) -> Self {
        let classes = Vec::from_iter(classes.iter().map(|name| name.as_ref().to_owned()));
        if classes != self.classes && !self.family.head.is_empty() {
            self.weights = self.weights.without(self.family.head);
        }
        Self { classes, ..self }
    }

    /// The names of a classifier's classes, in the order of their labels. Any other model has none.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// The [pattern](crate::session::SessionBuilder::freeze) of the layers that a classifier of texts or pictures adds to
    /// the model. A classifier of tokens adds only `classifier`.
    pub fn head(&self) -> &'static str {
        use super::bert::Kind;
        match &self.family.network {
            Network::Bert(bert) if bert.kind == Kind::Distilled => "*classifier",
            Network::Bert(bert) if bert.kind == Kind::Bert && !self.has("pooler.dense.weight") => "classifier*|*pooler",
            _ => self.family.head,
        }
    }

    /// Its weights, with the names that its graphs have. They fit any of those: a head that only the file has is passed
    /// over, and one that only the graph has starts fresh.
    pub fn weights(&self) -> &WeightFile {
        &self.weights
    }

    /// The folder with its files, or its GGUF file.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The most tokens that it was made to take, if it has such a limit.
    pub fn context(&self) -> Option<usize> {
        match &self.family.network {
            Network::Llama(llama) => Some(llama.context),
            Network::Gpt2(gpt2) => Some(gpt2.context),
            Network::Bert(bert) => Some(bert.context.saturating_sub(bert.first_position())),
            _ => None,
        }
    }

    /// Whether it is an encoder with a decoder, which [`translate`](Self::translate)s.
    pub fn translates(&self) -> bool {
        matches!(self.family.network, Network::T5(_))
    }

    /// How its pictures are scaled and cut.
    pub fn framing(&self) -> Result<Framing> {
        self.pictures().map(|pictures| pictures.framing)
    }

    /// Its tokenizer, with its chat template.
    #[cfg(feature = "hub")]
    pub fn tokenizer(&self) -> Result<crate::hub::Tokenizer> {
        crate::hub::Tokenizer::open(&self.folder)
    }

    fn pictures(&self) -> Result<Pictures> {
        let size = match &self.family.network {
            Network::Vit(vit) => Some(vit.size),
            Network::ResNet(_) => None,
            _ => return Err(self.unable("take pictures")),
        };
        match self.family.is_timm() {
            true => Pictures::of_timm(&self.folder, &self.config, size),
            false => Pictures::read(&self.folder, size.unwrap_or([224; 2])),
        }
    }

    pub(super) fn gpt2(&self) -> Result<Gpt2> {
        let Network::Gpt2(config) = &self.family.network else { return Err(self.unable("be opened as a GPT-2")) };
        let layers = self.weights.tensors().filter(|(name, _)| name.ends_with(".ln_1.weight")).count();
        ensure!(
            config.layers == layers,
            Format,
            "{}: `n_layer` is not the weights' {layers}",
            self.folder.join(CONFIG).display()
        );
        Ok(config.clone())
    }

    /// Whether the file has a tensor whose name has this ending.
    fn has(&self, ending: &str) -> bool {
        self.weights.tensors().any(|(name, _)| name.ends_with(ending))
    }

    fn unable(&self, task: &str) -> crate::Error {
        let kind = self.config["model_type"].as_str().or(self.config["architecture"].as_str()).unwrap_or_default();
        crate::Error::new(
            crate::ErrorKind::Setting,
            format!("{} is a `{kind}`, which cannot {task}: choose another model", self.name),
        )
    }
}

fn locate(model: &Path) -> Result<PathBuf> {
    if model.exists() {
        return Ok(model.to_owned());
    }
    #[cfg(feature = "hub")]
    if let Some(name) = model.to_str().filter(|name| crate::hub::is_name(name)) {
        // A model that cannot be used is refused before its weights are fetched.
        return crate::hub::download(name, |folder| configure(folder).map(drop));
    }
    let fix = if cfg!(feature = "hub") {
        "check it"
    } else {
        "check the path, or build with the feature `hub` to download a model"
    };
    bail!(Io, "{}: this is no folder, no file, and no name of a model that can be downloaded: {fix}", model.display())
}

fn configure(folder: &Path) -> Result<(Json, Family)> {
    let path = folder.join(CONFIG);
    let is_adapter = !path.exists() && folder.join("adapter_config.json").exists();
    ensure!(
        !is_adapter,
        Io,
        "{}: it has only adapters: open their model, and this folder with `Lora::open`",
        folder.display()
    );
    let config = json::read(&path)?;
    about(&path, || Family::read(&Settings::new(&config, true))).map(|family| (config, family))
}

/// A class without a name gets the one that `transformers` gives it.
fn classes(config: &Json, family: &Family, weights: &WeightFile) -> Vec<String> {
    let is_last = |name: &str| {
        !family.head.is_empty() && is_in_scope(name, family.head) && name.ends_with(".bias") && !name.contains("dense")
    };
    let count = weights.tensors().find(|(name, _)| is_last(name)).and_then(|(_, sizes)| sizes.first().copied());
    let name = |label: usize| {
        let names = [&config["id2label"][label.to_string()], &config["label_names"][label]];
        names.into_iter().find_map(Json::as_str).map_or_else(|| format!("LABEL_{label}"), str::to_owned)
    };
    (0..count.unwrap_or(0)).map(name).collect()
}

impl fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pretrained")
            .field("name", &self.name)
            .field("network", &self.family.network)
            .finish_non_exhaustive()
    }
}
