//! The signature as a value.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use super::Context;
use crate::declaration::{Element, Flag, Kind, Role, Slot, Term};

pub fn value(context: &Context) -> TokenStream {
    let Context { declaration, name, root, support, .. } = context;
    let version = declaration.options.version;
    let slots = declaration.slots.iter().map(|each| slot(context, each));
    let arguments = declaration.arguments.iter().map(|argument| {
        let (name, kind) = (argument.name.to_string(), &argument.kind);
        quote!((#name, #support::Argument::#kind))
    });
    quote!(#root::task::Signature::declare(#name, #version, ::std::vec![#(#slots),*], &[#(#arguments),*]))
}

fn slot(context: &Context, slot: &Slot) -> TokenStream {
    let Context { declaration, root, support, .. } = context;
    let (name, role, arity) = (slot.label(), variant(slot.role), variant(slot.arity));
    let axes = slot.axes.iter().map(|each| term(context, each));
    let element = match &slot.element {
        Element::Exact(exact) => {
            quote!(#support::ElementPattern::Exact(<#support::elements::#exact as #root::Element>::TYPE))
        }
        Element::Parameter(parameter, kind) => {
            let (parameter, kind) = (parameter.to_string(), variant(kind));
            quote!(#support::ElementPattern::Parameter(#parameter.into(), #support::ElementKind::#kind))
        }
    };
    let mut flags: Vec<_> = slot.flags.iter().map(|each| flag(context, each)).collect();
    if declaration.options.no_grad
        && slot.flag("no_grad").is_none()
        && (slot.role.is_read() || slot.role == Role::Output)
    {
        flags.push(quote!(#support::Flag::NoGrad));
    }
    quote! {
        #root::task::Slot::declare(
            #name, #root::task::Role::#role, #root::task::Arity::#arity,
            ::std::vec![#(#axes),*], #element, ::std::vec![#(#flags),*],
        )
    }
}

fn term(Context { root, support, .. }: &Context, term: &Term) -> TokenStream {
    let (path, resized) = (&term.path, term.resized);
    let (name, kind) = match term.parameter().map(ToString::to_string) {
        Some(name) if term.kind == Some(Kind::Shape) => (quote!(#name), quote!(Shape)),
        Some(name) => (quote!(#name), quote!(Axis)),
        None => (quote!(<#path as #root::Axis>::NAME), quote!(Named)),
    };
    quote!(#support::Term { name: #name.into(), kind: #support::TermKind::#kind, resized: #resized })
}

fn flag(Context { support, .. }: &Context, flag: &Flag) -> TokenStream {
    let camel: String = flag.name.to_string().split('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect();
    match flag.slot.as_ref().map(|slot| syn::ext::IdentExt::unraw(slot).to_string()) {
        Some(slot) => {
            let variant = format_ident!("{}", if camel == "Saved" { "SavedFor" } else { &camel });
            quote!(#support::Flag::#variant(#slot.into()))
        }
        None => {
            let variant = format_ident!("{camel}");
            quote!(#support::Flag::#variant)
        }
    }
}

/// The library's enums name their variants as the macro's do.
fn variant(value: impl std::fmt::Debug) -> syn::Ident {
    format_ident!("{}", format!("{value:?}"))
}
