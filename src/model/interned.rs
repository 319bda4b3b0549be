//! Text that many cached objects have in common, such as a label's key or a condition's reason.

use std::{
    borrow::Borrow,
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
};

use internment::ArcIntern;
use serde::{Deserialize, Serialize, Serializer};

/// One pointer to the only copy of a string, which is freed with its last user.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub struct Interned(ArcIntern<String>);

impl From<String> for Interned {
    fn from(text: String) -> Self {
        Self(ArcIntern::new(text))
    }
}

impl From<&str> for Interned {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl Deref for Interned {
    type Target = String;

    fn deref(&self) -> &String {
        &self.0
    }
}

impl Borrow<str> for Interned {
    fn borrow(&self) -> &str {
        self
    }
}

/// `ArcIntern` hashes its address, which another string can have later.
impl Hash for Interned {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.as_str().hash(hasher);
    }
}

impl PartialEq<&str> for Interned {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl fmt::Display for Interned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl Serialize for Interned {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hash;

    #[test]
    fn equal_texts_share_one_copy_and_hash_by_their_content() {
        let [one, other] = ["shared"; 2].map(Interned::from);
        assert_eq!(one.as_ptr(), other.as_ptr());
        assert_eq!(hash(&one), hash(&"shared"));
    }
}
