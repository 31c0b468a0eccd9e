//! From tokens to a [`Declaration`].

use proc_macro2::{Span, TokenStream};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{
    Attribute, Error, Field, Fields, GenericArgument, GenericParam, Ident, ItemStruct, LitInt, Meta, PathArguments,
    Result, Token, Type, TypeParamBound,
};

use crate::declaration::{Argument, Arity, Declaration, Element, Flag, Kind, Options, Parameter, Role, Slot, Term};

const ROLES: &str =
    "`#[input]`, `#[weight]`, `#[output]`, `#[state]`, `#[size]`, `#[scratch]`, `#[stash]` or `#[argument]`";
const FLAGS: [&str; 13] = [
    "saved",
    "no_grad",
    "in_place",
    "grad_in_place",
    "passes_grad",
    "logits",
    "probabilities",
    "log_probabilities",
    "positive",
    "target",
    "non_negative",
    "bounded",
    "normalised",
];
const ELEMENTS: [&str; 7] = ["f32", "bf16", "f16", "i64", "i32", "u8", "bool"];
const ARGUMENTS: [&str; 3] = ["Mode", "StepCount", "Random"];

pub fn declaration(options: TokenStream, item: TokenStream) -> Result<Declaration> {
    let options: Options = syn::parse2(options)?;
    let item: ItemStruct = syn::parse2(item)?;
    let Fields::Named(fields) = &item.fields else {
        return Err(Error::new(item.ident.span(), "a signature is a struct with one named field for each slot"));
    };
    if let Some(clause) = &item.generics.where_clause {
        return Err(Error::new_spanned(clause, "a signature has no `where` clause: put the bound on the parameter"));
    }
    let parameters = item.generics.params.iter().map(parameter).collect::<Result<Vec<_>>>()?;
    let (mut slots, mut arguments) = (Vec::new(), Vec::new());
    for field in &fields.named {
        let name = field.ident.clone().expect("the fields are named");
        let role = role_attribute(field, &name)?;
        if role.path().is_ident("argument") {
            arguments.push(argument(name, &field.ty)?);
        } else {
            slots.push(slot(field, name, role, &parameters)?);
        }
    }
    let documentation = documentation(&item.attrs);
    Ok(Declaration { options, documentation, visibility: item.vis, call: item.ident, parameters, slots, arguments })
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let usage = "an operator needs its type and a name: write `#[operator(Scale, name = \"acme.scale\")]`";
        let operator: syn::Path = input.parse().map_err(|error| Error::new(error.span(), usage))?;
        let (mut name, mut version, mut kernel) = (None, 1, None);
        let [mut rules, mut view, mut defined, mut derived, mut predicts, mut no_grad] = [false; 6];
        while !input.is_empty() {
            input.parse::<Token![,]>().map_err(|error| Error::new(error.span(), usage))?;
            if input.is_empty() {
                break;
            }
            let key: Ident = input.parse()?;
            match key.to_string().as_str() {
                "name" => name = Some(assigned(input)?),
                "version" => version = assigned::<LitInt>(input)?.base10_parse()?,
                "kernel" => kernel = Some(assigned(input)?),
                "rules" => rules = true,
                "view" => view = true,
                "defined" => defined = true,
                "derived" => derived = true,
                "predicts" => predicts = true,
                "no_grad" => no_grad = true,
                _ => {
                    let known =
                        "`name`, `version`, `kernel`, `rules`, `view`, `defined`, `derived`, `predicts` and `no_grad`";
                    return Err(Error::new(key.span(), format!("`{key}` is not an option: the options are {known}")));
                }
            }
        }
        let name = name.ok_or_else(|| Error::new(Span::call_site(), usage))?;
        Ok(Self { operator, name, version, kernel, rules, view, defined, derived, predicts, no_grad })
    }
}

fn assigned<T: Parse>(input: ParseStream) -> Result<T> {
    input.parse::<Token![=]>()?;
    input.parse()
}

fn documentation(attributes: &[Attribute]) -> Vec<Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("doc")).cloned().collect()
}

fn parameter(parameter: &GenericParam) -> Result<Parameter> {
    if let GenericParam::Type(declared) = parameter
        && let [TypeParamBound::Trait(bound)] = declared.bounds.iter().collect::<Vec<_>>()[..]
        && let Some(last) = bound.path.segments.last()
        && let Some(kind) = [Kind::Shape, Kind::Axis, Kind::Element, Kind::Number, Kind::Float, Kind::Integer]
            .into_iter()
            .find(|kind| last.ident == format!("{kind:?}"))
    {
        return Ok(Parameter { name: declared.ident.clone(), kind });
    }
    let bounds = "`Shape`, `Axis`, `Float`, `Integer`, `Number` or `Element`";
    Err(Error::new_spanned(parameter, format!("each parameter of a signature has one bound: {bounds}")))
}

fn role_attribute<'a>(field: &'a Field, name: &Ident) -> Result<&'a Attribute> {
    let mut roles = field.attrs.iter().filter(|attribute| !attribute.path().is_ident("doc"));
    match (roles.next(), roles.next()) {
        (Some(role), None) => Ok(role),
        (None, _) => Err(Error::new(name.span(), format!("the slot `{name}` has no role: mark it {ROLES}"))),
        (_, Some(second)) => Err(Error::new_spanned(
            second,
            format!("the slot `{name}` has two roles: keep one (a slot that is read and written is `#[state]`)"),
        )),
    }
}

fn argument(name: Ident, declared: &Type) -> Result<Argument> {
    match constructor(declared) {
        Some((kind, _)) if ARGUMENTS.iter().any(|known| kind == known) => Ok(Argument { name, kind: kind.clone() }),
        _ => Err(Error::new_spanned(declared, "a run-time argument is a `Mode`, a `StepCount` or a `Random`")),
    }
}

fn slot(field: &Field, name: Ident, attribute: &Attribute, parameters: &[Parameter]) -> Result<Slot> {
    let role = [Role::Input, Role::Weight, Role::State, Role::Size, Role::Output, Role::Scratch, Role::Stash]
        .into_iter()
        .find(|role| attribute.path().is_ident(&role.word()))
        .ok_or_else(|| Error::new_spanned(attribute, format!("this is not a role: mark `{name}` {ROLES}")))?;
    let (documentation, flags) = (documentation(&field.attrs), flags(attribute)?);
    if role.is_hidden() {
        let Type::Slice(slice) = &field.ty else {
            let message = format!("the kernel sizes `{name}`, so its type is a slice, such as `[f32]`");
            return Err(Error::new_spanned(&field.ty, message));
        };
        let element = element(&slice.elem, &[])?;
        return Ok(Slot { name, documentation, role, arity: Arity::One, axes: Vec::new(), element, flags });
    }
    let (arity, inner) = match constructor(&field.ty) {
        Some((outer, inner)) if outer == "Option" && inner.len() == 1 => (Arity::Optional, inner[0]),
        Some((outer, inner)) if outer == "Vec" && inner.len() == 1 => (Arity::Variadic, inner[0]),
        _ => (Arity::One, &field.ty),
    };
    let (expected, usage) = match role {
        Role::Size => ("Dims", "`Dims<AXES>`"),
        _ => ("Tensor", "`Tensor<AXES>` or `Tensor<AXES, ELEMENT>`, perhaps in an `Option` or a `Vec`"),
    };
    let parts = match constructor(inner) {
        Some((outer, parts)) if outer == expected && (1..=2).contains(&parts.len()) => parts,
        _ => return Err(Error::new_spanned(inner, format!("the type of the slot `{name}` must be {usage}"))),
    };
    let element = match parts.get(1) {
        Some(declared) => element(declared, parameters)?,
        None => Element::Exact(Ident::new("f32", Span::call_site())),
    };
    Ok(Slot { name, documentation, role, arity, axes: axes(parts[0], parameters)?, element, flags })
}

fn flags(attribute: &Attribute) -> Result<Vec<Flag>> {
    let mut flags = Vec::new();
    if matches!(attribute.meta, Meta::Path(_)) {
        return Ok(flags);
    }
    attribute.parse_nested_meta(|meta| {
        let name = meta.path.require_ident()?.clone();
        if !FLAGS.iter().any(|known| name == known) {
            return Err(meta.error(format!("`{name}` is not a flag: the flags are `{}`", FLAGS.join("`, `"))));
        }
        let slot = if name == "saved" && meta.input.peek(syn::token::Paren) {
            let inner;
            syn::parenthesized!(inner in meta.input);
            inner.parse::<Token![for]>().map_err(|error| Error::new(error.span(), "write `saved(for = SLOT)`"))?;
            Some(assigned(&inner)?)
        } else if name == "in_place" || name == "grad_in_place" {
            Some(assigned(meta.input).map_err(|_| meta.error(format!("write `{name} = INPUT`")))?)
        } else {
            None
        };
        flags.push(Flag { name, slot });
        Ok(())
    })?;
    Ok(flags)
}

/// Splits `path::Name<A, B>` into `Name` and its type arguments.
fn constructor(declared: &Type) -> Option<(&Ident, Vec<&Type>)> {
    let Type::Path(path) = ungrouped(declared) else { return None };
    let last = path.path.segments.last()?;
    let PathArguments::AngleBracketed(list) = &last.arguments else { return Some((&last.ident, Vec::new())) };
    let types = list.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(inner) => Some(inner),
        _ => None,
    });
    Some((&last.ident, types.collect()))
}

/// Types that came through `macro_rules` are wrapped in invisible groups.
fn ungrouped(declared: &Type) -> &Type {
    match declared {
        Type::Group(group) => ungrouped(&group.elem),
        _ => declared,
    }
}

fn element(declared: &Type, parameters: &[Parameter]) -> Result<Element> {
    if let Some((name, _)) = constructor(declared) {
        match parameters.iter().find(|parameter| parameter.name == *name) {
            Some(Parameter { kind: Kind::Shape | Kind::Axis, .. }) => {}
            Some(parameter) => return Ok(Element::Parameter(name.clone(), parameter.kind)),
            None if ELEMENTS.iter().any(|known| name == known) => return Ok(Element::Exact(name.clone())),
            None => {}
        }
    }
    let message = format!("an element type is `{}`, or a parameter such as `E: Float`", ELEMENTS.join("`, `"));
    Err(Error::new_spanned(declared, message))
}

fn axes(declared: &Type, parameters: &[Parameter]) -> Result<Vec<Term>> {
    let Type::Tuple(tuple) = ungrouped(declared) else {
        return match term(declared, parameters) {
            Ok(term) if term.kind == Some(Kind::Shape) => Ok(vec![term]),
            _ => Err(Error::new_spanned(declared, "axes are a `Shape` parameter or a tuple: write one axis `(A,)`")),
        };
    };
    let terms = tuple.elems.iter().map(|each| term(each, parameters)).collect::<Result<Vec<_>>>()?;
    match terms.iter().skip(1).find(|term| term.kind == Some(Kind::Shape)) {
        Some(late) => {
            Err(Error::new(late.path.span(), "a `Shape` parameter stands for the leading axes: put it first"))
        }
        None => Ok(terms),
    }
}

fn term(declared: &Type, parameters: &[Parameter]) -> Result<Term> {
    match (constructor(declared), ungrouped(declared)) {
        (Some((outer, inner)), _) if outer == "Resized" && inner.len() == 1 => {
            return Ok(Term { resized: true, ..term(inner[0], parameters)? });
        }
        (Some((_, inner)), Type::Path(path)) if inner.is_empty() => {
            let first = &path.path.segments[0].ident;
            let kind = parameters.iter().find(|parameter| parameter.name == *first).map(|parameter| parameter.kind);
            if kind.is_none() || (matches!(kind, Some(Kind::Shape | Kind::Axis)) && path.path.segments.len() == 1) {
                return Ok(Term { path: path.path.clone(), kind, resized: false });
            }
        }
        _ => {}
    }
    Err(Error::new_spanned(
        declared,
        "expected an axis, an `Axis` or `Shape` parameter, or one of them in `Resized<..>`",
    ))
}
