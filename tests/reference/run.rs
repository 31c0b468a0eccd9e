//! Runs a case, and compares what comes out with what it expects.

use std::collections::BTreeMap;

use libtest_mimic::Failed;
use slotgrad::optim::Optimizer;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Kind;
use slotgrad::{ErrorKind, Optimization};

use crate::case::{Case, Data, Role, Training};
use crate::model::{self, Holders};

#[derive(Clone, Copy)]
pub struct Backend {
    pub name: &'static str,
    pub device: fn() -> Result<Device>,
    optimizations: &'static [Optimization],
    is_traced: bool,
}

impl Backend {
    const CPU: Self = Self { name: "cpu", device: Device::cpu, optimizations: Optimization::ALL, is_traced: false };

    pub const ON_HOST: &[Self] = &[
        Self { name: "interpreter", device: || Ok(Device::interpreter()), optimizations: &[], is_traced: false },
        Self::CPU,
        Self { name: "traced", is_traced: true, ..Self::CPU },
    ];

    pub fn on_gpu() -> [Self; 3] {
        let [name, traced, plain] = match crate::test_gpu::is_wgpu() {
            true => ["wgpu", "wgpu_traced", "wgpu_plain"],
            false => ["cuda", "cuda_traced", "cuda_plain"],
        };
        let fused = Self { name, device: || crate::test_gpu::build(Device::builder(), false), ..Self::CPU };
        let device = || crate::test_gpu::build(Device::builder(), true);
        [
            fused,
            Self { name: traced, is_traced: true, ..fused },
            Self { name: plain, device, optimizations: &[], is_traced: false },
        ]
    }
}

/// By the names that a case gives them: each tensor's sizes if the library states them, and its values.
pub type Results = BTreeMap<String, (Option<Vec<usize>>, Data)>;

pub fn check(case: &Case, backend: Backend) -> Result<(), Failed> {
    let results = match (run(case, backend), case.refused) {
        (Ok(results), false) => results,
        (Ok(_), true) => return Err("this should have been refused".into()),
        // Any other kind would tell of a slip in the translation.
        (Err(error), true) if matches!(error.kind(), ErrorKind::Size | ErrorKind::Index | ErrorKind::Setting) => {
            return Ok(());
        }
        (Err(error), _) => return Err(error.into()),
    };
    assert!(!case.tolerances.is_empty(), "the case compares nothing");
    for (key, &tolerance) in &case.tolerances {
        let ((sizes, got), wanted) = (&results[key], &case.tensors[key]);
        let (got, values) = (got.widened(), wanted.data.widened());
        if got.len() != values.len() || sizes.as_ref().is_some_and(|sizes| *sizes != wanted.sizes) {
            return Err(
                format!("`{key}` has {} values and the sizes {sizes:?}, not {:?}", got.len(), wanted.sizes).into()
            );
        }
        let is_close = |at: usize| (got[at] - values[at]).abs() <= tolerance;
        if let Some(at) = (0..got.len()).find(|&at| !is_close(at)) {
            return Err(format!("`{key}`[{at}] is {}, but should be {} ± {tolerance}", got[at], values[at]).into());
        }
    }
    Ok(())
}

fn run(case: &Case, backend: Backend) -> Result<Results> {
    let mut run = Run { case, backend, holders: Holders::new(), results: Results::new() };
    let Some(training) = &case.train else {
        return if backend.is_traced { run.differentiate_traced() } else { run.differentiate() }.map(|()| run.results);
    };
    let (options, rate) = (&training.options, training.options.get("lr"));
    let ([beta1, beta2], decay) = (options.or("betas", [0.9, 0.999]), |default| options.or("weight_decay", default));
    let (momentum, eps) = (options.or("momentum", 0.0), |default| options.or("eps", default));
    match training.optimizer.as_str() {
        "sgd" => {
            let sgd = Sgd::new(rate).momentum(momentum).dampening(options.or("dampening", 0.0));
            run.train(training, sgd.nesterov(options.or("nesterov", false)).weight_decay(decay(0.0)))
        }
        "adam" => run.train(training, Adam::new(rate).betas(beta1, beta2).eps(eps(1e-8)).weight_decay(decay(0.0))),
        "adamw" => run.train(training, AdamW::new(rate).betas(beta1, beta2).eps(eps(1e-8)).weight_decay(decay(0.01))),
        "rmsprop" => {
            let rms_prop = RmsProp::new(rate).alpha(options.or("alpha", 0.99)).eps(eps(1e-8)).momentum(momentum);
            run.train(training, rms_prop.centered(options.or("centered", false)).weight_decay(decay(0.0)))
        }
        "adagrad" => {
            let adagrad = Adagrad::new(rate).rate_decay(options.or("lr_decay", 0.0));
            run.train(training, adagrad.eps(eps(1e-10)).weight_decay(decay(0.0)))
        }
        other => panic!("there is no optimizer `{other}`"),
    }?;
    Ok(run.results)
}

pub struct Run<'c> {
    pub case: &'c Case,
    pub backend: Backend,
    pub holders: Holders,
    pub results: Results,
}

impl<'c> Run<'c> {
    /// A session on the backend, with the case's weights and states.
    fn start<K: Kind>(&self, builder: SessionBuilder<K>) -> Result<Session<K>> {
        let mut session = builder.device((self.backend.device)()?).optimizations(self.backend.optimizations).build()?;
        self.fill(|name, values| session.set_weight(name, values));
        Ok(session)
    }

    /// Sets each weight and state to the case's values.
    pub fn fill(&self, mut set: impl FnMut(&str, &[f32]) -> Result<()>) {
        for (value, holders) in &self.holders {
            let values = self.case.given(value).floats();
            for (holder, part) in holders.iter().zip(values.chunks(values.len().div_ceil(holders.len()).max(1))) {
                set(holder, part).expect("the graph has the weight");
            }
        }
    }

    fn build(&mut self) -> Result<Graph> {
        let graph;
        (graph, self.holders) = model::build(self.case)?;
        Ok(graph)
    }

    /// Reads each weight or state for which the case expects a tensor `prefix/NAME`.
    pub fn collect(&mut self, prefix: &str, read: impl Fn(&str) -> Result<Vec<f32>>) -> Result<()> {
        for (value, holders) in &self.holders {
            let key = format!("{prefix}/{value}");
            if self.case.tolerances.contains_key(&key) {
                let parts = holders.iter().map(|holder| read(holder)).collect::<Result<Vec<_>>>()?;
                self.results.insert(key, (None, Data::Floats(parts.concat())));
            }
        }
        Ok(())
    }

    fn differentiate(&mut self) -> Result<()> {
        let (case, mut seeds, graph) = (self.case, Seeds::new(), self.build()?);
        let mut session = self.start(Session::gradient(graph.clone()))?;
        let step = session.forward(&Feed::new())?;
        for name in &case.outputs {
            let key = format!("out/{name}");
            macro_rules! read {
                ($kind:ident) => {{
                    let values = step.get(graph.output(name)?)?;
                    (Some(values.sizes().to_vec()), Data::$kind(values.to_vec()))
                }};
            }
            let result = match case.tensors.get(&key).map(|wanted| &wanted.data) {
                Some(Data::Floats(_)) => read!(Floats),
                Some(Data::Integers(_)) => read!(Integers),
                Some(Data::Flags(_)) => read!(Flags),
                None => continue,
            };
            self.results.insert(key, result);
            if let Some(seed) = case.tensors.get(&format!("seed/{name}")) {
                seeds = seeds.with(graph.output::<f32>(name)?, seed.floats());
            }
        }
        if case.tensors.keys().any(|key| key.starts_with("seed/")) {
            let step = step.backward_from(&seeds)?;
            self.collect("grad", |weight| step.gradient(weight))?;
        } else {
            drop(step);
        }
        self.collect("after", |state| session.weights().get(state))
    }

    fn feed(&self, graph: &Graph, batch: usize) -> Result<Feed<'c>> {
        let mut feed = Feed::new();
        for (name, _) in self.case.roles.iter().filter(|(_, role)| **role == Role::Batch) {
            let given = self.case.given(name);
            let range = given.batch(batch);
            feed = match &given.data {
                Data::Floats(values) => feed.with(graph.input::<f32>(name)?, &values[range]),
                Data::Integers(values) => feed.with(graph.input::<i64>(name)?, &values[range]),
                Data::Flags(values) => feed.with(graph.input::<bool>(name)?, &values[range]),
            };
        }
        Ok(feed)
    }

    fn train(&mut self, training: &Training, optimizer: impl Optimizer) -> Result<()> {
        if self.backend.is_traced {
            return self.train_traced(training, optimizer);
        }
        let graph = self.build()?;
        let loss = graph.output::<f32>(&self.case.outputs[0])?;
        let mut session = self.start(Session::builder(graph.clone()).loss(loss).optimizer(optimizer))?;
        let feeds = (0..training.batches).map(|batch| self.feed(&graph, batch)).collect::<Result<Vec<_>>>()?;
        let mut losses = Vec::new();
        for group in feeds.chunks(training.accumulate) {
            let first = session.forward(&group[0])?;
            losses.push(first.scalar(loss)?);
            let mut step = first.backward()?;
            for feed in &group[1..] {
                let next = step.accumulate(feed)?;
                losses.push(next.scalar(loss)?);
                step = next.backward()?;
            }
            if let Some(limit) = training.clip_norm {
                step = step.clip_norm(limit);
            }
            step.update()?;
        }
        self.results.insert("losses".to_owned(), (None, Data::Floats(losses)));
        self.collect("after", |weight| session.weights().get(weight))
    }
}
