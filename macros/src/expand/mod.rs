//! From a [`Declaration`] to code.

mod call;
mod signature;
mod views;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{Error, Ident, Path};

use crate::declaration::Declaration;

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
    let (host, host_check) = host(&context);
    let rules = (!declaration.options.rules).then(|| quote!(impl #root::task::Rules for #operator {}));
    quote! {
        #[doc(hidden)]
        #[allow(non_snake_case, non_camel_case_types, dead_code, missing_docs, unreachable_pub)]
        #visibility mod #module { #(#slots)* #views #host_check }

        #call
        #rules

        impl #support::Declared for #operator {
            type Sizes<'a> = #module::Sizes<'a>;
            type Setup<'a> = #module::Setup<'a>;
            type Forward<'a> = #module::Forward<'a>;
            type Backward<'a> = #module::Backward<'a>;
        }

        impl #root::task::Operator for #operator {
            fn signature() -> &'static #root::task::Signature {
                static SIGNATURE: ::std::sync::OnceLock<#root::task::Signature> = ::std::sync::OnceLock::new();
                SIGNATURE.get_or_init(|| #signature)
            }

            fn host() -> #support::Host<Self> { #host }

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
    let kernel = declaration.options.kernel.as_ref().unwrap_or(&declaration.options.operator);
    let (bound, constructor, message, label, note) = if declaration.is_differentiable() {
        let message = format!("`{name}` is differentiable, so its kernel needs a backward");
        let note = "implement `Kernel` and `BackwardKernel` for `{Self}`, or add `no_grad` to `#[operator(..)]`";
        (quote!(BackwardKernel), quote!(differentiable), message, "this kernel has no `backward`", note)
    } else {
        let note = "implement `Kernel` for `{Self}`, or name another type with `kernel = ..`";
        (quote!(Kernel), quote!(forward_only), format!("`{name}` needs a kernel"), "this is not a kernel", note)
    };
    let check = quote! {
        #[diagnostic::on_unimplemented(message = #message, label = #label, note = #note)]
        pub trait HostKernel<O: #support::Declared> { fn host() -> #support::Host<O>; }

        #[diagnostic::do_not_recommend]
        impl<O: #support::Declared, K> HostKernel<O> for K
        where K: #root::task::#bound<Op = O, Device = #root::task::Cpu> {
            fn host() -> #support::Host<O> { #support::Host::#constructor::<K>() }
        }
    };
    (quote_spanned!(kernel.span()=> <#kernel as #module::HostKernel<Self>>::host()), check)
}

/// Reports `error` as the operator's every type. The compiler says nothing more about a value whose type is an
/// error, so the kernel and the calls that follow a malformed signature raise no second message.
pub fn stub(options: TokenStream, error: &Error) -> TokenStream {
    let first_path = |input: ParseStream| {
        let path: Path = input.parse()?;
        if !input.is_empty() {
            input.parse::<syn::Token![,]>()?;
        }
        input.parse::<TokenStream>().map(|_| path)
    };
    let report = error.to_compile_error();
    let Ok(operator) = first_path.parse2(options) else { return report };
    let root = root();
    quote! {
        const _: () = {
            type Malformed = #report;

            impl #root::__private::Declared for #operator {
                type Sizes<'a> = Malformed;
                type Setup<'a> = Malformed;
                type Forward<'a> = Malformed;
                type Backward<'a> = Malformed;
            }

            impl #operator {
                pub fn call(self, _: &#root::GraphBuilder) -> Malformed { ::core::unreachable!() }
            }
        };
    }
}
