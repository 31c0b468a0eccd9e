//! A node as its rule sees it: its inputs and its attributes, checked as they are read.

use std::cell::RefCell;

use rten_onnx::onnx::{AttributeProto, DataType, GraphProto, NodeProto};

use super::context::Context;
use super::scope::{Item, Scope};
use super::value::Value;
use crate::Result;
use crate::error::{bail, ensure, listed};
use crate::onnx::tensor::Kind;
use crate::task::layout::are_distinct;

/// The most that a window's size, a stride, a number of heads or the like can be, so that their products cannot overflow.
const MOST: i64 = 1 << 20;

pub(super) struct Node<'n, 'g> {
    proto: &'n NodeProto,
    pub scope: &'n Scope<'n, 'g>,
    pub context: &'g Context<'g>,
    pub opset: i64,
    pub inputs: Vec<Option<Item<'g>>>,
    /// The attributes that the rule has asked for. Any other would be ignored, so it is an error.
    read: RefCell<Vec<&'static str>>,
}

impl<'n, 'g> Node<'n, 'g> {
    pub fn new(proto: &'n NodeProto, scope: &'n Scope<'n, 'g>, inputs: Vec<Option<Item<'g>>>) -> Self {
        Self { proto, scope, context: scope.context, opset: scope.shared.model.opset, inputs, read: RefCell::default() }
    }

    /// Fails if the rule, which has given so many `results`, has left an attribute or an output out.
    pub fn check_all_read(&self, results: usize) -> Result<()> {
        let names = self.proto.attribute.iter().map(|own| own.name.as_deref().unwrap_or_default());
        let unread = Vec::from_iter(names.filter(|name| !self.read.borrow().contains(name)));
        ensure!(unread.is_empty(), Unsupported, "slotgrad does not know its attributes {}", listed(unread));
        ensure!(
            !(results..self.output_count()).any(|output| self.wants(output)),
            Unsupported,
            "slotgrad gives only {results} of its outputs"
        );
        Ok(())
    }

    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    pub fn wants(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn optional(&self, slot: usize) -> Result<Option<Value<'g>>> {
        self.inputs.get(slot).and_then(Option::as_ref).map(Item::tensor).transpose()
    }

    pub fn input(&self, slot: usize) -> Result<Value<'g>> {
        match self.optional(slot)? {
            Some(value) => Ok(value),
            None => bail!(Format, "it lacks its input {slot}"),
        }
    }

    /// An input that must have a number of axes in this range.
    pub fn ranked(&self, slot: usize, ranks: impl std::ops::RangeBounds<usize>) -> Result<Value<'g>> {
        let value = self.input(slot)?;
        ensure!(ranks.contains(&value.rank()), Size, "its input {slot} cannot have {} axes", value.rank());
        Ok(value)
    }

    /// All inputs, of which there is at least one.
    pub fn all(&self) -> Result<Vec<Value<'g>>> {
        (0..self.inputs.len().max(1)).map(|slot| self.input(slot)).collect()
    }

    pub fn attribute(&self, name: &'static str) -> Option<&'n AttributeProto> {
        self.read.borrow_mut().push(name);
        self.proto.attribute.iter().find(|own| own.name.as_deref() == Some(name))
    }

    /// Notes that these attributes make no difference here.
    pub fn ignore(&self, names: &[&'static str]) {
        self.read.borrow_mut().extend(names);
    }

    /// Some writers leave a value of 0 out.
    pub fn maybe_int(&self, name: &'static str) -> Option<i64> {
        self.attribute(name).map(|own| own.i.unwrap_or(0))
    }

    pub fn int(&self, name: &'static str, default: i64) -> i64 {
        self.maybe_int(name).unwrap_or(default)
    }

    pub fn flag(&self, name: &'static str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn maybe_float(&self, name: &'static str) -> Option<f32> {
        self.attribute(name).map(|own| own.f.unwrap_or(0.0))
    }

    pub fn float(&self, name: &'static str, default: f32) -> f32 {
        self.maybe_float(name).unwrap_or(default)
    }

    /// One of some `words`, of which the first is the default.
    pub fn word(&self, name: &'static str, words: &[&'static str]) -> Result<&'static str> {
        let given = self.attribute(name).and_then(|own| own.s.as_deref()).unwrap_or(words[0]);
        match words.iter().find(|&&word| word == given) {
            Some(word) => Ok(word),
            None => bail!(Unsupported, "its `{name}` is `{given}`, and slotgrad has {}", listed(words)),
        }
    }

    pub fn kind(&self, name: &'static str) -> Result<Option<Kind>> {
        self.maybe_int(name)
            .filter(|&code| code != 0)
            .map(|code| Kind::of(DataType(code.try_into().unwrap_or(0))))
            .transpose()
    }

    pub fn graph(&self, name: &'static str) -> Result<&'n GraphProto> {
        match self.attribute(name).and_then(|own| own.g.as_ref()) {
            Some(graph) => Ok(graph),
            None => bail!(Format, "it lacks its `{name}`"),
        }
    }

    /// A number of things that is at least 1.
    pub fn count(&self, name: &'static str, default: Option<usize>) -> Result<usize> {
        match (self.maybe_int(name), default) {
            (Some(count), _) => bounded(name, count, 1),
            (None, Some(default)) => Ok(default),
            (None, None) => bail!(Format, "it lacks its `{name}`"),
        }
    }

    /// So many numbers, each at least `least`, which is also the default.
    pub fn counts(&self, name: &'static str, length: usize, least: usize) -> Result<Vec<usize>> {
        let Some(given) = self.attribute(name).filter(|own| !own.ints.is_empty()) else {
            return Ok(vec![least; length]);
        };
        ensure!(given.ints.len() == length, Format, "its `{name}` has {} numbers, not {length}", given.ints.len());
        given.ints.iter().map(|&count| bounded(name, count, least as i64)).collect()
    }

    /// The integers in an input, or else in the attribute that held them in earlier opsets.
    pub fn list(&self, slot: usize, name: &'static str) -> Result<Option<Vec<i64>>> {
        let attribute = self.attribute(name).map(|own| own.ints.clone());
        Ok(self.optional(slot)?.map(Value::known_integers).transpose()?.or(attribute))
    }

    /// The attribute `axis`, as a position among so many.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        position(self.int("axis", default), rank)
    }

    /// The input or the attribute `axes`, as different positions among so many.
    pub fn axes(&self, slot: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.list(slot, "axes")?.map(|axes| positions(&axes, rank)).transpose()
    }
}

pub(super) fn bounded(name: &str, count: i64, least: i64) -> Result<usize> {
    ensure!((least..=MOST).contains(&count), Size, "its `{name}` has {count}, but must lie between {least} and {MOST}");
    Ok(count as usize)
}

/// A negative axis counts from the end.
pub(super) fn position(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), Size, "there is no position {axis} among {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

pub(super) fn positions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let found = axes.iter().map(|&axis| position(axis, rank)).collect::<Result<Vec<_>>>()?;
    ensure!(found.len() <= rank && are_distinct(&found), Size, "the axes {axes:?} must all differ");
    Ok(found)
}
