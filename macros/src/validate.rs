//! Checks that the parts of a [`Declaration`] agree with each other.

use syn::{Error, Ident, Result};

use crate::declaration::{Arity, Declaration, Element, Flag, Role, Slot};

pub fn declaration(declaration: &Declaration) -> Result<()> {
    let options = &declaration.options;
    let name = options.name.value();
    if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter)) {
        return Err(Error::new(options.name.span(), "an operator's name is made of letters, digits, `.`, `_` and `-`"));
    }
    if !declaration.slots.iter().any(|slot| matches!(slot.role, Role::Output | Role::State)) {
        let message = format!("`{name}` has no output: mark a slot `#[output]`, or `#[state]` if it changes in place");
        return Err(Error::new(declaration.call.span(), message));
    }
    let names: Vec<&Ident> = (declaration.slots.iter().map(|slot| &slot.name))
        .chain(declaration.arguments.iter().map(|argument| &argument.name))
        .collect();
    for (index, name) in names.iter().enumerate() {
        if names[..index].contains(name) || *name == "finish" {
            return Err(Error::new(name.span(), format!("the name `{name}` is taken: choose another for this slot")));
        }
    }
    for slot in &declaration.slots {
        arity(slot)?;
        slot.flags.iter().try_for_each(|each| flag(declaration, slot, each))?;
    }
    declaration.outputs().try_for_each(|output| determined(declaration, output))?;
    meaning(declaration)?;
    if options.view { view(declaration) } else { Ok(()) }
}

/// Checks the options that say how the operator is computed.
fn meaning(declaration: &Declaration) -> Result<()> {
    let (options, name) = (&declaration.options, declaration.options.name.value());
    if options.view && (options.defined || options.derived) {
        let message = "the library knows what a view means: remove `defined` and `derived`";
        return Err(Error::new(declaration.call.span(), message));
    }
    if options.predicts && !(options.defined && options.kernel.is_some()) {
        let message =
            "`predicts` is for a kernel whose definition trains in its place: add `defined` and `kernel = ..`";
        return Err(Error::new(declaration.call.span(), message));
    }
    if options.derived && !declaration.is_differentiable() {
        let message = format!("`{name}` has no derivative, since no gradient flows through it: remove `derived`");
        return Err(Error::new(declaration.call.span(), message));
    }
    match declaration.slots.iter().find(|slot| slot.role.is_hidden() && !declaration.has_kernel()) {
        Some(slot) => {
            let (role, slot) = (slot.role.word(), &slot.name);
            let message = format!("only a kernel has a {role}: remove `{slot}`, or name a kernel with `kernel = ..`");
            Err(Error::new(slot.span(), message))
        }
        None => Ok(()),
    }
}

fn arity(slot: &Slot) -> Result<()> {
    let problem = match (slot.role, slot.arity) {
        (Role::Output, Arity::Optional) => "an output cannot be optional: a caller may leave it unused",
        (Role::Size, Arity::Optional | Arity::Variadic) => "a size slot is always one `Dims<AXES>`",
        _ => return Ok(()),
    };
    Err(Error::new(slot.name.span(), problem))
}

fn flag(declaration: &Declaration, slot: &Slot, flag: &Flag) -> Result<()> {
    let (name, word) = (&slot.name, flag.name.to_string());
    let fail = |message: String| Err(Error::new(flag.name.span(), message));
    let allowed = match word.as_str() {
        "saved" | "no_grad" | "probabilities" | "log_probabilities" => slot.role.is_read() || slot.role == Role::Output,
        "logits" | "positive" | "target" | "passes_grad" => slot.role.is_read(),
        _ => slot.role == Role::Output,
    };
    if !allowed {
        return fail(format!("`{word}` does not apply to the {} `{name}`: remove it", slot.role.word()));
    }
    if slot.flags.iter().filter(|other| other.name == flag.name).count() > 1 {
        return fail(format!("`{name}` has the flag `{word}` twice: keep one"));
    }
    if matches!(word.as_str(), "saved" | "grad_in_place" | "passes_grad") && !declaration.is_differentiable() {
        let operator = declaration.options.name.value();
        return fail(format!("`{operator}` has no backward, since no gradient flows through it: remove `{word}`"));
    }
    if word == "passes_grad" {
        let mut outputs = declaration.outputs().filter(|output| declaration.has_gradient(output));
        let output = outputs.next().filter(|_| outputs.next().is_none());
        if !output.is_some_and(|output| output.arity == Arity::One && same_axes(output, slot)) {
            return fail(format!("`passes_grad` needs one differentiable output, with the axes of `{name}`"));
        }
    }
    let Some(target) = &flag.slot else { return Ok(()) };
    let fail = |message: String| Err(Error::new(target.span(), message));
    let Some(other) = declaration.slots.iter().find(|other| other.name == *target && other.role.is_read()) else {
        return fail(format!("`{word}` must name an input or a weight, and `{target}` is neither"));
    };
    if word != "in_place" && !other.element.may_be_float() {
        return fail(format!("`{target}` holds integers, which have no gradient: name a floating-point slot"));
    }
    if word != "in_place" && !declaration.has_gradient(other) {
        return fail(format!("`{target}` is `no_grad`, so it has no gradient: name a differentiable slot"));
    }
    if word == "saved" && slot.arity == Arity::Variadic {
        return fail(format!("the variadic slot `{name}` is saved always or never: write `saved`"));
    }
    if word != "saved" && !(slot.arity == Arity::One && other.arity == Arity::One && same_axes(slot, other)) {
        return fail(format!("`{name}` and `{target}` can share memory only if each is one tensor with the same axes"));
    }
    Ok(())
}

fn same_axes(first: &Slot, second: &Slot) -> bool {
    first.axes.len() == second.axes.len()
        && first.axes.iter().zip(&second.axes).all(|(first, second)| {
            let last = |term: &crate::declaration::Term| term.path.segments.last().map(|last| last.ident.clone());
            last(first) == last(second) && !first.resized && !second.resized
        })
}

/// Without `Rules::sizes`, the required slots must settle the sizes and element type of each output.
fn determined(declaration: &Declaration, output: &Slot) -> Result<()> {
    let required = || declaration.bound_slots().filter(|slot| slot.arity != Arity::Optional);
    let axes = output.axes.iter().all(|term| {
        let mut given = required().flat_map(|slot| &slot.axes).filter(|given| !given.resized);
        !term.resized && given.any(|given| given.path.get_ident().is_some_and(|name| term.path.is_ident(name)))
    });
    let element = match &output.element {
        Element::Exact(_) => true,
        Element::Parameter(name, _) => {
            required().any(|slot| matches!(&slot.element, Element::Parameter(given, _) if given == name))
        }
    };
    if declaration.options.rules || (axes && element && output.arity == Arity::One) {
        return Ok(());
    }
    let message = format!(
        "the inputs do not settle the sizes of `{}`: add `rules` to `#[operator(..)]` and implement `Rules::sizes`",
        output.name
    );
    Err(Error::new(output.name.span(), message))
}

fn view(declaration: &Declaration) -> Result<()> {
    let tensors: Vec<_> = declaration.slots.iter().filter(|slot| slot.role != Role::Size).collect();
    let plain = declaration.options.kernel.is_none() && declaration.arguments.is_empty();
    match tensors[..] {
        [input, output]
            if plain && (input.role, input.arity, output.role) == (Role::Input, Arity::One, Role::Output) =>
        {
            Ok(())
        }
        _ => Err(Error::new(declaration.call.span(), "a view has one `#[input]`, then one `#[output]`, and no kernel")),
    }
}
