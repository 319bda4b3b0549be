//! The policy file's keys. Each value is checked as it is parsed, so that an error has its line.

use std::{collections::BTreeMap, ops::Deref};

use serde::{Deserialize, Deserializer, de::Error as _};
use serde_saphyr::Spanned;

use super::{Wildcard, addresses::Range};
use crate::{
    infra::objects::service::MANAGED_BY,
    k8s::null_as_default,
    model::{KEY_PREFIX, Owner, name, text::quote},
};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Policy {
    #[serde(deserialize_with = "null_as_default")]
    pub(super) borrowed_namespaces: Vec<Checked<BORROWED_PATTERN>>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) namespace_labels: BTreeMap<Checked<KEY>, Checked<LABEL_VALUE>>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) annotations: Annotations,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) rules: Vec<Rule>,
    /// The default rule, for an owner that no rule matches.
    #[serde(skip)]
    pub(super) no_rule: Rule,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Annotations {
    #[serde(deserialize_with = "null_as_default")]
    pub deny: Vec<Checked<KEY_PATTERN>>,
    #[serde(deserialize_with = "null_as_default")]
    pub set: BTreeMap<Checked<KEY>, String>,
}

impl Annotations {
    pub fn denies(&self, key: &str) -> bool {
        self.deny.iter().any(|pattern| Wildcard::new_case_insensitive(pattern).matches(key))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Rule {
    #[serde(deserialize_with = "null_as_default")]
    pub owners: Owners,
    pub class: Option<Checked<CLASS>>,
    #[serde(deserialize_with = "null_as_default")]
    pub labels: BTreeMap<Checked<KEY>, Checked<LABEL_VALUE>>,
    #[serde(deserialize_with = "null_as_default")]
    pub annotations: Annotations,
    /// `None` allows each address that no rule lists.
    pub addresses: Option<Vec<Range>>,
    #[serde(deserialize_with = "null_as_default")]
    pub hostnames: Vec<Checked<HOST_PATTERN>>,
    pub max_load_balancers: Option<usize>,
    pub node_ports: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Owners {
    kind: Pattern<KIND_PATTERN>,
    namespace: Pattern<NAMESPACE_PATTERN>,
    name: Pattern<NAME_PATTERN>,
}

impl Owners {
    pub fn matches(&self, owner: &Owner) -> bool {
        self.kind.matches(&owner.kind)
            && self.namespace.matches(&owner.namespace)
            && self.name.matches(&owner.name)
    }
}

/// One that is left out matches anything.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "Option<Checked<FORM>>")]
struct Pattern<const FORM: usize>(Option<Wildcard>);

impl<const FORM: usize> From<Option<Checked<FORM>>> for Pattern<FORM> {
    fn from(text: Option<Checked<FORM>>) -> Self {
        Self(text.map(|text| Wildcard::new(&text.to_ascii_lowercase())))
    }
}

impl<const FORM: usize> Pattern<FORM> {
    fn matches(&self, text: &str) -> bool {
        self.0.as_ref().is_none_or(|pattern| pattern.matches(&text.to_ascii_lowercase()))
    }
}

const BORROWED_PATTERN: usize = 0;
const KEY_PATTERN: usize = 1;
const KEY: usize = 2;
const LABEL_VALUE: usize = 3;
const CLASS: usize = 4;
const KIND_PATTERN: usize = 5;
const NAMESPACE_PATTERN: usize = 6;
const NAME_PATTERN: usize = 7;
const HOST_PATTERN: usize = 8;

const FORMS: [name::Rule; 9] = [
    name::Rule {
        holds: |pattern| {
            (name::DNS_LABEL.holds)(&pattern.replace("{owner}", "a").replace('*', "a"))
        },
        expected: "a namespace, in which * and {owner} may stand",
    },
    name::Rule {
        holds: |pattern| (name::KEY.holds)(&pattern.replace('*', "a").to_ascii_lowercase()),
        expected: "an annotation's key, in which * may stand",
    },
    name::Rule {
        holds: |key| {
            (name::KEY.holds)(&key.replace("{owner}", "a"))
                && !key.starts_with(KEY_PREFIX)
                && key != MANAGED_BY
        },
        expected: "a label's or annotation's key, and none that infralb reserves",
    },
    name::Rule {
        holds: |value| (name::WORD.holds)(&value.replace("{owner}", "a")),
        expected: name::WORD.expected,
    },
    name::KEY,
    name::Rule {
        holds: |pattern| (name::KIND.holds)(&pattern.replace('*', "a")),
        expected: "a kind, such as TenantServices, in which * may stand",
    },
    name::Rule {
        holds: |pattern| (name::DNS_LABEL.holds)(&pattern.replace('*', "a")),
        expected: "one namespace, in which * may stand",
    },
    name::Rule {
        holds: |pattern| (name::OBJECT_NAME.holds)(&pattern.replace('*', "a")),
        expected: "one object's name, in which * may stand",
    },
    name::Rule {
        holds: |pattern| (name::HOST.holds)(&pattern.replace("{owner}", "a").replace('*', "a")),
        expected: "a DNS name, in which * and {owner} may stand",
    },
];

/// Text of one of the [`FORMS`].
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Checked<const FORM: usize>(String);

impl<const FORM: usize> Deref for Checked<FORM> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de, const FORM: usize> Deserialize<'de> for Checked<FORM> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let form = FORMS[FORM];
        parsed(deserializer, form.expected, |text| (form.holds)(text).then(|| Self(text.into())))
    }
}

impl<'de> Deserialize<'de> for Range {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = "an IP address, a CIDR, or a range such as 192.0.2.10-192.0.2.19";
        parsed(deserializer, expected, Self::parse)
    }
}

fn parsed<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let text = Spanned::<String>::deserialize(deserializer)?;
    parse(text.value.trim()).ok_or_else(|| {
        let line = text.referenced.line();
        D::Error::custom(format!("line {line}: {} must be {expected}", quote(&text.value)))
    })
}
