//! What an `#[operator]` declaration says.

use syn::{Attribute, Ident, LitStr, Path, Visibility};

pub struct Declaration {
    pub options: Options,
    pub documentation: Vec<Attribute>,
    pub visibility: Visibility,
    /// The name of the call builder.
    pub call: Ident,
    pub parameters: Vec<Parameter>,
    pub slots: Vec<Slot>,
    pub arguments: Vec<Argument>,
}

/// The contents of `#[operator(..)]`.
pub struct Options {
    /// The type that holds the attributes.
    pub operator: Path,
    pub name: LitStr,
    pub version: u32,
    pub kernel: Option<Path>,
    /// The author implements `Rules`.
    pub rules: bool,
    /// The author implements `ViewRule`, and there is no kernel.
    pub view: bool,
    /// The author implements `Define`, and needs no kernel.
    pub defined: bool,
    /// The author implements `Derive`.
    pub derived: bool,
    /// The kernel has no backward, and the definition runs wherever one may be needed.
    pub predicts: bool,
    pub no_grad: bool,
}

pub struct Parameter {
    pub name: Ident,
    pub kind: Kind,
}

/// What a type parameter stands for. Each variant is named after the bound that selects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Shape,
    Axis,
    Element,
    Number,
    Float,
    Integer,
}

pub struct Slot {
    pub name: Ident,
    pub documentation: Vec<Attribute>,
    pub role: Role,
    pub arity: Arity,
    pub axes: Vec<Term>,
    pub element: Element,
    pub flags: Vec<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    Weight,
    State,
    Size,
    Output,
    Scratch,
    Stash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    One,
    Optional,
    Variadic,
}

/// One entry of a slot's axes.
pub struct Term {
    pub path: Path,
    /// `None` for an axis declared with `axes!`.
    pub kind: Option<Kind>,
    /// The name is tied to the other uses, but the size is not.
    pub resized: bool,
}

pub enum Element {
    Exact(Ident),
    Parameter(Ident, Kind),
}

pub struct Flag {
    pub name: Ident,
    /// The slot in `saved(for = slot)` or `in_place = slot`.
    pub slot: Option<Ident>,
}

/// A run-time value that the kernel asks for.
pub struct Argument {
    pub name: Ident,
    pub kind: Ident,
}

impl Role {
    /// Whether the caller binds slots of this role.
    pub fn is_bound(self) -> bool {
        matches!(self, Self::Input | Self::Weight | Self::State | Self::Size)
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Input | Self::Weight)
    }

    pub fn is_hidden(self) -> bool {
        matches!(self, Self::Scratch | Self::Stash)
    }

    pub fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Element {
    pub fn may_be_float(&self) -> bool {
        match self {
            Self::Exact(name) => name == "f32" || name == "bf16" || name == "f16",
            Self::Parameter(_, kind) => *kind != Kind::Integer,
        }
    }
}

impl Term {
    /// The type parameter that this is, if it is one.
    pub fn parameter(&self) -> Option<&Ident> {
        self.kind.and(self.path.get_ident())
    }
}

impl Slot {
    pub fn flag(&self, name: &str) -> Option<&Flag> {
        self.flags.iter().find(|flag| flag.name == name)
    }

    pub fn label(&self) -> String {
        syn::ext::IdentExt::unraw(&self.name).to_string()
    }
}

impl Declaration {
    /// Whether a gradient can flow through `slot`.
    pub fn has_gradient(&self, slot: &Slot) -> bool {
        (slot.role.is_read() || slot.role == Role::Output)
            && slot.element.may_be_float()
            && slot.flag("no_grad").is_none()
            && !self.options.no_grad
    }

    pub fn is_differentiable(&self) -> bool {
        let any = |wanted: fn(Role) -> bool| self.slots.iter().any(|slot| wanted(slot.role) && self.has_gradient(slot));
        any(Role::is_read) && any(|role| role == Role::Output)
    }

    /// Whether the operator has a kernel for the host.
    pub fn has_kernel(&self) -> bool {
        self.options.kernel.is_some() || !(self.options.view || self.options.defined)
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.role == Role::Output)
    }

    pub fn bound_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.role.is_bound())
    }
}
