//! Fields that many records have alike, such as a frame's file or a process's settings. Equal ones are decoded once.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::unpack::{AS_BYTES, Input};

/// A thread remembers so many values, of at most so many bytes each.
const MOST_VALUES: usize = 1024;
const MOST_BYTES: usize = 16 << 10;

/// A value that its clones share until one of them is changed. It is stored as the value itself.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shared<T>(Arc<T>);

impl<T: Clone> Shared<T> {
    pub fn into_inner(self) -> T {
        Arc::unwrap_or_clone(self.0)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl From<&str> for Shared<String> {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl PartialEq<&str> for Shared<String> {
    fn eq(&self, text: &&str) -> bool {
        **self == *text
    }
}

impl<I, T: FromIterator<I>> FromIterator<I> for Shared<T> {
    fn from_iter<A: IntoIterator<Item = I>>(items: A) -> Self {
        T::from_iter(items).into()
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl<T: fmt::Display> fmt::Display for Shared<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl<T: JsonSchema> JsonSchema for Shared<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

impl<T: Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: DeserializeOwned + Any + Send + Sync> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(AS_BYTES, Sharer(PhantomData))
    }
}

/// Values by their encoded bytes.
type Cache = FxHashMap<Box<[u8]>, Arc<dyn Any + Send + Sync>>;

thread_local! {
    static RECENT: RefCell<Cache> = RefCell::default();
}

struct Sharer<T>(PhantomData<T>);

impl<'de, T: DeserializeOwned + Any + Send + Sync> Visitor<'de> for Sharer<T> {
    type Value = Shared<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a field")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<Shared<T>, D::Error> {
        T::deserialize(deserializer).map(Shared::from)
    }

    #[inline]
    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Shared<T>, E> {
        if let Some(value) = RECENT.with_borrow(|recent| Arc::clone(recent.get(bytes)?).downcast().ok()) {
            return Ok(Shared(value));
        }
        let value = Arc::new(T::deserialize(&mut Input::new(bytes)).map_err(E::custom)?);
        if bytes.len() <= MOST_BYTES {
            RECENT.with_borrow_mut(|recent| {
                if recent.len() == MOST_VALUES {
                    recent.clear();
                }
                recent.insert(bytes.into(), Arc::clone(&value) as _);
            });
        }
        Ok(Shared(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_fields_are_one_value_until_one_is_changed() {
        let bytes = rmp_serde::to_vec(&["train.py", "model.py", "train.py"]).unwrap();
        let mut files = Vec::<Shared<String>>::deserialize(&mut Input::new(&bytes)).unwrap();
        assert!(Arc::ptr_eq(&files[0].0, &files[2].0));
        files[2].push('c');
        assert_eq!(files, ["train.py", "model.py", "train.pyc"]);
        assert_eq!(rmp_serde::from_slice::<Vec<Shared<String>>>(&bytes).unwrap()[2], "train.py");
    }

    #[test]
    fn equal_bytes_are_still_read_by_their_fields_type() {
        let bytes = rmp_serde::to_vec(&([1], [1], [1])).unwrap();
        assert!(<(Shared<Vec<u8>>, Shared<Vec<u64>>, Shared<Vec<u8>>)>::deserialize(&mut Input::new(&bytes)).is_ok());
        assert!(<(Shared<Vec<u8>>, Shared<String>, Shared<Vec<u8>>)>::deserialize(&mut Input::new(&bytes)).is_err());
    }
}
