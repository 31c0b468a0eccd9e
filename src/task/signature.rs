//! An operator's signature as a value, and the task signatures that follow from it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::pattern::{ElementKind, ElementPattern, Pattern, Term};

/// Everything that `#[operator]` declared: the slots, with their roles, axes and flags, and the run-time arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signature {
    name: String,
    version: u32,
    slots: Vec<Slot>,
    arguments: Vec<(String, Argument)>,
}

/// A named place for a tensor in a [`Signature`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot {
    name: String,
    role: Role,
    arity: Arity,
    pub(crate) axes: Vec<Term>,
    pub(crate) element: ElementPattern,
    pub(crate) flags: Vec<Flag>,
}

/// What a slot is for. Its permissions follow from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Read-only data.
    Input,
    /// Read-only data that is usually learned.
    Weight,
    /// Data that forward changes in place, and that lasts from step to step.
    State,
    /// Axes and sizes, with no data.
    Size,
    /// A result, write-only until it has been filled.
    Output,
    /// Working memory for one pass, sized by the kernel.
    Scratch,
    /// What forward writes for backward to read, sized by the kernel.
    Stash,
}

/// How many tensors a slot takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Arity {
    /// Exactly one.
    One,
    /// One or none.
    Optional,
    /// One or more.
    Variadic,
}

/// A flag of a slot. Those with a name in them refer to another slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Flag {
    Saved,
    SavedFor(String),
    NoGrad,
    Logits,
    Probabilities,
    LogProbabilities,
    Positive,
    Target,
    NonNegative,
    Bounded,
    Normalised,
    InPlace(String),
    GradInPlace(String),
    PassesGrad,
}

/// The type of a run-time argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Argument {
    Mode,
    StepCount,
    Random,
}

/// What one task of an operator may touch. It is inferred from the [`Signature`], never written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskSignature {
    name: String,
    entries: Vec<(String, Permission)>,
}

/// What a task may do with a value or a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Permission {
    /// See its sizes only.
    Sizes,
    /// Read it.
    Read,
    /// Fill it.
    Write,
    /// Read and change it.
    ReadWrite,
    /// Add to it.
    Add,
}

impl Signature {
    #[doc(hidden)]
    pub fn declare(name: &str, version: u32, slots: Vec<Slot>, arguments: &[(&str, Argument)]) -> Self {
        let arguments = arguments.iter().map(|&(name, kind)| (name.to_owned(), kind)).collect();
        Self { name: name.to_owned(), version, slots, arguments }
    }

    /// The operator's name, under which graphs save it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The version of the operator's attributes.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The slots, in the order of their declaration.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Whether a gradient can flow from an output to an input or a weight.
    pub fn is_differentiable(&self) -> bool {
        let any = |wanted: fn(Role) -> bool| self.slots.iter().any(|slot| wanted(slot.role) && slot.has_gradient());
        any(Role::is_read) && any(|role| role == Role::Output)
    }

    /// What the kernel's `init` sees: the sizes of every tensor, and the mode if it is an argument.
    pub fn init(&self) -> TaskSignature {
        let slots = self.slots.iter().map(|slot| (slot.name.clone(), Permission::Sizes));
        let mode = self.arguments.iter().filter(|(_, kind)| *kind == Argument::Mode);
        self.task("init", slots.chain(mode.map(|(name, _)| (name.clone(), Permission::Read))))
    }

    /// What forward may touch.
    pub fn forward(&self) -> TaskSignature {
        let slots = self.slots.iter().filter_map(|slot| {
            let permission = match slot.role {
                Role::Input | Role::Weight => Permission::Read,
                Role::Output | Role::Stash => Permission::Write,
                Role::State | Role::Scratch => Permission::ReadWrite,
                Role::Size => return None,
            };
            Some((slot.name.clone(), permission))
        });
        self.task("forward", slots.chain(self.argument_entries()))
    }

    /// What backward may touch: it reads what is saved or stashed and the gradients of the outputs, and adds to the
    /// gradients of inputs and weights. `None` if the operator is not differentiable.
    pub fn backward(&self) -> Option<TaskSignature> {
        let values = self.slots.iter().filter_map(|slot| match slot.role {
            Role::Scratch => Some((slot.name.clone(), Permission::ReadWrite)),
            role => (role == Role::Stash || slot.is_saved()).then(|| (slot.name.clone(), Permission::Read)),
        });
        let gradients = self.slots.iter().filter(|slot| slot.has_gradient()).map(|slot| {
            (format!("{}.grad", slot.name), if slot.role == Role::Output { Permission::Read } else { Permission::Add })
        });
        self.is_differentiable().then(|| self.task("backward", values.chain(gradients).chain(self.argument_entries())))
    }

    fn argument_entries(&self) -> impl Iterator<Item = (String, Permission)> {
        self.arguments.iter().map(|(name, _)| (name.clone(), Permission::Read))
    }

    fn task(&self, pass: &str, entries: impl Iterator<Item = (String, Permission)>) -> TaskSignature {
        TaskSignature { name: format!("{}.{pass}", self.name), entries: entries.collect() }
    }

    pub(crate) fn position(&self, slot: &str) -> Option<usize> {
        self.slots.iter().position(|each| each.name == slot)
    }

    pub(crate) fn takes(&self, argument: Argument) -> bool {
        self.arguments.iter().any(|(_, kind)| *kind == argument)
    }
}

impl Slot {
    #[doc(hidden)]
    pub fn declare(
        name: &str,
        role: Role,
        arity: Arity,
        axes: Vec<Term>,
        element: ElementPattern,
        flags: Vec<Flag>,
    ) -> Self {
        Self { name: name.to_owned(), role, arity, axes, element, flags }
    }

    /// The name of the slot.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it is for.
    pub fn role(&self) -> Role {
        self.role
    }

    /// How many tensors it takes.
    pub fn arity(&self) -> Arity {
        self.arity
    }

    /// Whether its value may be kept for backward.
    pub fn is_saved(&self) -> bool {
        self.flags.iter().any(|flag| matches!(flag, Flag::Saved | Flag::SavedFor(_)))
    }

    /// Whether a floating-point tensor in this slot has a gradient.
    pub fn has_gradient(&self) -> bool {
        (self.role.is_read() || self.role == Role::Output) && self.element.may_be_float() && !self.has(&Flag::NoGrad)
    }

    /// A slot for any number of tensors of any types, as used by the internal nodes that only the graph passes
    /// understand.
    pub(crate) fn untyped(name: &str, role: Role, has_gradient: bool) -> Self {
        let element = ElementPattern::Parameter("E".to_owned(), ElementKind::Element);
        let flags = Vec::from_iter((!has_gradient).then_some(Flag::NoGrad));
        Self::declare(name, role, Arity::Variadic, Vec::new(), element, flags)
    }

    pub(crate) fn has(&self, flag: &Flag) -> bool {
        self.flags.contains(flag)
    }
}

impl Role {
    /// Whether the caller binds slots of this role.
    pub(crate) fn is_bound(self) -> bool {
        matches!(self, Self::Input | Self::Weight | Self::State | Self::Size)
    }

    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Input | Self::Weight)
    }

    pub(crate) fn is_hidden(self) -> bool {
        matches!(self, Self::Scratch | Self::Stash)
    }
}

impl TaskSignature {
    /// Each slot, gradient (`x.grad`) and argument that the task may touch, with its permission.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Permission)> {
        self.entries.iter().map(|(name, permission)| (name.as_str(), *permission))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slots = self.slots.iter().map(Slot::to_string);
        let arguments = self.arguments.iter().map(|(name, kind)| format!("argument {name}: {kind:?}"));
        write!(f, "{}({})", self.name, slots.chain(arguments).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.role)?;
        if !self.flags.is_empty() {
            write!(f, "({})", self.flags.iter().map(Flag::to_string).collect::<Vec<_>>().join(", "))?;
        }
        let mark = match self.arity {
            Arity::One => "",
            Arity::Optional => "?",
            Arity::Variadic => "+",
        };
        write!(f, " {}{mark}: ", self.name)?;
        match self.role {
            Role::Size => write!(f, "{}", Pattern(&self.axes)),
            Role::Scratch | Role::Stash => write!(f, "[{}]", self.element),
            _ => write!(f, "{} {}", self.element, Pattern(&self.axes)),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Saved => f.write_str("saved"),
            Self::SavedFor(slot) => write!(f, "saved for {slot}"),
            Self::NoGrad => f.write_str("no_grad"),
            Self::Logits => f.write_str("logits"),
            Self::Probabilities => f.write_str("probabilities"),
            Self::LogProbabilities => f.write_str("log_probabilities"),
            Self::Positive => f.write_str("positive"),
            Self::Target => f.write_str("target"),
            Self::NonNegative => f.write_str("non_negative"),
            Self::Bounded => f.write_str("bounded"),
            Self::Normalised => f.write_str("normalised"),
            Self::InPlace(slot) => write!(f, "in place of {slot}"),
            Self::GradInPlace(slot) => write!(f, "grad in place of {slot}"),
            Self::PassesGrad => f.write_str("passes_grad"),
        }
    }
}

impl fmt::Display for TaskSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.entries().map(|(name, permission)| format!("{name}: {permission}")).collect();
        write!(f, "{}({})", self.name, entries.join(", "))
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sizes => "sizes",
            Self::Read => "read",
            Self::Write => "write",
            Self::ReadWrite => "read-write",
            Self::Add => "add",
        })
    }
}
