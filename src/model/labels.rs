//! Labels, annotations and selectors.

use std::{collections::BTreeMap, iter::Map, slice, vec};

use litemap::LiteMap;
use serde::{Deserialize, Serialize, Serializer};

use super::Interned;

/// A sorted map of text. Each cached object has several, and a `BTreeMap` takes over 500 bytes
/// for its first entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Labels(LiteMap<Interned, String>);

type Entry = (Interned, String);

impl Labels {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, key: &str) -> Option<&String> {
        self.0.get(key)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.into_iter()
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.iter().map(|(key, _)| key)
    }

    pub fn insert(&mut self, key: String, value: String) -> Option<String> {
        self.0.insert(key.into(), value)
    }

    pub fn remove(&mut self, key: &str) -> Option<String> {
        self.0.remove(key)
    }

    pub fn extend(&mut self, pairs: impl IntoIterator<Item = (String, String)>) {
        self.0.extend(pairs.into_iter().map(|(key, value)| (key.into(), value)));
    }

    /// Also frees the capacity of the dropped entries, of which there can be thousands.
    pub fn retain(&mut self, mut keep: impl FnMut(&String, &String) -> bool) {
        let mut pairs = std::mem::take(&mut self.0).into_tuple_vec();
        pairs.retain(|(key, value)| keep(key, value));
        pairs.shrink_to_fit();
        self.0 = LiteMap::from_sorted_store_unchecked(pairs);
    }
}

/// `LiteMap` itself writes an empty map as a list.
impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self)
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(map: BTreeMap<String, String>) -> Self {
        let mut labels = Self(LiteMap::with_capacity(map.len()));
        labels.extend(map);
        labels
    }
}

impl From<Labels> for BTreeMap<String, String> {
    fn from(labels: Labels) -> Self {
        labels.into_iter().collect()
    }
}

impl FromIterator<(String, String)> for Labels {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

impl IntoIterator for Labels {
    type Item = (String, String);
    type IntoIter = Map<vec::IntoIter<Entry>, fn(Entry) -> Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_tuple_vec().into_iter().map(|(key, value)| (key.to_string(), value))
    }
}

impl<'a> IntoIterator for &'a Labels {
    type Item = (&'a String, &'a String);
    type IntoIter = Map<slice::Iter<'a, Entry>, fn(&'a Entry) -> Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.as_slice().iter().map(|(key, value)| (key, value))
    }
}

/// Whether `labels` holds every pair of `wanted`.
pub fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Builds a map from borrowed pairs.
pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Labels {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// Labels in the form that `kubectl -l` and the API's `labelSelector` take.
pub fn selector_text(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;

    #[test]
    fn dropped_entries_keep_no_room() {
        let mut labels: Labels = (0..1_000).map(|key| (key.to_string(), String::new())).collect();
        labels.retain(|key, _| key == "7");
        assert_eq!(labels.0.into_tuple_vec().capacity(), 1);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_last_value_wins_and_the_json_is_that_of_a_btree_map(
            first in vec(("[a-e]", "[0-9]"), 0..6),
            more in vec(("[a-e]", "[0-9]"), 0..6),
        ) {
            let mut labels = Labels::from_iter(first.clone());
            labels.extend(more.clone());
            let map = BTreeMap::from_iter([first, more].concat());
            prop_assert_eq!(json!(labels), json!(map));
            prop_assert_eq!(Labels::deserialize(json!(map)).unwrap(), labels);
        }
    }
}
