//! One definition, two encodings.
//!
//! In JSON a record is an object with named fields and a word for each enum value. In MessagePack it is an array of
//! the same fields in order, with a number for each enum value. A writer leaves out trailing fields that have their
//! default, and a reader fills those in and skips the ones that it does not know. Serde's derive gives the first
//! encoding; the macros here add the second. So fields may be appended and values added, but never reordered.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::ser::SerializeSeq;

/// A struct as a run of array elements.
pub(crate) trait Fields: Sized {
    /// How many elements are left once trailing defaults are dropped.
    fn written_len(&self) -> usize;
    fn write_fields<S: SerializeSeq>(&self, len: usize, array: &mut S) -> Result<(), S::Error>;
    /// Reads the rest of the array.
    fn read_fields<'de, A: SeqAccess<'de>>(array: &mut A) -> Result<Self, A::Error>;
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn skip_rest<'de, A: SeqAccess<'de>>(array: &mut A) -> Result<(), A::Error> {
    while array.next_element::<IgnoredAny>()?.is_some() {}
    Ok(())
}

pub(crate) struct FieldsVisitor<T>(pub PhantomData<T>);

impl<'de, T: Fields> Visitor<'de> for FieldsVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of fields")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<T, A::Error> {
        T::read_fields(&mut array)
    }
}

/// Defines structs. Fields before the `..` are always written; those after it only when they differ from the default.
macro_rules! records {
    ($(
        $(#[$meta:meta])*
        $name:ident {
            $($(#[$always_meta:meta])* $always:ident: $always_type:ty,)*
            ..
            $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        // The derives become inherent functions, which the trait impls below call for the JSON form.
        #[serde(remote = "Self")]
        #[schemars(!remote)]
        pub struct $name {
            $($(#[$always_meta])* pub $always: $always_type,)*
            $(
                $(#[$optional_meta])*
                #[serde(default, skip_serializing_if = "crate::positional::is_default")]
                pub $optional: $optional_type,
            )*
        }

        impl $crate::positional::Fields for $name {
            fn written_len(&self) -> usize {
                let needed = [
                    $({ let _ = &self.$always; true },)*
                    $(!$crate::positional::is_default(&self.$optional),)*
                ];
                needed.iter().rposition(|&needed| needed).map_or(0, |last| last + 1)
            }

            fn write_fields<S: serde::ser::SerializeSeq>(&self, len: usize, array: &mut S) -> Result<(), S::Error> {
                let mut left = 0..len;
                $(if left.next().is_some() { array.serialize_element(&self.$always)? })*
                $(if left.next().is_some() { array.serialize_element(&self.$optional)? })*
                Ok(())
            }

            fn read_fields<'de, A: serde::de::SeqAccess<'de>>(array: &mut A) -> Result<Self, A::Error> {
                let fields = Self {
                    $($always: array.next_element()?
                        .ok_or_else(|| <A::Error as serde::de::Error>::missing_field(stringify!($always)))?,)*
                    $($optional: array.next_element::<Option<$optional_type>>()?.flatten().unwrap_or_default(),)*
                };
                $crate::positional::skip_rest(array)?;
                Ok(fields)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use $crate::positional::Fields;
                if serializer.is_human_readable() {
                    return Self::serialize(self, serializer);
                }
                let len = self.written_len();
                let mut array = serializer.serialize_seq(Some(len))?;
                self.write_fields(len, &mut array)?;
                serde::ser::SerializeSeq::end(array)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    return Self::deserialize(deserializer);
                }
                deserializer.deserialize_seq($crate::positional::FieldsVisitor(std::marker::PhantomData))
            }
        }
    )*};
}

/// Defines enums. Each gets a default `Unknown`, number 0, which also stands for numbers from a later release.
macro_rules! words {
    ($(
        #[doc = $doc:literal]
        $name:ident { $($(#[$variant_meta:meta])* $code:literal $word:literal $variant:ident,)* }
    )*) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            #[default]
            Unknown = 0,
            $($(#[$variant_meta])* $variant = $code,)*
        }

        impl $name {
            /// `unknown` is the first.
            pub const WORDS: &[&str] = &["unknown", $($word,)*];

            pub fn name(self) -> &'static str {
                match self {
                    Self::Unknown => "unknown",
                    $(Self::$variant => $word,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    "unknown" => Some(Self::Unknown),
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.serialize_str(self.name())
                } else {
                    serializer.serialize_u8(*self as u8)
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    let word = String::deserialize(deserializer)?;
                    return Self::from_name(&word).ok_or_else(|| serde::de::Error::unknown_variant(&word, Self::WORDS));
                }
                Ok(match u64::deserialize(deserializer)? {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                })
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({
                    "description": $doc.trim(),
                    "type": "string",
                    "enum": Self::WORDS,
                    "x-numbers": [0, $($code,)*],
                })
            }
        }
    )*};
}
