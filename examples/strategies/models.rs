//! The three models that the strategies are raced on, each with its data and with strategies that a person would write.

use clap::ValueEnum;
use slotgrad::data::Draws;
use slotgrad::distributed::{Split, Strategy};
use slotgrad::models::axes::{Bag, Batch, Channel, Class, Feature, Height, Seq, Vocab, Width};
use slotgrad::models::{self, Dlrm, Llama, ResNet};
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;

const WORDS: usize = 2048;
const TABLES: usize = 4;
const ROWS: usize = 100_000;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
    /// A decoder of four layers of width 256, on 16 texts of 128 tokens
    Gpt,
    /// ResNet-20 on 64 pictures
    Resnet,
    /// DLRM with four tables of 100,000 rows, on 512 samples
    Recommender,
}

pub struct Model {
    graph: Graph,
    pub settings: SessionBuilder<Training>,
    /// The indices that it is fed lie below this.
    bound: usize,
}

impl Model {
    pub fn new(name: Name) -> Result<Self> {
        let g = GraphBuilder::new();
        let (loss, bound) = match name {
            Name::Gpt => {
                let mut config = Llama::smol();
                (config.vocabulary, config.layers, config.width, config.hidden) = (WORDS, 4, 256, 768);
                (config.heads, config.key_value_heads, config.is_tied) = (4, 4, false);
                let [tokens, labels] =
                    ["tokens", "labels"].map(|name| g.index_input(name, (Batch.up_to(16), Seq.of(128))).1);
                (models::llama(tokens, &config).cross_entropy(Vocab, labels), WORDS)
            }
            Name::Resnet => {
                let (_, images) = g.input("images", (Batch.up_to(64), Channel.of(3), Height.of(32), Width.of(32)));
                let (_, labels) = g.index_input("labels", (Batch.up_to(64),));
                (models::resnet(images, &ResNet::resnet20()).cross_entropy(Class, labels), 10)
            }
            Name::Recommender => {
                let (mut config, batch) = (Dlrm::criteo_kaggle(), Batch.up_to(512));
                (config.categories, config.bottom) = (vec![ROWS; TABLES], vec![512, 256, 64]);
                let fields = (0..TABLES).map(|own| g.index_input(format!("field{own}"), (batch, Bag.of(8))).1);
                let clicks =
                    models::dlrm(g.input("numbers", (batch, Feature.of(13))).1, &Vec::from_iter(fields), &config);
                (clicks.binary_cross_entropy_with_logits(g.input("clicks", (batch,)).1), ROWS)
            }
        };
        let (loss, graph) = (loss.output(), g.build()?);
        let builder = Session::builder(graph.clone()).loss(loss);
        let settings = match name {
            Name::Gpt => builder.optimizer(AdamW::new(1e-3)),
            Name::Resnet => builder.optimizer(Sgd::new(0.1).momentum(0.9)),
            Name::Recommender => builder.optimizer(Sgd::new(0.1)),
        };
        Ok(Self { graph, settings, bound })
    }

    /// Noise for each input: the share of one of so many `groups`.
    pub fn data(&self, group: usize, groups: usize) -> Vec<(Vec<f32>, Vec<i64>)> {
        let each = self.graph.inputs().zip(0..).map(|((_, tensor), input)| {
            let draws = Draws::new(input, 0);
            let floats = Vec::from_iter((0..tensor.count() / groups).map(|place| draws.uniform(group, place as u64)));
            let indices = floats.iter().map(|own| (own * self.bound as f32) as i64 % self.bound as i64).collect();
            (floats, indices)
        });
        each.collect()
    }

    pub fn feed<'a>(&self, data: &'a [(Vec<f32>, Vec<i64>)]) -> Result<Feed<'a>> {
        self.graph.inputs().zip(data).try_fold(Feed::new(), |feed, ((name, _), (floats, indices))| {
            Ok(match self.graph.input::<f32>(name) {
                Ok(input) => feed.with(input, floats),
                Err(_) => feed.with(self.graph.input::<i64>(name)?, indices),
            })
        })
    }
}

/// Strategies for two ranks. The first is plain data parallelism.
pub fn by_hand(name: Name) -> Vec<(&'static str, Strategy)> {
    let (data, tensor) = (Strategy::new().data(2), Strategy::new().tensor(2));
    let mut all = vec![("data", data.clone()), ("sharded", data.shard("*"))];
    all.extend(match name {
        Name::Gpt => {
            let layers = tensor.split("*.q_proj|*.k_proj|*.v_proj|*.gate_proj|*.up_proj", Split::Outputs);
            let pipeline = Strategy::new().stage_at("*layers.2");
            vec![
                ("tensor", layers.split("*.o_proj|*.down_proj", Split::Inputs)),
                ("pipeline of 8", pipeline.clone().micro_batches(8)),
                ("pipeline of 16", pipeline.micro_batches(16)),
            ]
        }
        Name::Resnet => vec![
            ("tensor", tensor.split("layer*.conv1", Split::Outputs).split("layer*.conv2", Split::Inputs)),
            ("pipeline of 1", Strategy::new().stage_at("layer2.1")),
        ],
        Name::Recommender => {
            let tables = tensor.split("embeddings", Split::Outputs);
            let layers =
                tables.clone().split("*.0.weight|embeddings", Split::Outputs).split("bottom.1|top.1", Split::Inputs);
            vec![("tables split", tables), ("all split", layers)]
        }
    });
    all
}
