//! Writing a fine-tuned model back, as `transformers`, timm and PEFT load it.

use std::path::Path;

use serde_json::{Map, Value as Json, json};

use super::Pretrained;
use super::family::Network;
use crate::checkpoint::atomic::{self, unwritable};
use crate::checkpoint::{COMPANIONS, SINGLE, gguf, json};
use crate::data::file::{Bytes, about};
use crate::graph::names::{chooses, is_in_scope};
use crate::models::{CONFIG, gpt2};
use crate::session::phase::Kind;
use crate::{ElementType, Graph, Result, Session};

impl Pretrained {
    /// Saves a session of this model as a folder that [`open`](Self::open), and `transformers` or timm, load: its weights, its
    /// configuration with its classes, and its tokenizer or preprocessing. Adapters are merged into their layers.
    pub fn save<K: Kind>(&self, session: &Session<K>, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, graph, family) = (folder.as_ref(), session.graph(), self.family.clone());
        let mut export = session.export().merged();
        if matches!(family.network, Network::Gpt2(_)) {
            export = export.transpose(gpt2::is_transposed);
        }
        // A model without a head has a pooler in `transformers`, though an embedding does not use it.
        let lacks_pooler = !self.classifies(graph) && !has(graph, "*pooler");
        for (name, sizes) in self.weights.tensors().filter(|(name, _)| lacks_pooler && chooses("*pooler", name)) {
            export = export.with_tensor(
                name.to_owned(),
                ElementType::F32,
                &sizes,
                bytemuck::cast_slice(&self.weights.get(name)?),
            );
        }
        // It also misses the count of batches of each batch norm, though nothing reads that.
        for norm in
            graph.stored().filter_map(|(name, _)| name.strip_suffix(".running_mean")).filter(|_| !family.is_timm())
        {
            export = export.with_tensor(format!("{norm}.num_batches_tracked"), ElementType::I64, &[], &[0; 8]);
        }
        export.rename(move |name| family.stored_name(name)).save(folder.join(SINGLE))?;
        if !session.ranks().is_chief() {
            return Ok(());
        }
        let is_wanted =
            |name: &str| !(self.classifies(graph) && ["modules.json", "1_Pooling/config.json"].contains(&name));
        for name in COMPANIONS.into_iter().filter(|name| is_wanted(name) && self.folder.join(name).exists()) {
            let path = self.folder.join(name);
            let bytes = about(&path, || Bytes::open(&path)?.into_vec())?;
            atomic::write(&folder.join(name), |file| file.write_all(&bytes).map_err(unwritable))?;
        }
        // A tokenizer that cannot be read is no reason to lose the weights.
        let tokenizer = self.folder.is_file().then(|| gguf::tokenizer_files(&self.folder).ok()).flatten();
        for (name, own) in ["tokenizer.json", "tokenizer_config.json"].into_iter().zip(tokenizer.into_iter().flatten())
        {
            json::write(&folder.join(name), &own)?;
        }
        let is_wide =
            graph.weights().any(|(name, _)| session.weights().narrow_element(name).is_none_or(ElementType::is_blocks));
        json::write(&folder.join(CONFIG), &self.config_of(graph, is_wide))
    }

    /// [`Session::save_adapter`], with the name of this model and its task, so that PEFT finds both by itself.
    pub fn save_adapter<K: Kind>(&self, session: &Session<K>, folder: impl AsRef<Path>) -> Result<()> {
        let task = match (&self.family.network, self.task(session.graph())) {
            (Network::Llama(_) | Network::Gpt2(_), _) => Some("CAUSAL_LM"),
            (Network::T5(_), _) => Some("SEQ_2_SEQ_LM"),
            (_, "ForSequenceClassification") => Some("SEQ_CLS"),
            (_, "ForTokenClassification") => Some("TOKEN_CLS"),
            _ => None,
        };
        let on_hub = self.name.split_once('@').filter(|_| Path::new(&self.name) != self.folder);
        let (name, revision) = on_hub.map_or((&*self.name, None), |(name, revision)| (name, Some(revision)));
        let is_transposed = matches!(self.family.network, Network::Gpt2(_));
        let config = json!({ "base_model_name_or_path": name, "revision": revision, "task_type": task, "fan_in_fan_out": is_transposed });
        session.save_adapter_with(folder.as_ref(), config)
    }

    fn classifies(&self, graph: &Graph) -> bool {
        !self.family.head.is_empty() && graph.weights().any(|(name, _)| is_in_scope(name, self.family.head))
    }

    /// How the name of the class of `transformers` ends that has the heads of `graph`, for an encoder.
    fn task(&self, graph: &Graph) -> &'static str {
        match self.family.network {
            _ if !self.classifies(graph) => "Model",
            Network::Bert(_) if has(graph, "*pooler|pre_classifier|classifier.out_proj") => "ForSequenceClassification",
            Network::Bert(_) => "ForTokenClassification",
            _ => "ForImageClassification",
        }
    }

    /// The published configuration, with the head of `graph`. If any weight `is_wide`, loading it narrow would round it.
    fn config_of(&self, graph: &Graph, is_wide: bool) -> Json {
        let mut config = self.config.clone();
        let classes = if self.classifies(graph) { &self.classes[..] } else { &[] };
        if self.family.is_timm() {
            (config["num_classes"], config["label_names"]) = (json!(classes.len()), json!(classes));
            config["pretrained_cfg"]["num_classes"] = json!(classes.len());
            config.pointer_mut("/model_args/num_classes").into_iter().for_each(|count| *count = json!(classes.len()));
            return config;
        }
        let settings = config.as_object_mut().expect("it has been read as settings");
        for key in ["dtype", "torch_dtype"].into_iter().filter(|_| is_wide) {
            settings.entry(key).and_modify(|dtype| *dtype = json!("float32"));
        }
        if !self.family.head.is_empty() {
            settings.retain(|key, _| {
                !["num_labels", "_num_labels", "id2label", "label2id", "problem_type"].contains(&&**key)
            });
            config["architectures"] = json!([format!("{}{}", self.family.title, self.task(graph))]);
        }
        if !classes.is_empty() {
            config["id2label"] =
                Map::from_iter(classes.iter().enumerate().map(|(label, name)| (label.to_string(), json!(name)))).into();
            config["label2id"] =
                Map::from_iter(classes.iter().enumerate().map(|(label, name)| (name.clone(), json!(label)))).into();
        }
        config
    }
}

fn has(graph: &Graph, pattern: &str) -> bool {
    graph.weights().any(|(name, _)| chooses(pattern, name))
}
