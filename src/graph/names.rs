//! Name patterns, which select weights and layers for freezing, groups, adapters, loading and saving.
//!
//! A pattern chooses the name that it spells, and all in the scope of that name. In it, `*` stands for any characters, and
//! `|` separates alternatives. So `*.q_proj|lm_head` chooses `layers.0.q_proj.weight` and `lm_head.weight`.

use crate::Result;
use crate::error::{ensure, listed};

/// Whether `name` is `prefix`, or lies in the scope of that name.
pub(crate) fn is_in_scope(name: &str, prefix: &str) -> bool {
    let prefix = prefix.strip_suffix('.').unwrap_or(prefix);
    prefix.is_empty() || name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether a pattern is just a name.
pub(crate) fn is_plain(pattern: &str) -> bool {
    !pattern.contains(['*', '|'])
}

pub(crate) fn chooses(pattern: &str, name: &str) -> bool {
    if is_plain(pattern) { is_in_scope(name, pattern) } else { chosen_scope(pattern, name).is_some() }
}

/// The shortest prefix of `name` that `pattern` matches in full. Only the scopes of `name`, and `name` itself, count.
pub(crate) fn chosen_scope<'n>(pattern: &str, name: &'n str) -> Option<&'n str> {
    let mut scopes = name.match_indices('.').map(|(end, _)| &name[..end]).chain([name]);
    scopes.find(|scope| pattern.split('|').any(|own| spells(own.strip_suffix('.').unwrap_or(own), scope)))
}

fn spells(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

/// Fails unless each alternative of `pattern` chooses one of the `names`. The error calls the named things `what`.
pub(crate) fn check_pattern<'n>(pattern: &str, what: &str, names: impl IntoIterator<Item = &'n str>) -> Result<()> {
    let names = Vec::from_iter(names);
    for own in pattern.split('|').map(|own| own.strip_suffix('.').unwrap_or(own)) {
        let is_used = names.iter().any(|name| chooses(own, name)) && (!own.is_empty() || is_plain(pattern));
        let inner = format!("*.{own}");
        let hint = || match names.iter().any(|name| chooses(&inner, name)) {
            true => format!("write `{inner}` for those in any scope"),
            false => format!("there are {}", listed(&names)),
        };
        ensure!(is_used, Name, "no {what} is named `{own}` or `{own}.*`: {}", hint());
    }
    Ok(())
}
