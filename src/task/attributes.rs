//! An operator's attributes, or any other value, as a tree that serde writes and reads.
//!
//! JSON's own tree would not do: it loses NaN and the infinities, an option within an option, and keys that are not text.

use std::cmp::Ordering;

use serde::de::value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{IntoDeserializer, Visitor};
use serde::{Deserializer, Serialize, Serializer, ser};

/// A serialized value. A struct becomes a map keyed by its field names. An enum variant becomes its name, or a map from
/// its name to its contents.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Tree {
    Unit,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    F32(f32),
    F64(f64),
    Text(String),
    Option(Option<Box<Tree>>),
    List(Vec<Tree>),
    /// In the order of the keys, so that equal maps give equal trees.
    Map(Vec<(Tree, Tree)>),
}

impl Tree {
    pub fn of(value: impl Serialize) -> Result<Self, Error> {
        value.serialize(Writer)
    }

    fn variant(name: &str, contents: Self) -> Self {
        Self::Map(vec![(Self::Text(name.to_owned()), contents)])
    }

    /// Puts the keys of a map in order. Those that are not text go by their spelling, since floats have no order.
    fn map(mut entries: Vec<(Self, Self)>) -> Self {
        let order = |one: &Self, other: &Self| match (one, other) {
            (Self::Text(one), Self::Text(other)) => one.cmp(other),
            (Self::Text(_), _) => Ordering::Less,
            (_, Self::Text(_)) => Ordering::Greater,
            _ => format!("{one:?}").cmp(&format!("{other:?}")),
        };
        entries.sort_by(|one, other| order(&one.0, &other.0));
        Self::Map(entries)
    }
}

impl Serialize for Tree {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Unit => serializer.serialize_unit(),
            Self::Bool(value) => value.serialize(serializer),
            Self::Unsigned(value) => value.serialize(serializer),
            Self::Signed(value) => value.serialize(serializer),
            Self::F32(value) => value.serialize(serializer),
            Self::F64(value) => value.serialize(serializer),
            Self::Text(value) => value.serialize(serializer),
            Self::Option(value) => value.serialize(serializer),
            Self::List(items) => items.serialize(serializer),
            Self::Map(entries) => serializer.collect_map(entries.iter().map(|(key, value)| (key, value))),
        }
    }
}

struct Writer;

/// A list or a map that is being written, and the variant that it belongs to, if any.
#[derive(Default)]
struct Compound {
    variant: Option<&'static str>,
    keys: Vec<Tree>,
    values: Vec<Tree>,
}

impl Compound {
    fn finish(self, is_map: bool) -> Result<Tree, Error> {
        let tree =
            if is_map { Tree::map(self.keys.into_iter().zip(self.values).collect()) } else { Tree::List(self.values) };
        Ok(self.variant.into_iter().fold(tree, |tree, name| Tree::variant(name, tree)))
    }
}

macro_rules! plain {
    ($($method:ident($type:ty) $variant:ident;)*) => {$(
        fn $method(self, value: $type) -> Result<Tree, Error> {
            Ok(Tree::$variant(value.into()))
        }
    )*};
}

macro_rules! starts {
    ($($method:ident($($type:ty),*) $kind:ident;)* [$($of_variant:ident $its_kind:ident;)*]) => {
        $(
            type $kind = Compound;

            fn $method(self, $(_: $type),*) -> Result<Compound, Error> {
                Ok(Compound::default())
            }
        )*
        $(
            type $its_kind = Compound;

            fn $of_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Compound, Error> {
                Ok(Compound { variant: Some(variant), ..Compound::default() })
            }
        )*
    };
}

impl Serializer for Writer {
    type Ok = Tree;
    type Error = Error;

    plain! {
        serialize_bool(bool) Bool; serialize_f32(f32) F32; serialize_f64(f64) F64; serialize_char(char) Text; serialize_str(&str) Text;
        serialize_u8(u8) Unsigned; serialize_u16(u16) Unsigned; serialize_u32(u32) Unsigned; serialize_u64(u64) Unsigned;
        serialize_i8(i8) Signed; serialize_i16(i16) Signed; serialize_i32(i32) Signed; serialize_i64(i64) Signed;
    }

    starts! {
        serialize_seq(Option<usize>) SerializeSeq;
        serialize_tuple(usize) SerializeTuple;
        serialize_tuple_struct(&'static str, usize) SerializeTupleStruct;
        serialize_map(Option<usize>) SerializeMap;
        serialize_struct(&'static str, usize) SerializeStruct;
        [serialize_tuple_variant SerializeTupleVariant; serialize_struct_variant SerializeStructVariant;]
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<Tree, Error> {
        self.collect_seq(bytes)
    }

    fn serialize_none(self) -> Result<Tree, Error> {
        Ok(Tree::Option(None))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Tree, Error> {
        Tree::of(value).map(|inner| Tree::Option(Some(Box::new(inner))))
    }

    fn serialize_unit(self) -> Result<Tree, Error> {
        Ok(Tree::Unit)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<Tree, Error> {
        Ok(Tree::Unit)
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<Tree, Error> {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<Tree, Error> {
        Tree::of(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<Tree, Error> {
        Tree::of(value).map(|contents| Tree::variant(variant, contents))
    }
}

/// Serde has a trait for each kind of list and of struct.
macro_rules! compounds {
    ($($kind:ident::$method:ident($($key:ident)?) $is_map:literal;)*) => {$(
        impl ser::$kind for Compound {
            type Ok = Tree;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Result<(), Error> {
                $(self.keys.push(Tree::Text($key.to_owned()));)?
                Tree::of(value).map(|value| self.values.push(value))
            }

            fn end(self) -> Result<Tree, Error> {
                self.finish($is_map)
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element() false;
    SerializeTuple::serialize_element() false;
    SerializeTupleStruct::serialize_field() false;
    SerializeTupleVariant::serialize_field() false;
    SerializeStruct::serialize_field(key) true;
    SerializeStructVariant::serialize_field(key) true;
}

impl ser::SerializeMap for Compound {
    type Ok = Tree;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        Tree::of(key).map(|key| self.keys.push(key))
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        Tree::of(value).map(|value| self.values.push(value))
    }

    fn end(self) -> Result<Tree, Error> {
        self.finish(true)
    }
}

impl IntoDeserializer<'_> for Tree {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Tree {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Unit => visitor.visit_unit(),
            Self::Bool(value) => visitor.visit_bool(value),
            Self::Unsigned(value) => visitor.visit_u64(value),
            Self::Signed(value) => visitor.visit_i64(value),
            Self::F32(value) => visitor.visit_f32(value),
            Self::F64(value) => visitor.visit_f64(value),
            Self::Text(text) => visitor.visit_string(text),
            Self::Option(None) => visitor.visit_none(),
            Self::Option(Some(inner)) => visitor.visit_some(*inner),
            Self::List(items) => SeqDeserializer::new(items.into_iter()).deserialize_any(visitor),
            Self::Map(entries) => MapDeserializer::new(entries.into_iter()).deserialize_any(visitor),
        }
    }

    /// JSON does not mark `Some`, so any tree that is neither a unit nor an option is read as `Some`.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self, Self::Unit | Self::Option(_)) {
            self.deserialize_any(visitor)
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self {
            Self::Text(name) => visitor.visit_enum(name.into_deserializer()),
            Self::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(MapDeserializer::new(entries.into_iter())))
            }
            other => other.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct
        identifier ignored_any
    }
}
