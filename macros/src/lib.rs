//! The procedural macros of slotgrad. Depend on `slotgrad`, which re-exports and documents them.
//!
//! `parse` reads a declaration, `validate` checks that its parts agree, and `expand` writes the code.

mod declaration;
mod expand;
mod parse;
mod validate;

use proc_macro::TokenStream;

// Documented where `slotgrad` exports it. A doc comment here would be added to the end of that page.
#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn operator(options: TokenStream, item: TokenStream) -> TokenStream {
    let (options, item) = (proc_macro2::TokenStream::from(options), proc_macro2::TokenStream::from(item));
    let checked = parse::declaration(options.clone(), item).and_then(|declaration| {
        validate::declaration(&declaration)?;
        Ok(declaration)
    });
    match checked {
        Ok(declaration) => expand::operator(&declaration),
        Err(error) => expand::stub(options, &error),
    }
    .into()
}
