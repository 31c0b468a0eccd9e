//! Serde values as JSON, without losing what JSON has no spelling for.
//!
//! An object with a single key that starts with `$` stands for one such thing: `{"$float": "inf"}`, `"-inf"` or
//! `"NaN"`; `{"$some": null}`, an option that holds a unit or an empty option; and `{"$map": [[key, value], ..]}`, a map
//! with a key that is not text, or that starts with `$` itself.

use serde_json::{Value as Json, json};

use crate::task::attributes::Tree;

pub(super) fn to_json(value: Tree) -> Json {
    match value {
        Tree::F32(number) => {
            // The shortest decimal reads best, but it is read back through f64, which must not change it.
            let short = number.to_string().parse().ok().filter(|&short: &f64| short as f32 == number);
            float(short.unwrap_or(number.into()))
        }
        Tree::F64(number) => float(number),
        Tree::Option(Some(inner)) => match to_json(*inner) {
            inner if inner.is_null() || inner.get("$some").is_some() => json!({ "$some": inner }),
            inner => inner,
        },
        Tree::List(items) => items.into_iter().map(to_json).collect(),
        Tree::Map(entries) => {
            let text = |key: &Tree| match key {
                Tree::Text(text) if !text.starts_with('$') => Some(text.clone()),
                _ => None,
            };
            match entries.iter().map(|(key, _)| text(key)).collect::<Option<Vec<_>>>() {
                Some(keys) => keys.into_iter().zip(entries.into_iter().map(|(_, value)| to_json(value))).collect(),
                None => {
                    json!({ "$map": Vec::from_iter(entries.into_iter().map(|(key, value)| [key, value].map(to_json))) })
                }
            }
        }
        plain => json!(plain),
    }
}

fn float(number: f64) -> Json {
    if number.is_finite() { json!(number) } else { json!({ "$float": number.to_string() }) }
}

pub(super) fn from_json(json: Json) -> Tree {
    match json {
        Json::Null => Tree::Unit,
        Json::Bool(value) => Tree::Bool(value),
        Json::Number(number) => (number.as_u64().map(Tree::Unsigned).or(number.as_i64().map(Tree::Signed)))
            .unwrap_or(Tree::F64(number.as_f64().unwrap_or(f64::NAN))),
        Json::String(text) => Tree::Text(text),
        Json::Array(items) => Tree::List(items.into_iter().map(from_json).collect()),
        Json::Object(entries) => escaped(&entries).unwrap_or_else(|| {
            Tree::Map(entries.into_iter().map(|(key, value)| (Tree::Text(key), from_json(value))).collect())
        }),
    }
}

fn escaped(entries: &serde_json::Map<String, Json>) -> Option<Tree> {
    let (key, inner) = entries.iter().next().filter(|_| entries.len() == 1)?;
    match key.as_str() {
        "$float" => inner.as_str()?.parse().ok().map(Tree::F64),
        "$some" => Some(Tree::Option(Some(Box::new(from_json(inner.clone()))))),
        "$map" => {
            let pairs: Vec<(Json, Json)> = serde_json::from_value(inner.clone()).ok()?;
            Some(Tree::Map(pairs.into_iter().map(|(key, value)| (from_json(key), from_json(value))).collect()))
        }
        _ => None,
    }
}
