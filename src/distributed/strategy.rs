//! A strategy: a description of how to spread a model over ranks. It names layers by patterns, and so is independent of
//! any one graph.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::ensure;
use crate::graph::json::read_versioned;

const FORMAT: &str = "slotgrad-strategy";
const VERSION: u32 = 1;
const MOST_RANKS: usize = 1 << 20;
const MOST_MICRO_BATCHES: usize = 1 << 12;

/// How the ranks of a tensor-parallel group share a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// Each rank has the whole layer, and all compute the same result.
    #[default]
    Whole,
    /// Each rank computes some of the layer's outputs: features, channels, or the columns of an embedding.
    Outputs,
    /// Each rank reads some of the layer's inputs, and the ranks' results are added up.
    Inputs,
}

/// Says how each layer of an unchanged model is spread over the ranks. Give it to the session builder's `strategy`.
///
/// The ranks form a grid. [`data`](Self::data) groups share each batch, the [`tensor`](Self::tensor) ranks of a group
/// [`split`](Self::split) layers, and each [stage](Self::stage_at) of a pipeline has ranks of its own. A layer has the name of its
/// first weight, and the methods choose layers by [patterns](crate::session::SessionBuilder::freeze).
///
/// Layers that belong together, such as those of one residual branch, form a *block*. A block lies in one stage, and is sharded or
/// recomputed as a whole. `Display` prints a strategy, and [`to_json`](Self::to_json) saves it.
///
/// ```
/// use slotgrad::distributed::{Split, Strategy};
///
/// let strategy = Strategy::new().data(4).tensor(2).stage_at("layers.6").micro_batches(8);
/// let strategy = strategy.split("*.up", Split::Outputs).split("*.down", Split::Inputs).shard("*");
/// assert_eq!(strategy.ranks(), 16);
/// assert_eq!(Strategy::from_json(&strategy.to_json())?, strategy);
/// # slotgrad::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Strategy {
    pub(crate) data: usize,
    pub(crate) tensor: usize,
    /// Where each stage but the first starts.
    pub(crate) stage_starts: Vec<String>,
    pub(crate) micro_batches: usize,
    pub(crate) splits: Vec<(String, Split)>,
    pub(crate) sharded: Vec<String>,
    pub(crate) recomputed: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved<S> {
    format: String,
    version: u32,
    strategy: S,
}

impl Default for Strategy {
    fn default() -> Self {
        Self::new()
    }
}

impl Strategy {
    /// The whole model on one rank.
    pub fn new() -> Self {
        let (stage_starts, splits, sharded, recomputed) = Default::default();
        Self { data: 1, tensor: 1, stage_starts, micro_batches: 1, splits, sharded, recomputed }
    }

    /// How many `groups` of ranks each take a share of the batch. The graph's limit is that of the whole batch, and batch norms
    /// use the statistics of all groups.
    pub fn data(self, groups: usize) -> Self {
        Self { data: groups, ..self }
    }

    /// How many `ranks` share each layer that is [`split`](Self::split).
    pub fn tensor(self, ranks: usize) -> Self {
        Self { tensor: ranks, ..self }
    }

    /// Splits the layers that `pattern` chooses, as far as they can be split in this way. A later call overrides an earlier one.
    /// Values stay split for as long as the operators after the layer allow.
    pub fn split(mut self, pattern: impl Into<String>, split: Split) -> Self {
        self.splits.push((pattern.into(), split));
        self
    }

    /// Starts a further stage of a pipeline, at the first block that has a layer which `pattern` chooses.
    pub fn stage_at(mut self, pattern: impl Into<String>) -> Self {
        self.stage_starts.push(pattern.into());
        self
    }

    /// Into how many micro-batches each feed is cut. More keep the stages of a pipeline busier, and each needs less memory.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }

    /// Spreads the weights, gradients and optimizer state of these layers' blocks over the [`data`](Self::data) groups.
    pub fn shard(mut self, pattern: impl Into<String>) -> Self {
        self.sharded.push(pattern.into());
        self
    }

    /// Has backward compute these layers' blocks again, so that forward need not keep their values.
    pub fn recompute(mut self, pattern: impl Into<String>) -> Self {
        self.recomputed.push(pattern.into());
        self
    }

    /// How many ranks it is for.
    pub fn ranks(&self) -> usize {
        self.data.saturating_mul(self.tensor).saturating_mul(self.stages())
    }

    /// How many stages its pipeline has. That is 1 where there is none.
    pub fn stages(&self) -> usize {
        self.stage_starts.len() + 1
    }

    /// The strategy as text, to be saved.
    pub fn to_json(&self) -> String {
        let saved = Saved { format: FORMAT.to_owned(), version: VERSION, strategy: self };
        serde_json::to_string_pretty(&saved).expect("numbers and lists of text can be JSON")
    }

    /// The strategy that [`to_json`](Self::to_json) gave.
    pub fn from_json(text: &str) -> Result<Self> {
        let Saved::<Self> { strategy, .. } = read_versioned(text, (FORMAT, VERSION), "strategy")?;
        strategy.check().map(|()| strategy)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (ranks, fix) = (self.ranks(), "give `data` and `tensor` at least 1 each");
        ensure!(
            (1..=MOST_RANKS).contains(&ranks),
            Setting,
            "a strategy is for 1 to 2^20 ranks, and not {ranks}: {fix}"
        );
        check_micro_batches(self.micro_batches)
    }
}

pub(super) fn check_micro_batches(count: usize) -> Result<()> {
    ensure!(
        (1..=MOST_MICRO_BATCHES).contains(&count),
        Setting,
        "a feed cannot be cut into {count} micro-batches: give 1 to {MOST_MICRO_BATCHES}"
    );
    Ok(())
}

/// Lists `names` for display. Names that differ only in their numbers become one entry, such as `12 of layers.*.up`.
fn summarised<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let mut kinds = Vec::<(String, &str, usize)>::new();
    for name in names {
        let kind = without_numbers(name);
        match kinds.iter_mut().find(|(own, ..)| *own == kind) {
            Some((.., count)) => *count += 1,
            None => kinds.push((kind, name, 1)),
        }
    }
    let each = kinds.iter().map(|(kind, first, count)| match count {
        1 => first.escape_debug().to_string(),
        _ => format!("{count} of {}", kind.escape_debug()),
    });
    Vec::from_iter(each).join(", ")
}

/// `name` with a `*` for each number in it.
pub(crate) fn without_numbers(name: &str) -> String {
    let pieces = name.split(|own: char| own.is_ascii_digit()).collect::<Vec<_>>();
    let kept =
        pieces.iter().enumerate().filter(|&(place, own)| !own.is_empty() || place == 0 || place + 1 == pieces.len());
    Vec::from_iter(kept.map(|(_, own)| *own)).join("*")
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { data, tensor, micro_batches, .. } = self;
        let (ranks, stages) = (self.ranks(), self.stages());
        write!(
            f,
            "ranks: {ranks} = {data} data x {tensor} tensor x {stages} pipeline; micro-batches: {micro_batches}"
        )?;
        let split = |wanted| summarised(self.splits.iter().filter(|(_, own)| *own == wanted).map(|(name, _)| name));
        let starts = Vec::from_iter(self.stage_starts.iter().map(|name| name.escape_debug().to_string()));
        let lines = [
            ("stages start at", starts.join(", ")),
            ("outputs split", split(Split::Outputs)),
            ("inputs split", split(Split::Inputs)),
            ("kept whole", split(Split::Whole)),
            ("sharded", summarised(self.sharded.iter())),
            ("recomputed", summarised(self.recomputed.iter())),
        ];
        lines.iter().filter(|(_, names)| !names.is_empty()).try_for_each(|(what, names)| write!(f, "\n{what}: {names}"))
    }
}
