//! Gives planned sessions their memory: all of them, or none.

use foldhash::HashSet;

use super::model::Model;
use crate::{Device, Result};

/// The weights and states that have been counted, by their store and name.
pub(crate) type Counted<'a> = HashSet<(usize, &'a str)>;

/// The bytes that `model` would allocate on each of its devices: none for a weight that exists or has been counted.
pub(crate) fn new_bytes<'a>(model: &'a Model, counted: &mut Counted<'a>) -> Vec<usize> {
    let (engine, mut bytes) = (&model.engine, model.bytes_by_device());
    let (graph, weights) = (model.graph(), engine.weights.read());
    for (index, source) in graph.sources.iter().enumerate().filter(|(_, source)| source.is_stored()) {
        let exists = weights.find(&source.name).is_some() || weights.lent.contains_key(&source.name);
        if exists || !counted.insert((engine.weights.identity(), &source.name)) {
            bytes[engine.settings().placement.source(index)] -= graph.held_type(source).bytes();
        }
    }
    bytes
}

/// Fails unless the devices have room now for all of `models`.
pub(crate) fn check_room(models: &[Box<Model>], purpose: &str) -> Result<()> {
    let (mut needs, mut counted) = (Vec::<(&Device, usize)>::new(), Counted::default());
    for model in models {
        for (device, bytes) in model.engine.settings().devices.iter().zip(new_bytes(model, &mut counted)) {
            match needs.iter_mut().find(|(other, _)| other.is(device)) {
                Some((_, sum)) => *sum += bytes,
                None => needs.push((device, bytes)),
            }
        }
    }
    needs.into_iter().try_for_each(|(device, bytes)| device.check_room(bytes, purpose))
}

/// Allocates the memory of all `models`. If this fails, dropping the models leaves every device and every store of
/// weights as it was.
pub(crate) fn allocate(models: &mut [Box<Model>], purpose: &str) -> Result<()> {
    check_room(models, purpose)?;
    models.iter_mut().try_for_each(|model| model.allocate_own())?;
    // All stores stay locked, in an order that every thread agrees on, so that nobody sees a weight that is taken back.
    let mut stores = Vec::from_iter(models.iter().map(|model| model.engine.weights.clone()));
    stores.sort_by_key(|store| store.identity());
    stores.dedup_by_key(|store| store.identity());
    let mut tables = Vec::from_iter(stores.iter().map(|store| store.write()));
    let lengths = Vec::from_iter(tables.iter().map(|table| table.entries.len()));
    let linked = models.iter_mut().try_for_each(|model| {
        model.link(&mut tables[stores.partition_point(|store| store.identity() < model.engine.weights.identity())])
    });
    linked.inspect_err(|_| {
        for (table, length) in tables.iter_mut().zip(lengths) {
            table.retain(|position, _| position < length);
        }
    })
}
