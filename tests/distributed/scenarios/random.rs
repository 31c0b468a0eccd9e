//! Strategies that are drawn at random, on graphs that are too. `RANDOM_GRAPHS` says how many.

use std::cell::Cell;

use slotgrad::data::Draws;
use slotgrad::distributed::{Ranks, Split, Strategy};
use slotgrad::prelude::*;

use super::models::{Batch, CLASSES, Channel, Class, Embed, Feature, Head, Height, Hidden, Model, Row, Seq, Width};
use super::steps::compare_with;

type Stream<'g> = Tensor<'g, (Batch, Seq, Embed)>;

const EMBED: usize = 12;

/// All ranks draw the same.
struct Dice(Draws, Cell<u64>);

impl Dice {
    fn new(seed: u64, purpose: u64) -> Self {
        Self(Draws::new(seed, purpose), Cell::new(0))
    }

    fn below(&self, bound: usize) -> usize {
        ((self.0.uniform(0, self.1.replace(self.1.get() + 1)) * bound as f32) as usize).min(bound - 1)
    }

    fn pick<T: Copy>(&self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

/// `other` is any earlier value, so values skip stages. So does the weight `tied`.
fn layer<'g>(
    dice: &Dice,
    x: Stream<'g>,
    other: Stream<'g>,
    tied: Tensor<'g, (Row, Embed)>,
    may_norm: bool,
) -> Stream<'g> {
    let (g, hidden, embed) = (x.graph(), Hidden.of(4 + dice.below(12)), Embed.of(EMBED));
    match dice.below(10) {
        0 => x + x.layer_norm("norm", Embed).linear("up", hidden).gelu().linear("down", embed),
        1 => {
            (x.linear("gate", hidden).silu() * other.linear("up", Dense::new(hidden).bias(false))).linear("down", embed)
        }
        2 => {
            let (heads, over) = (dice.pick(&[2, 3, 6]), Attend::over(Seq).causal(dice.below(2) == 0));
            let heads = MultiHead::new(Head.of(heads), over).key_value_heads(dice.pick(&[1, heads]));
            x + x.multi_head_attention(
                "attention",
                other,
                other,
                if dice.below(2) == 0 { heads.rotary(50.0) } else { heads },
            )
        }
        3 => {
            let maps = x.reshape((x.dim(Batch), Channel.of(4), Height.of(3), Width.of(3)));
            let maps = maps.conv2d("conv", Channel.of(6), Window::new((Height, Width), 3).padding(1));
            let maps = if may_norm { maps.batch_norm("norm", Channel) } else { maps.group_norm("norm", Channel, 2) };
            maps.tanh().conv2d("back", Channel.of(4), Window::new((Height, Width), 1)).reshape((
                x.dim(Batch),
                x.dim(Seq),
                embed,
            ))
        }
        4 => x.linear_with(tied).softmax(Row).linear("mix", Dense::new(embed).l2_penalty(0.01)) + other,
        5 => x + other.detach().slice(0, Embed.of(7)).argmax(Embed).embedding("lookup", Row.of(7), embed),
        6 => x.linear("left", embed).concat(Embed, [other.linear("right", Embed.of(5)).tanh()]).linear("both", embed),
        7 => {
            x.linear("wide", embed).tanh() * g.weight("gain", (embed,), Init::normal(1.0, 0.1)).broadcast_like(x)
                + other
        }
        8 => {
            let cell = |state: Tensor<'g, (Batch, Embed)>, item| {
                let next = (state.linear("cell", embed) + item).tanh();
                (next, next)
            };
            g.scan(Seq, x, other.mean(Seq), cell).1.permute((Batch, Seq, Embed))
        }
        _ => x.linear("plain", embed).rms_norm("norm", Embed),
    }
}

fn random_model(seed: u64, may_norm: bool) -> Model {
    Model::new(|x| {
        let (g, dice) = (x.graph(), Dice::new(seed, 0));
        let tied = g.weight("tied", (Row.of(16), Embed.of(EMBED)), Init::normal(0.0, 0.3));
        let mut pool = vec![x.unflatten(Feature, Seq.of(3), Row).matmul(tied)];
        for index in 0..4 + dice.below(4) {
            let (x, other, is_marked) = (pool[index], dice.pick(&pool), dice.below(4) == 0);
            let body = || x.scope(format!("part{index}"), |x| layer(&dice, x, other, tied, may_norm));
            pool.push(if is_marked { g.recompute(body) } else { body() });
        }
        (pool[pool.len() - 1] + pool.iter().fold(pool[0], |sum, &own| sum + own) * 0.1)
            .mean(Seq)
            .linear("head", Class.of(CLASSES))
    })
}

/// Each choice is kept if the graph allows it. `None` if too few stages can be cut.
fn random_strategy(
    dice: &Dice,
    graph: &Graph,
    [data, tensor, stages]: [usize; 3],
    micro_batches: usize,
) -> Option<Strategy> {
    let names = Vec::from_iter(graph.weights().map(|(name, _)| name));
    let mut strategy = Strategy::new().data(data).tensor(tensor).micro_batches(micro_batches);
    for (place, name) in names.iter().copied().enumerate() {
        let is_due =
            strategy.stages() < stages && place * stages >= names.len() * strategy.stages() - dice.below(names.len());
        let split = dice.pick(&[Split::Whole, Split::Outputs, Split::Outputs, Split::Inputs]);
        let changes: [(bool, &dyn Fn(Strategy) -> Strategy); 4] = [
            (is_due, &|own| own.stage_at(name)),
            (tensor > 1, &|own| own.split(name, split)),
            (data > 1 && dice.below(2) == 0, &|own| own.shard(name)),
            (dice.below(5) == 0, &|own| own.recompute(name)),
        ];
        for (_, change) in changes.into_iter().filter(|(is_wanted, _)| *is_wanted) {
            strategy = Some(change(strategy.clone())).filter(|own| own.to_svg(graph).is_ok()).unwrap_or(strategy);
        }
    }
    (strategy.stages() == stages).then_some(strategy)
}

pub fn random_strategies_on_random_graphs_match_one_process() -> Result<()> {
    let (count, graphs) =
        (Ranks::world()?.count(), std::env::var("RANDOM_GRAPHS").map_or(8, |own| own.parse().unwrap()));
    let grids =
        (1..=count).flat_map(|tensor| (1..=count).map(move |stages| [count / (tensor * stages), tensor, stages]));
    let (grids, mut tried) = (Vec::from_iter(grids.filter(|grid| grid.iter().product::<usize>() == count)), 0);
    for index in 0..graphs {
        let seed = (1000 * count + index) as u64;
        let (dice, grid) = (Dice::new(seed, 1), grids[index % grids.len()]);
        // A batch norm sees only its micro-batch.
        let micro_batches = dice.pick(&[1, 1, 2, 5]);
        let model = random_model(seed, micro_batches == 1);
        let Some(strategy) = random_strategy(&dice, &model.graph, grid, micro_batches) else { continue };
        let settings = model.training(Sgd::new(0.05).momentum(0.5));
        let compare = || compare_with(&model, settings.clone(), settings.strategy(strategy.clone()), 3).map(drop);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(compare));
        assert!(matches!(outcome, Ok(Ok(()))), "seed {seed}, {strategy}: {outcome:?}");
        tried += 1;
    }
    assert!(2 * tried > graphs, "only {tried} of {graphs} graphs could be cut");
    Ok(())
}
