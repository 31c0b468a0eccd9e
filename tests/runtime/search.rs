//! Machines, prices and the search for a strategy, none of which needs a second rank.

use std::time::Duration;

use slotgrad::ErrorKind;
use slotgrad::cost::{CostModel, DeviceView, Hardware, Link, Machine};
use slotgrad::distributed::{Split, Strategy};
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;

use crate::common::*;

fn machine(nodes: usize, each: usize, memory: usize, bandwidth: f64) -> Machine {
    let link = |bandwidth| Link::new(Duration::from_micros(2), bandwidth);
    Machine::new(nodes, each, Hardware::new("described", memory, 5e10, 2e10), link(bandwidth), link(bandwidth / 4.0))
}

/// Layers named `0`, `1` and so on, of these widths.
fn perceptron(batch: usize, inputs: usize, widths: &[usize]) -> Result<SessionBuilder<Training>> {
    let g = GraphBuilder::new();
    let x = g.input("x", (Batch.up_to(batch), Feature.of(inputs))).1;
    let y = widths.iter().enumerate().fold(x, |x, (name, &width)| x.linear(name.to_string(), Feature.of(width)).tanh());
    let loss = y.square().mean_all().output();
    Ok(Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.1)))
}

/// Every strategy for two ranks, so many `layers` and a batch of at most `batch`, with micro-batches in powers of two.
fn every_strategy(layers: usize, batch: usize) -> Vec<Strategy> {
    let pipelines = (1..layers).map(|layer| (Strategy::new().stage_at(layer.to_string()), 1, 1));
    let grids = [(Strategy::new().data(2), 2, 1), (Strategy::new().tensor(2), 1, 2)].into_iter().chain(pipelines);
    let of_grid = |(grid, data, tensor): (Strategy, usize, usize)| {
        let mut all = Vec::from_iter((0..=(batch / data).ilog2()).map(|power| grid.clone().micro_batches(1 << power)));
        for name in (0..layers).map(|layer| layer.to_string()) {
            let splits = [Split::Outputs, Split::Inputs].into_iter().filter(|_| tensor > 1);
            all.extend(Vec::from_iter(
                splits
                    .flat_map(|split| all.iter().map(move |own| (own.clone(), split)))
                    .map(|(own, split)| own.split(&name, split)),
            ));
            all.extend(Vec::from_iter(all.iter().filter(|_| data > 1).map(|own| own.clone().shard(&name))));
            all.extend(Vec::from_iter(all.iter().map(|own| own.clone().recompute(&name))));
        }
        all
    };
    grids.flat_map(of_grid).collect()
}

/// `SEARCH_SEEDS` says how many graphs, and `SEARCH_LAYERS` how deep they are.
#[test]
fn on_small_graphs_the_search_finds_the_optimum_of_an_exhaustive_one() -> Result<()> {
    let number = |name, usual| std::env::var(name).map_or(usual, |own| own.parse().unwrap());
    let (layers, mut winners) = (number("SEARCH_LAYERS", 2), std::collections::BTreeSet::new());
    for seed in 0..number("SEARCH_SEEDS", 4) {
        let mut random = Random::new(seed as u64);
        let widths = Vec::from_iter((0..=layers).map(|_| random.pick(&[8, 64, 300, 1500])));
        let (batch, bandwidth) = (random.pick(&[2, 4, 4]), random.pick(&[1e8, 1e10, 1e12]));
        let settings = perceptron(batch, widths[0], &widths[1..])?;
        let (mut costs, ample) = (CostModel::new(), machine(1, 2, usize::MAX, bandwidth));
        let mut price = |strategy| {
            costs
                .price(&settings.clone().strategy(strategy), &ample)
                .map(|own| (own.prediction.step, own.device_memory.into_iter().max().unwrap()))
        };
        let all = every_strategy(layers, batch).into_iter().map(&mut price).collect::<Result<Vec<_>>>()?;
        let (fastest, least) = (all.iter().min().unwrap().1, all.iter().map(|own| own.1).min().unwrap());
        for limit in [usize::MAX, (fastest + least) / 2] {
            let found = CostModel::new().search(&settings, &machine(1, 2, limit, bandwidth))?;
            let (best, own) = (all.iter().filter(|own| own.1 <= limit).min().unwrap(), price(found.clone())?);
            assert!(
                own.1 <= limit && own.0 == best.0,
                "seed {seed} within {limit}: {own:?} is not {best:?}, with {found}"
            );
            winners.insert(found.to_string());
        }
    }
    assert!(winners.len() > 2, "the graphs are too much alike: {winners:?}");
    Ok(())
}

#[test]
fn devices_share_the_link_of_their_node() -> Result<()> {
    let (cluster, bytes) = (machine(2, 4, 1 << 30, 4e9), 1_000_000);
    let micros = |from, to| cluster.transfer(bytes, from, to).map(|time| time.as_micros());
    let row = |first, count, stride| DeviceView::new(first, [1, count], [0, stride]);
    assert_eq!(micros(row(0, 2, 2), row(1, 2, 2))?, 252);
    assert_eq!([micros(row(0, 1, 1), row(4, 1, 1))?, micros(row(0, 4, 1), row(4, 4, 1))?], [1002, 4002]);
    assert_fails(micros(row(0, 4, 1), row(5, 4, 1)), ErrorKind::Setting, &["8 devices"]);

    // Data-parallel groups that span the nodes compete for the link, and each rank sends only its part.
    let settings = perceptron(16, 512, &[512, 512])?;
    let price = |strategy| CostModel::new().price(&settings.clone().strategy(strategy), &cluster);
    let across = price(Strategy::new().data(2).tensor(4).split("*", Split::Outputs))?;
    let gradients = 2.0 * 512.0 * 513.0 * 4.0 / 1e9;
    assert!((1.0..1.2).contains(&(across.prediction.communication.as_secs_f64() / gradients)), "{across}");
    let staged = price(Strategy::new().data(4).stage_at("1"))?;
    let place = |name: &str| {
        staged.operators.iter().find(|own| own.name.starts_with(name)).map(|own| Vec::from_iter(own.devices.devices()))
    };
    assert_eq!([place("0/"), place("1/")], [Some(vec![0, 1, 2, 3]), Some(vec![4, 5, 6, 7])]);
    assert!(
        staged.prediction.communication < across.prediction.communication / 2 && staged.to_string().contains("(send)")
    );
    Ok(())
}

#[test]
fn the_search_keeps_to_what_gives_the_results_of_one_process() -> Result<()> {
    let search = |batch: Dim<Batch>, body: fn(Tensor<'_, (Batch, Feature)>) -> Tensor<'_, ()>| {
        let g = GraphBuilder::new();
        let loss =
            body(g.input("x", (batch, Feature.of(8))).1.linear("a", Feature.of(8)).tanh().linear("b", Feature.of(8)))
                .output();
        let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1));
        CostModel::new().search(&settings, &machine(1, 2, usize::MAX, 1e12)).map(|found| found.to_string())
    };
    let (large, alone) =
        (Batch.up_to(1 << 16), |found: String| found.contains("= 1 data") && found.contains("micro-batches: 1"));
    assert!(search(large, |x| x.square().mean_all())?.contains("= 2 data"));
    assert!(alone(search(Batch.of(1 << 16), |x| x.square().mean_all())?));
    assert!(alone(search(large, |x| x.softmax(Batch).square().mean_all())?));
    assert!(alone(search(large, |x| {
        x.graph().state("mean", (Feature.of(8),), Init::zeros()).assign(x.detach().mean(Batch));
        x.square().mean_all()
    })?));
    // Splitting these layers would be fastest, but Muon needs whole matrices.
    let whole = perceptron(2, 1500, &[1500, 1500])?.optimizer(slotgrad::optim::Muon::new(0.1));
    let whole = whole.group(|_, sizes| sizes.len() < 2, Sgd::new(0.1));
    let found = CostModel::new().search(&whole, &machine(1, 2, usize::MAX, 1e12))?.to_string();
    assert!(!found.contains("split") && !found.contains("sharded"), "{found}");
    Ok(())
}

/// These texts are never written again: a later format adds its own.
#[test]
fn strategies_and_machines_of_format_version_1_are_read_and_bad_ones_refused() -> Result<()> {
    let strategy = r#"{"format": "slotgrad-strategy", "version": 1, "strategy": {"data": 2, "tensor": 2, "stage_starts": ["1"],
        "micro_batches": 4, "splits": [["0", "outputs"]], "sharded": ["*"], "recomputed": ["1"]}}"#;
    let built = Strategy::new()
        .data(2)
        .tensor(2)
        .stage_at("1")
        .micro_batches(4)
        .split("0", Split::Outputs)
        .shard("*")
        .recompute("1");
    assert_eq!(Strategy::from_json(&format!("\u{feff}{strategy}"))?, built);
    let link = |bandwidth| format!(r#"{{"latency": {{"secs": 0, "nanos": 2000}}, "bandwidth": {bandwidth}}}"#);
    let text = format!(
        r#"{{"format": "slotgrad-machine", "version": 1, "machine": {{"nodes": 2, "devices_per_node": 4, "overlap": 1, "within": {}, "between": {},
        "device": {{"name": "described", "memory": 99, "flops": 5e10, "bandwidth": 2e10, "launch": {{"secs": 0, "nanos": 5000}}}}}}}}"#,
        link("4e9"),
        link("1e9")
    );
    assert_eq!(Machine::from_json(&text)?, machine(2, 4, 99, 4e9));
    assert_fails(Machine::from_json(&text.replace("1e9", "0")), ErrorKind::Setting, &["between nodes", "positive"]);
    assert_fails(Machine::from_json(&text.replace(": 2,", ": 9999999,")), ErrorKind::Setting, &["2^20"]);
    assert_fails(Machine::from_json(strategy), ErrorKind::Format, &["not a slotgrad machine"]);
    assert_fails(
        Strategy::from_json(&strategy.replace("\"data\": 2", "\"data\": 0")),
        ErrorKind::Setting,
        &["at least 1"],
    );
    Ok(())
}

#[test]
fn a_strategy_is_printed_and_drawn_with_its_names_as_text() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.input("x", (Batch.up_to(4), Feature.of(4))).1;
    x.linear("<b>&", Feature.of(4)).linear("last", Feature.of(4)).output();
    let strategy =
        Strategy::new().tensor(2).stage_at("last").split("<b>&", Split::Outputs).shard("h.9.up").shard("h.10.up");
    assert!(
        strategy.to_string().ends_with("stages start at: last\noutputs split: <b>&\nsharded: 2 of h.*.up"),
        "{strategy}"
    );
    let graph = g.build()?;
    assert_fails(strategy.to_svg(&graph), ErrorKind::Name, &["no layer is named `h.9.up`"]);
    let picture = Strategy::new().tensor(2).stage_at("last").split("<b>&", Split::Outputs).to_svg(&graph)?;
    assert!(
        picture.contains(">&lt;b&gt;&amp;.weight<") && picture.contains(">outputs split<") && !picture.contains("<b>")
    );
    assert_eq!(picture.matches("<rect x=").count(), 4);
    Ok(())
}
