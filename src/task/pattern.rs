//! The axes and element types that a slot admits.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ElementType;

/// One entry of a slot's axes. Entries of one name are tied: they stand for the same axes, of the same sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    /// The parameter or the axis.
    pub name: String,
    /// What the name stands for.
    pub kind: TermKind,
    /// Only the axes' names are tied here, and not their sizes.
    pub resized: bool,
}

/// What a [`Term`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TermKind {
    /// Any number of leading axes.
    Shape,
    /// Any one axis.
    Axis,
    /// The axis of this name.
    Named,
}

/// The element types that a slot admits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ElementPattern {
    /// This one.
    Exact(ElementType),
    /// Any of a kind, but the same wherever this parameter stands.
    Parameter(String, ElementKind),
}

/// The bound of an element parameter, named after its trait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ElementKind {
    Element,
    Number,
    Float,
    Integer,
}

impl ElementPattern {
    pub(crate) fn admits(&self, element: ElementType) -> bool {
        match self {
            Self::Exact(exact) => *exact == element,
            Self::Parameter(_, ElementKind::Element) => true,
            Self::Parameter(_, ElementKind::Number) => element.is_float() || element.is_integer(),
            Self::Parameter(_, ElementKind::Float) => element.is_float(),
            Self::Parameter(_, ElementKind::Integer) => element.is_integer(),
        }
    }

    pub(crate) fn exact(&self) -> Option<ElementType> {
        match self {
            Self::Exact(exact) => Some(*exact),
            Self::Parameter(..) => None,
        }
    }

    pub(crate) fn may_be_float(&self) -> bool {
        match self {
            Self::Exact(exact) => exact.is_float(),
            Self::Parameter(..) => self.admits(ElementType::F32),
        }
    }

    /// The type in which a host kernel sees a tensor of `element`: numbers of a generic type are widened.
    pub(crate) fn seen_as(&self, element: ElementType) -> ElementType {
        match self {
            Self::Exact(_) | Self::Parameter(_, ElementKind::Element) => element,
            Self::Parameter(..) if element.is_float() => ElementType::F32,
            Self::Parameter(..) => ElementType::I64,
        }
    }
}

impl fmt::Display for ElementPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(element) => element.fmt(f),
            Self::Parameter(_, kind) => write!(f, "{kind:?}"),
        }
    }
}

/// Prints a slot's axes: `(..L, In)`, with `~` before a resized entry.
pub(crate) struct Pattern<'a>(pub &'a [Term]);

impl fmt::Display for Pattern<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|term| {
            let (spread, resized) = (term.kind == TermKind::Shape, term.resized);
            format!("{}{}{}", if spread { ".." } else { "" }, if resized { "~" } else { "" }, term.name)
        });
        write!(f, "({})", terms.collect::<Vec<_>>().join(", "))
    }
}
