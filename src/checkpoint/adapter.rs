//! Adapters in the format of Hugging Face's PEFT, and merged into their layers.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};
use slotgrad_kernels::Target;
use slotgrad_kernels::matmul::{Epilogue, Matmul};

use super::{WeightFile, json};
use crate::data::file::about;
use crate::error::{bail, ensure};
use crate::graph::names::{chooses, chosen_scope};
use crate::lora::{ADAPTERS, Adaptation};
use crate::session::phase::Kind;
use crate::task::TensorType;
use crate::{Device, ElementType, Lora, Result, Session, Weights};

const CONFIG: &str = "adapter_config.json";
const FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What PEFT puts before the name of each weight.
const PREFIX: &str = "base_model.model.";

/// The settings that only say where an adapter came from, or which layers have one. Its weights show the latter.
const DESCRIPTIVE: &str = "auto_mapping base_model_name_or_path exclude_modules fan_in_fan_out inference_mode layers_pattern \
    layers_to_transform megatron_core modules_to_save peft_version qalora_group_size revision target_modules task_type";

impl Lora {
    /// The adapters in a folder that PEFT or [`Session::save_adapter`] has written. A session that is built with them has
    /// their values, and may train them further.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, path) = (folder.as_ref(), folder.as_ref().join(CONFIG));
        let config = json::read(&path)?;
        let mut lora = about(&path, || Self::configured(&config))?;
        let name = FILES.into_iter().find(|name| folder.join(name).exists()).unwrap_or(FILES[0]);
        let file =
            WeightFile::open(folder.join(name))?.rename(|name| name.strip_prefix(PREFIX).unwrap_or(name).to_owned());
        let names = BTreeSet::from_iter(file.tensors().map(|(name, _)| name.to_owned()));
        let layers = Vec::from_iter(names.iter().filter_map(|name| name.strip_suffix(".lora_A.weight")));
        ensure!(!layers.is_empty(), Format, "{}: it has no adapter of a linear layer", folder.join(name).display());
        lora.layers = layers.join("|");
        lora.trained.extend(names.iter().filter(|name| !chooses(ADAPTERS, name)).cloned());
        lora.saved = Some(Arc::new(file.except(move |name| !names.contains(name) && !chooses(ADAPTERS, name))));
        Ok(lora)
    }

    fn configured(config: &Json) -> Result<Self> {
        let Some(rank) = config["r"].as_u64().filter(|rank| (1..=1 << 24).contains(rank)) else {
            bail!(Format, "`r` must be the rank of the adapters, as it is in PEFT's configuration of LoRA")
        };
        let mut lora = Self::new("", rank as usize).alpha(8.0);
        for (key, value) in config.as_object().into_iter().flatten() {
            match (&**key, value.as_f64(), value.as_str()) {
                ("lora_alpha", Some(alpha), _) => lora.alpha = alpha as f32,
                ("lora_dropout", Some(dropout), _) => lora.dropout = dropout as f32,
                ("r" | "use_rslora", ..) | ("peft_type", _, Some("LORA")) | ("bias", _, Some("none")) => {}
                // The other ways to start change the model's own weights too.
                ("init_lora_weights", _, None | Some("gaussian" | "eva" | "orthogonal")) => {}
                _ if json::is_off(value) || DESCRIPTIVE.split(' ').any(|own| own == key) => {}
                _ => bail!(
                    Format,
                    "`{key}` is {value}, which is not implemented: merge this adapter with PEFT, and load the result"
                ),
            }
        }
        // With `use_rslora`, the adapter's scale is `alpha / sqrt(rank)`.
        lora.alpha *= if config["use_rslora"] == true { (rank as f32).sqrt() } else { 1.0 };
        Ok(lora)
    }
}

impl<K: Kind> Session<K> {
    /// Saves the [adapters](Lora) alone, with the weights that they `also_train`, as a folder that PEFT and [`Lora::open`] read.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_adapter_with(folder.as_ref(), json!({}))
    }

    /// `config` has the settings that say which model the adapters are for.
    pub(crate) fn save_adapter_with(&self, folder: &Path, mut config: Json) -> Result<()> {
        let Some(Adaptation { lora, layers, base }) = self.adaptation()?.map(Arc::as_ref) else {
            bail!(Setting, "this session has no adapters: call `lora` on its builder")
        };
        // PEFT saves whole layers, so a single weight stands for its layer.
        let mut others = BTreeSet::new();
        for (name, _) in base.weights().filter(|(name, _)| !self.built.model.freezing.has(name)) {
            let layer = name.rsplit_once('.').map_or(name, |(layer, _)| layer);
            others.insert(lora.trained.iter().find_map(|pattern| chosen_scope(pattern, layer)).unwrap_or(layer));
        }
        let export = others.iter().fold(self.export().only(ADAPTERS), |export, &layer| export.only(layer));
        export.rename(|name| format!("{PREFIX}{name}")).save(folder.join(FILES[0]))?;
        let settings = json!({
            "peft_type": "LORA", "r": lora.rank, "lora_alpha": json::short(lora.alpha), "lora_dropout": json::short(lora.dropout),
            "bias": "none", "target_modules": layers, "modules_to_save": (!others.is_empty()).then_some(others),
        });
        settings.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
        if self.ranks().is_chief() { json::write(&folder.join(CONFIG), &config) } else { Ok(()) }
    }
}

impl Adaptation {
    /// The name, the type and the values of `W + scale B A`, for each layer that has an adapter.
    pub(super) fn merged(&self, weights: &Weights) -> Result<Vec<(String, TensorType, Vec<f32>)>> {
        let (device, rank) = (Device::cpu()?, self.lora.rank);
        let merged = |layer: &String| {
            let [name, first, second] = ["", ".lora_A", ".lora_B"].map(|part| format!("{layer}{part}.weight"));
            // An imported matrix can have any name.
            let name = if self.base.weights().any(|(own, _)| own == name) { name } else { layer.clone() };
            let (mut values, first, second) = (weights.get(&name)?, weights.get(&first)?, weights.get(&second)?);
            let product =
                Matmul { alpha: self.lora.scale(), ..Matmul::new(second.len() / rank, rank, first.len() / rank) };
            product.run(&device.host().engine, &second, &first, Epilogue::default(), Target::add(&mut values));
            let axes = weights.sizes(&name)?.into_iter().map(Into::into).collect();
            Ok((name, TensorType { element: ElementType::F32, axes }, values))
        };
        self.layers.iter().map(merged).collect()
    }
}
