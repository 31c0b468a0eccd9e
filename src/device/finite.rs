//! Keeps NaN and infinities out of the tensors that last from step to step.

use slotgrad_kernels::Engine;
use slotgrad_kernels::optimizer::sum_of_squares;

use super::{Buffer, Device};
use crate::task::ElementType;
use crate::task::span::Span;
use crate::{Error, ErrorKind, Result};

/// The new values of a state.
#[derive(Clone, Copy)]
pub(crate) struct NewState<'a> {
    pub name: &'a str,
    pub element: ElementType,
    /// It starts as an infinity, as a running maximum does, so only NaN is wrong in it.
    pub allows_infinity: bool,
    pub buffer: &'a Buffer,
}

/// The Euclidean norm of some `f32`. `None` unless they are all finite.
pub(crate) fn norm(engine: &Engine, bytes: &[u8]) -> Option<f64> {
    let squares = match bytemuck::try_cast_slice(bytes) {
        Ok(floats) => sum_of_squares(engine, floats),
        Err(_) => sum_of_squares(engine, &bytemuck::pod_collect_to_vec(bytes)),
    };
    Some(squares.sqrt()).filter(|norm| norm.is_finite())
}

/// The position and the value of the first element that is NaN, or else infinite where that is not allowed.
pub(crate) fn first_bad(
    engine: &Engine,
    element: ElementType,
    bytes: &[u8],
    allows_infinity: bool,
) -> Option<(usize, f32)> {
    if !element.is_float() || (element == ElementType::F32 && norm(engine, bytes).is_some()) {
        return None;
    }
    if let ElementType::Blocks(kind) = element {
        let mut values = vec![0.0; kind.count()];
        return bytes.chunks_exact(kind.bytes()).enumerate().find_map(|(index, block)| {
            element.floats(block).widen(0, &mut values);
            let is_spoiled = values.iter().fold(false, |is_spoiled, value| is_spoiled | !value.is_finite());
            is_spoiled.then_some((index * kind.count(), f32::NAN))
        });
    }
    let values = bytes.chunks_exact(element.bytes()).map(|each| element.read_as_f32(each));
    values.enumerate().find(|(_, value)| value.is_nan() || (value.is_infinite() && !allows_infinity))
}

/// The error for `what`, a state that would take this value.
pub(crate) fn spoiled(what: &str, value: &str) -> Error {
    let fix = "check the data for values that are missing or far too large";
    Error::new(ErrorKind::NonFinite, format!("{what} would become {value}, so nothing has been changed: {fix}"))
}

impl Device {
    /// Fails if one of the `states` is spoiled. If the check `is_deferred`, an accelerator may record a fault instead.
    pub(crate) fn check_states<'a>(
        &self,
        states: impl Iterator<Item = NewState<'a>> + Clone,
        is_deferred: bool,
    ) -> Result<()> {
        let remote = |state: &NewState<'_>| match state.buffer.into() {
            Span::Remote(remote) if state.element == ElementType::F32 && !state.allows_infinity => Some(remote),
            _ => None,
        };
        let tensors = Vec::from_iter(states.clone().filter_map(|state| remote(&state)));
        let accelerator = self.accelerator().filter(|_| !tensors.is_empty());
        let checked = accelerator.map_or(Ok(()), |accelerator| accelerator.check_states(&tensors, is_deferred));
        // Only the host can name the state.
        for state in states.filter(|state| state.element.is_float() && (checked.is_err() || remote(state).is_none())) {
            if let Some((_, value)) =
                first_bad(&self.host().engine, state.element, state.buffer.bytes()?, state.allows_infinity)
            {
                return Err(spoiled(&format!("the state `{}`", state.name), &value.to_string()));
            }
        }
        checked
    }
}
