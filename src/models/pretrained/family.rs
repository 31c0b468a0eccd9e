//! Which family a `config.json` describes, and how that one's files name its weights.

use crate::Result;
use crate::checkpoint::WeightFile;
use crate::error::bail;
use crate::models::bert::Kind;
use crate::models::settings::Settings;
use crate::models::t5::T5;
use crate::models::vit::{RENAMED, Vit};
use crate::models::{Bert, Gpt2, Llama, ResNet, gpt2};

#[derive(Clone, Debug)]
pub(super) enum Network {
    Llama(Llama),
    Gpt2(Gpt2),
    Bert(Bert),
    T5(T5),
    Vit(Vit),
    ResNet(ResNet),
}

/// An architecture, with the names that its files use.
#[derive(Clone, Debug)]
pub(super) struct Family {
    pub network: Network,
    /// What the names of its classes in `transformers` start with. It is empty for a model of timm.
    pub title: &'static str,
    /// The scope of all but its head, in a model that has one.
    pub scope: &'static str,
    /// The last layer of a classifier.
    pub head: &'static str,
}

const KNOWN: &str = "`llama`, `mistral`, `qwen2`, `qwen3`, `gpt2`, `bert`, `roberta`, `xlm-roberta`, `camembert`, `distilbert`, \
                     `t5`, `vit` and `resnet`";

impl Family {
    pub fn read(config: &Settings<'_>) -> Result<Self> {
        let Some(kind) = config.get::<String>("model_type")?.filter(|kind| kind != "timm_wrapper") else {
            return Self::of_timm(config);
        };
        let bert = |kind| Bert::read(config, kind).map(Network::Bert);
        let (network, title, scope, head) = match &*kind {
            "llama" | "mistral" | "qwen2" | "qwen3" => {
                (Network::Llama(Llama::read(config, &kind)?), "Llama", "model", "")
            }
            "gpt2" => (Network::Gpt2(Gpt2::read(config)?), "GPT2", "transformer", ""),
            "bert" => (bert(Kind::Bert)?, "Bert", "bert", "classifier"),
            "roberta" => (bert(Kind::Roberta)?, "Roberta", "roberta", "classifier"),
            "xlm-roberta" => (bert(Kind::Roberta)?, "XLMRoberta", "roberta", "classifier"),
            "camembert" => (bert(Kind::Roberta)?, "Camembert", "roberta", "classifier"),
            "distilbert" => (bert(Kind::Distilled)?, "DistilBert", "distilbert", "classifier"),
            "t5" => (Network::T5(T5::read(config)?), "T5", "", ""),
            "vit" => (Network::Vit(Vit::read(config)?), "ViT", "vit", "classifier"),
            "resnet" => (Network::ResNet(ResNet::read(config)?), "ResNet", "resnet", "classifier.1"),
            _ => bail!(Format, "the `model_type` `{kind}` is not implemented, but {KNOWN} are: choose one of those"),
        };
        config.finish().map(|()| Self { network, title, scope, head })
    }

    fn of_timm(config: &Settings<'_>) -> Result<Self> {
        let Some(name) = config.get::<String>("architecture")? else {
            bail!(
                Format,
                "it has neither the `model_type` of `transformers` nor the `architecture` of timm: choose another model"
            )
        };
        let arguments = config.inner("model_args");
        let (network, head, pooling) = match (ResNet::of_timm(&name), Vit::of_timm(&name, &arguments)?) {
            (Some(resnet), _) => (Network::ResNet(resnet), "fc", "avg"),
            (_, Some(vit)) => (Network::Vit(vit), "head", "token"),
            _ => bail!(
                Format,
                "the `architecture` `{name}` is not implemented, but plain ResNets and ViTs are: choose one of those"
            ),
        };
        [config, &arguments].into_iter().try_for_each(|settings| settings.only("global_pool", pooling))?;
        arguments.only("in_chans", 3)?;
        // The weights say how many classes there are.
        arguments.raw("num_classes");
        arguments.finish_strictly().map(|()| Self { network, title: "", scope: "", head })
    }

    pub fn is_timm(&self) -> bool {
        self.title.is_empty()
    }

    /// Gives the tensors of `file` the names and the layouts of this family's graphs.
    pub fn adopt(&mut self, file: WeightFile) -> Result<WeightFile> {
        let mut file = file.maybe_in(self.scope).spare("lm_head");
        let (is_tied, table) = match &mut self.network {
            Network::Llama(llama) => {
                file = file.spare("*.rotary_emb|score");
                (&mut llama.is_tied, "embed_tokens.weight")
            }
            Network::Gpt2(config) => {
                // Older files have the causal masks.
                file =
                    file.transpose(gpt2::is_transposed).spare("*.attn.bias|*.masked_bias|score|multiple_choice_head");
                (&mut config.is_tied, "wte.weight")
            }
            Network::T5(t5) => {
                file = file.spare("*.embed_tokens|decoder");
                (&mut t5.is_tied, "shared.weight")
            }
            Network::Bert(_) => {
                let file = file.rename(|name| {
                    name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                });
                return Ok(file.spare("cls|vocab_*|qa_outputs").optional("*pooler|pre_classifier|classifier"));
            }
            Network::Vit(_) | Network::ResNet(_) => {
                let file = file.rename(|name| {
                    RENAMED.iter().fold(name.to_owned(), |name, (stored, own)| name.replace(stored, own))
                });
                return Ok(file.spare("*pooler|*.num_batches_tracked").optional(self.head));
            }
        };
        // As in `transformers`, a last layer that differs from the table is the model's own, whatever the settings say.
        let find = |ending: &str| file.tensors().map(|(name, _)| name).find(|name| name.ends_with(ending));
        if let (true, Some(head), Some(table)) = (*is_tied, find("lm_head.weight"), find(table)) {
            *is_tied = file.are_equal(head, table)?;
        }
        Ok(file)
    }

    /// The name that a weight of this family has in a file.
    pub fn stored_name(&self, name: &str) -> String {
        let renamed = RENAMED.iter().rev().filter(|_| matches!(self.network, Network::Vit(_)) && !self.is_timm());
        renamed.fold(name.to_owned(), |name, (stored, own)| name.replace(own, stored))
    }
}
