//! The types into which fields are read. They borrow from the text where they can.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A string that borrows where it can, as a bare `Cow` in a list does not.
#[derive(Default, Hash, Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A field's JSON, to be parsed when it is needed.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(transparent)]
pub struct Raw<'a>(#[serde(borrow)] Option<&'a RawValue>);

impl<'a> Raw<'a> {
    /// The default if the field is absent, and `None` if it has another type.
    pub fn parse<T: Default + Deserialize<'a>>(self) -> Option<T> {
        self.0.map_or_else(|| Some(T::default()), |json| serde_json::from_str(json.get()).ok())
    }
}

impl Hash for Raw<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.map_or("", RawValue::get).hash(hasher);
    }
}

/// A whole number, which torch writes as a number in some places and as a string in others. Anything else is none.
#[derive(Clone, Copy, Default, Hash)]
pub struct Whole(pub Option<i64>);

impl Whole {
    pub fn get<T: TryFrom<i64>>(self) -> Option<T> {
        self.0?.try_into().ok()
    }
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl Visitor<'_> for Whole {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self(Some(number)))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number.try_into().ok()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self, E> {
        Ok(Self(Some(number as i64).filter(|&whole| whole as f64 == number)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(text.trim().parse().ok()))
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self(None))
    }
}

/// Any JSON value. It is a third as large as serde_json's, and borrows its strings.
#[derive(Default)]
pub enum Datum<'a> {
    Bool(bool),
    Unsigned(u64),
    Negative(i64),
    Text(Cow<'a, str>),
    List(Vec<Self>),
    #[default]
    Other,
}

impl Datum<'_> {
    pub fn number(&self) -> Option<u64> {
        if let Self::Unsigned(number) = *self { Some(number) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn list(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub fn item(&self, index: usize) -> Option<&Self> {
        self.list()?.get(index)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Datum<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::Other)
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Datum<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self, E> {
        Ok(Self::Bool(flag))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Unsigned(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Negative(number))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self, E> {
        Ok(Self::Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            // Most lists then need not grow.
            list.reserve(if list.is_empty() { 12 } else { 1 });
            list.push(item);
        }
        Ok(Self::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(fields).map(|_| Self::Other)
    }
}
