//! From a [`Declaration`] to code.

mod call;
mod documentation;
mod signature;
mod tensors;
mod views;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{Error, Ident, Path};

use crate::declaration::{Declaration, Slot};

/// What every part of the expansion needs.
struct Context<'a> {
    declaration: &'a Declaration,
    /// The operator's name, for messages.
    name: String,
    /// The path of the library, whatever name the user's crate gave it.
    root: TokenStream,
    /// The path of the library's hidden support module.
    support: TokenStream,
    /// The generated module that holds the views, and a module of traits for each slot.
    module: Ident,
}

impl Context<'_> {
    /// The name of one of a slot's traits. Were it the same in each slot, the compiler would suggest another's.
    fn unique(&self, slot: &Slot, purpose: &str) -> Ident {
        format_ident!("{}_{}_{purpose}", self.declaration.call, slot.label(), span = Span::call_site())
    }
}

fn root() -> TokenStream {
    let name = match crate_name("slotgrad") {
        Ok(FoundCrate::Name(name)) => Ident::new(&name, Span::call_site()),
        Ok(FoundCrate::Itself) | Err(_) => Ident::new("slotgrad", Span::call_site()),
    };
    quote!(::#name)
}

pub fn operator(declaration: &Declaration) -> TokenStream {
    let root = root();
    let context = Context {
        declaration,
        name: declaration.options.name.value(),
        support: quote!(#root::__private),
        root,
        module: format_ident!("{}Slots", declaration.call, span = Span::call_site()),
    };
    let Context { root, support, module, .. } = &context;
    let (operator, visibility) = (&declaration.options.operator, &declaration.visibility);
    let slots = declaration.slots.iter().map(|slot| {
        let (name, permissions, bounds) =
            (&slot.name, views::permissions(&context, slot), call::traits(&context, slot));
        quote!(pub mod #name { #permissions #bounds })
    });
    let (views, call, signature) = (views::structs(&context), call::builder(&context), signature::value(&context));
    let ((host, host_check), (meaning, meaning_check)) = (host(&context), meaning(&context));
    let (axes, tensors) = (tensors::axes(&context), tensors::implementation(&context));
    let rules = (!declaration.options.rules).then(|| quote!(impl #root::task::Rules for #operator {}));
    quote! {
        #[doc(hidden)]
        #[allow(non_snake_case, non_camel_case_types, dead_code, missing_docs, unreachable_pub, unused_imports)]
        #visibility mod #module { #(#slots)* #views #axes #host_check #meaning_check }

        #call
        #tensors
        #rules

        impl #support::Declared for #operator {
            type Sizes<'a> = #module::Sizes<'a>;
            type Setup<'a> = #module::Setup<'a>;
            type Forward<'a, D: #root::task::DeviceKind> = #module::Forward<'a, D>;
            type Backward<'a, D: #root::task::DeviceKind> = #module::Backward<'a, D>;
        }

        impl #root::task::Operator for #operator {
            fn signature() -> &'static #root::task::Signature {
                static SIGNATURE: ::std::sync::OnceLock<#root::task::Signature> = ::std::sync::OnceLock::new();
                SIGNATURE.get_or_init(|| #signature)
            }

            fn host() -> #support::Host<Self> { #host #meaning }

            fn erase(self) -> #root::task::DynOperator { #support::erase(self) }
        }
    }
}

/// How the host runs the operator, and the traits that explain a kernel that is missing or lacks its backward.
fn host(context: &Context) -> (TokenStream, TokenStream) {
    let Context { declaration, name, root, support, module } = context;
    if declaration.options.view {
        return (quote!(#support::Host::view()), quote!());
    }
    if !declaration.has_kernel() {
        return (quote!(#support::Host::without_kernel()), quote!());
    }
    let kernel = declaration.options.kernel.as_ref().unwrap_or(&declaration.options.operator);
    let (bound, constructor, message, label, note) = if declaration.is_differentiable() && !declaration.options.predicts
    {
        let message = format!("`{name}` is differentiable, so its kernel needs a backward");
        let note = "implement `Kernel` and `BackwardKernel` for `{Self}`, or add `no_grad` to `#[operator(..)]`";
        (quote!(BackwardKernel), quote!(differentiable), message, "this kernel has no `backward`", note)
    } else {
        let note = "implement `Kernel` for `{Self}`, or name another type with `kernel = ..`";
        (quote!(Kernel), quote!(forward_only), format!("`{name}` needs a kernel"), "this is not a kernel", note)
    };
    let kernel_trait = format_ident!("{}_Kernel", declaration.call, span = kernel.span());
    let check = quote! {
        #[diagnostic::on_unimplemented(message = #message, label = #label, note = #note)]
        pub trait #kernel_trait<O: #support::Declared> { fn host() -> #support::Host<O>; }

        #[diagnostic::do_not_recommend]
        impl<O: #support::Declared, K> #kernel_trait<O> for K
        where K: #root::task::#bound<Op = O, Device = #root::task::Cpu> {
            fn host() -> #support::Host<O> { #support::Host::#constructor::<K>() }
        }
    };
    (quote_spanned!(kernel.span()=> <#kernel as #module::#kernel_trait<Self>>::host()), check)
}

/// The calls that add a definition and a derivative to the host, and the traits that explain one that is missing.
fn meaning(context: &Context) -> (TokenStream, TokenStream) {
    let Context { declaration, name, root, support, module } = context;
    let (options, span) = (&declaration.options, declaration.options.operator.span());
    let parts = [(options.defined, "defined", "Define", "define"), (options.derived, "derived", "Derive", "derive")];
    let each = parts.into_iter().filter(|(is_given, ..)| *is_given).map(|(_, option, implemented, method)| {
        let message = format!("`{name}` is `{option}`, so it must implement `{implemented}`");
        let note = format!("write `impl {implemented} for {{Self}}`, or remove `{option}` from `#[operator(..)]`");
        let check = format_ident!("{}_{implemented}", declaration.call, span = span);
        let [option, implemented, method] = [option, implemented, method].map(|word| format_ident!("{word}"));
        let (operator, label) = (&options.operator, format!("this has no `{method}`"));
        let declared = quote! {
            #[diagnostic::on_unimplemented(message = #message, label = #label, note = #note)]
            pub trait #check { const CALL: #support::RecordFn; }

            #[diagnostic::do_not_recommend]
            impl<O: #root::#implemented> #check for O { const CALL: #support::RecordFn = #support::#method::<O>; }
        };
        (quote_spanned!(span=> .#option(<#operator as #module::#check>::CALL)), declared)
    });
    each.unzip()
}

/// Reports `error` as the length of an array that is the operator's every type. The compiler says nothing more about a
/// value whose type has an error in it, so the kernel and the calls that follow raise no second message.
pub fn stub(options: TokenStream, error: &Error) -> TokenStream {
    let split = |input: ParseStream| {
        let path: Path = input.parse()?;
        if !input.is_empty() {
            input.parse::<syn::Token![,]>()?;
        }
        Ok((path, input.parse::<TokenStream>()?))
    };
    let report = with_note(error);
    let Ok((operator, rest)) = split.parse2(options) else { return report };
    let root = root();
    let has = |name: &str| rest.clone().into_iter().any(|token| matches!(token, TokenTree::Ident(own) if own == name));
    let rules = (!has("rules")).then(|| quote!(impl #root::task::Rules for #operator {}));
    quote! {
        const _: () = {
            type Malformed = [(); #report];

            #rules

            impl #root::__private::Declared for #operator {
                type Sizes<'a> = Malformed;
                type Setup<'a> = Malformed;
                type Forward<'a, D: #root::task::DeviceKind> = Malformed;
                type Backward<'a, D: #root::task::DeviceKind> = Malformed;
            }

            impl #root::__private::Typed for #operator {
                type Slots<'g> = Malformed;
                type Results<'g> = Malformed;
                fn slots(_: #root::__private::Handles<'_>) -> Malformed { ::core::unreachable!() }
                fn results(_: #root::__private::Handles<'_>) -> Malformed { ::core::unreachable!() }
                fn list<'g>(_: Self::Results<'g>) -> ::std::vec::Vec<::std::vec::Vec<#root::AnyTensor<'g>>> { ::core::unreachable!() }
            }

            impl #root::task::Operator for #operator {
                fn signature() -> &'static #root::task::Signature { ::core::unreachable!() }
                fn host() -> #root::__private::Host<Self> { ::core::unreachable!() }
                fn erase(self) -> #root::task::DynOperator { ::core::unreachable!() }
            }

            impl #operator {
                pub fn call(self, _: &#root::GraphBuilder) -> Malformed { ::core::unreachable!() }
            }
        };
    }
}

/// Messages are written as `rule: fix`. A macro cannot attach a note on stable Rust, so the fix gets a line that reads
/// like one.
fn with_note(error: &Error) -> TokenStream {
    let message = error.to_string();
    let is_prose = |(at, _): &(usize, &str)| message[..*at].matches('`').count().is_multiple_of(2);
    match message.match_indices(": ").find(is_prose) {
        // The error's own tokens begin and end where it does, which its single span cannot on stable Rust.
        Some((at, _)) => {
            Error::new_spanned(error.to_compile_error(), format!("{}\nnote{}", &message[..at], &message[at..]))
        }
        None => error.clone(),
    }
    .to_compile_error()
}
