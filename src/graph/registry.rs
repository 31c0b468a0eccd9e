//! Operators by name.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt;

use super::construct::Construct;
use super::number_text;
use crate::error::{bail, ensure};
use crate::task::erased::{self, Instantiate};
use crate::task::{BackwardKernel, Cpu, DeviceKind, DynOperator, Kernel, OldAttributes, Operator, Signature};
use crate::{Error, ErrorKind, Result};

/// The operators that a graph can be loaded with, and their kernels for devices other than the host. Building a graph
/// and running it on the host needs no registry.
///
/// `Display` lists each operator's init, forward and inferred backward signature.
///
/// ```
/// let registry = slotgrad::Registry::builtin();
/// let backward = registry.signature("tanh")?.backward().expect("tanh is differentiable");
/// assert_eq!(backward.to_string(), "tanh.backward(y: read, x.grad: add, y.grad: read)");
/// # slotgrad::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Registry {
    operators: BTreeMap<&'static str, Entry>,
    /// The registered kernels, keyed by the operator's type and the device's type.
    pub(crate) kernels: BTreeMap<[TypeId; 2], Instantiate>,
}

#[derive(Clone, Copy)]
struct Entry {
    signature: &'static Signature,
    /// `None` for a view or an operator with a definition, which need no kernel.
    operator: Option<TypeId>,
    load: fn(OldAttributes) -> Result<DynOperator>,
}

/// Adds one of the library's own operators or kernels to a registry. Each file submits its own, so nothing lists them.
pub(crate) struct Builtin(pub fn(&mut Registry) -> Result<&mut Registry>);

inventory::collect!(Builtin);

/// Puts these operators in [`Registry::builtin`].
macro_rules! builtin {
    ($($operator:ty),+) => {
        $(inventory::submit!($crate::graph::registry::Builtin($crate::Registry::register::<$operator>));)+
    };
}

pub(crate) use builtin;

impl Registry {
    /// A registry of all built-in operators, to which others can be added.
    pub fn builtin() -> Self {
        let mut registry = Self { operators: BTreeMap::new(), kernels: BTreeMap::new() };
        for Builtin(add) in inventory::iter {
            add(&mut registry).expect("the built-in operators have different names");
        }
        registry
    }

    /// Adds an operator. It is an error if its name is taken.
    pub fn register<O: Operator>(&mut self) -> Result<&mut Self> {
        let signature = O::signature();
        let name = signature.name();
        ensure!(
            !self.operators.contains_key(name) && Construct::signature_named(name).is_none(),
            Name,
            "an operator `{name}` is already registered: prefix yours, as in `acme.{name}`"
        );
        let load = |saved: OldAttributes| {
            let is_current = saved.version == O::signature().version();
            Ok(if is_current { saved.parse::<O>()? } else { O::upgrade(saved)? }.erase())
        };
        self.operators
            .insert(name, Entry { signature, operator: O::host().needs_kernel().then(TypeId::of::<O>), load });
        Ok(self)
    }

    /// Gives a differentiable operator, anyone's, a kernel for a device other than the host. It replaces any other.
    pub fn register_kernel<K: BackwardKernel<Op: Operator>>(&mut self) -> Result<&mut Self> {
        self.add_kernel::<K>(erased::differentiable::<K>())
    }

    /// [`register_kernel`](Self::register_kernel) for an operator that has no backward.
    pub fn register_forward_kernel<K: Kernel<Op: Operator>>(&mut self) -> Result<&mut Self> {
        let (signature, fix) =
            (<K::Op as Operator>::signature(), "implement `BackwardKernel`, and call `register_kernel`");
        ensure!(signature.backward().is_none(), Kernel, "`{}` is differentiable: {fix}", signature.name());
        self.add_kernel::<K>(erased::forward_only::<K>())
    }

    fn add_kernel<K: Kernel<Op: Operator>>(&mut self, instantiate: Instantiate) -> Result<&mut Self> {
        let (name, device) = (<K::Op as Operator>::signature().name(), TypeId::of::<K::Device>());
        ensure!(device != TypeId::of::<Cpu>(), Kernel, "`{name}` carries its host kernel, which needs no registration");
        self.kernels.insert([TypeId::of::<K::Op>(), device], instantiate);
        Ok(self)
    }

    /// The names of the operators that cannot run on devices of the kind `D`.
    pub fn without_kernel<D: DeviceKind>(&self) -> impl Iterator<Item = &'static str> {
        let device = TypeId::of::<D>();
        let lacks = move |operator| device != TypeId::of::<Cpu>() && !self.kernels.contains_key(&[operator, device]);
        self.operators.iter().filter(move |(_, entry)| entry.operator.is_some_and(lacks)).map(|(&name, _)| name)
    }

    /// Every signature, in the order of the names.
    pub fn signatures(&self) -> impl Iterator<Item = &'static Signature> {
        self.operators.values().map(|entry| entry.signature)
    }

    /// The signature of the operator with this name.
    pub fn signature(&self, name: &str) -> Result<&'static Signature> {
        self.entry(name).map(|entry| entry.signature)
    }

    /// The operator with this name and these attributes, given as JSON: `null` for one that has none.
    pub fn operator(&self, name: &str, attributes: &str) -> Result<DynOperator> {
        let invalid =
            |cause| Error::new(ErrorKind::Format, format!("the attributes of `{name}` are not JSON: {cause}"));
        self.load(name, self.signature(name)?.version(), serde_json::from_str(attributes).map_err(invalid)?)
    }

    pub(crate) fn load(&self, name: &str, version: u32, attributes: serde_json::Value) -> Result<DynOperator> {
        let construct = Construct::signature_named(name);
        let known = construct.map_or_else(|| self.signature(name), Ok)?.version();
        ensure!(
            version <= known,
            Format,
            "`{name}` was saved as version {version}, but this program has version {known}: update it"
        );
        if construct.is_some() {
            return Construct::load(name, attributes).map(Into::into);
        }
        let saved = OldAttributes { version, value: number_text::from_json(attributes) };
        (self.entry(name)?.load)(saved).map_err(|error| error.within(format_args!("`{name}`")))
    }

    fn entry(&self, name: &str) -> Result<Entry> {
        match self.operators.get(name) {
            Some(entry) => Ok(*entry),
            None => bail!(
                Name,
                "there is no operator `{name}` in the registry: add it with `Registry::register`, and give that registry \
                 to `Session::load_with` or `Graph::from_json`"
            ),
        }
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signatures().try_for_each(|signature| {
            writeln!(f, "{signature}")?;
            let mut tasks = [signature.init(), signature.forward()].into_iter().chain(signature.backward());
            tasks.try_for_each(|task| writeln!(f, "    {task}"))
        })
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.operators.keys()).finish()
    }
}
