//! The operator's policy file.

use serde::Deserialize;
use wildmatch::WildMatchPattern;

use super::{
    guard::Guard,
    service::{MANAGED_BY, MetaKey, Service},
};
use crate::{
    k8s::null_as_default,
    model::{
        Finding, FindingReason, Imposed, KEY_PREFIX, Labels, Owner, Reason, Result, Spec,
        name::{self, Rule},
        text::{quote, some_of},
    },
};

type Wildcard = WildMatchPattern<'*', '\0'>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Policy {
    #[serde(deserialize_with = "null_as_default")]
    borrowed_namespaces: Vec<Checked<NAMESPACE_PATTERN>>,
    #[serde(deserialize_with = "null_as_default")]
    namespace_labels: std::collections::BTreeMap<Checked<KEY>, Checked<LABEL_VALUE>>,
    #[serde(deserialize_with = "null_as_default")]
    annotations: Annotations,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Annotations {
    #[serde(deserialize_with = "null_as_default")]
    deny: Vec<Checked<KEY_PATTERN>>,
    #[serde(deserialize_with = "null_as_default")]
    set: std::collections::BTreeMap<Checked<KEY>, String>,
}

const NAMESPACE_PATTERN: usize = 0;
const KEY_PATTERN: usize = 1;
const KEY: usize = 2;
const LABEL_VALUE: usize = 3;

const RULES: [Rule; 4] = [
    Rule {
        holds: |pattern| {
            (name::DNS_LABEL.holds)(&pattern.replace("{owner}", "a").replace('*', "a"))
        },
        expected: "a namespace, in which * and {owner} may stand",
    },
    Rule {
        holds: |pattern| (name::KEY.holds)(&pattern.replace('*', "a").to_ascii_lowercase()),
        expected: "an annotation's key, in which * may stand",
    },
    Rule {
        holds: |key| {
            (name::KEY.holds)(&key.replace("{owner}", "a"))
                && !key.starts_with(KEY_PREFIX)
                && key != MANAGED_BY
        },
        expected: "a label's or annotation's key, and none that infralb reserves",
    },
    Rule {
        holds: |value| (name::WORD.holds)(&value.replace("{owner}", "a")),
        expected: name::WORD.expected,
    },
];

/// Text that is checked as it is parsed, so that an error has its line.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Checked<const RULE: usize>(String);

impl<'de, const RULE: usize> Deserialize<'de> for Checked<RULE> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = serde_saphyr::Spanned::<String>::deserialize(deserializer)?;
        if (RULES[RULE].holds)(text.value.trim()) {
            return Ok(Self(text.value.trim().to_owned()));
        }
        let (line, value) = (text.referenced.line(), quote(&text.value));
        Err(serde::de::Error::custom(format!(
            "line {line}: {value} must be {}",
            RULES[RULE].expected
        )))
    }
}

impl Policy {
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let policy: Option<Self> =
            serde_saphyr::from_reader(file).map_err(|error| error.without_snippet().to_string())?;
        Ok(policy.unwrap_or_default())
    }

    /// Whether borrowed credentials may reach `namespace` for an owner in `owner`.
    pub(super) fn lends(&self, namespace: &str, owner: &str) -> bool {
        self.borrowed_namespaces
            .iter()
            .any(|pattern| Wildcard::new(&pattern.0.replace("{owner}", owner)).matches(namespace))
    }

    pub(super) fn namespace_labels(&self, owner: &str) -> Labels {
        let labels = self.namespace_labels.iter();
        labels
            .map(|(key, value)| {
                (key.0.replace("{owner}", owner), value.0.replace("{owner}", owner))
            })
            .collect()
    }

    /// Refuses the annotations that are denied.
    pub(super) fn admit(&self, spec: &Spec) -> Result<()> {
        let deny = &self.annotations.deny;
        let denied = |key: &&String| {
            deny.iter().any(|pattern| Wildcard::new_case_insensitive(&pattern.0).matches(key))
        };
        let refused: Vec<_> = spec.annotations.keys().filter(denied).collect();
        if refused.is_empty() {
            return Ok(());
        }
        Err(Reason::PolicyDenied.error(format!(
            "the server's policy denies the annotation {}. Remove it, or ask the operator to allow it.",
            some_of(&refused)
        )))
    }

    /// What it sets on the Services of `owner`.
    pub(super) fn imposed(&self, owner: &Owner) -> Imposed {
        let fill = |text: &str| text.replace("{owner}", &owner.namespace);
        let annotations =
            self.annotations.set.iter().map(|(key, value)| (fill(&key.0), fill(value)));
        Imposed { labels: Labels::new(), annotations: annotations.collect() }
    }
}

/// Names the part of `imposed` that `service` lacks because it would cost an address.
pub fn deferred(service: &Service, imposed: &Imposed) -> Option<Finding> {
    let mut left_off = Vec::new();
    for key in MetaKey::all(&imposed.labels, &imposed.annotations) {
        let value = key.get(&imposed.labels, &imposed.annotations);
        if key.get(&service.meta.labels, &service.meta.annotations) == value {
            continue;
        }
        let mut next = service.clone();
        key.set(&mut next.meta.labels, &mut next.meta.annotations, value);
        if Guard::all(service, None).harm(&next).is_some() {
            left_off.push(key.to_string());
        }
    }
    (!left_off.is_empty()).then(|| {
        FindingReason::PolicyDeferred.finding(
            format!("The policy sets {}, which is left off {} because it could take its address away.", some_of(&left_off), service.place()),
            "Nothing is needed: the policy holds for new Services. To apply it here, delete the load balancer and make it again, with a new address.",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_users_save_it_gives_the_same_policy() {
        for text in [
            "borrowedNamespaces: [\"{owner}-*\"]\n",
            "\u{feff}---\r\nborrowedNamespaces:\r\n  - ' {owner}-* '\r\nannotations:\r\n  deny:\r\nnamespaceLabels: ~\r\n",
            r#"{"borrowedNamespaces": ["{owner}-*"], "annotations": null}"#,
        ] {
            let policy = Policy::parse(text.as_bytes()).unwrap();
            assert!(policy.lends("lab-vms", "lab") && !policy.lends("other-vms", "lab"), "{text}");
        }
        for empty in ["", "# nothing yet\n", "{}"] {
            assert!(!Policy::parse(empty.as_bytes()).unwrap().lends("lab-vms", "lab"));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (words, mistake) in [
            ("borrowedNamespace", "borrowedNamespace: [a]"),
            ("{ownr}", "borrowedNamespaces: ['{ownr}-*']"),
            ("infralb.io/owner", "annotations: {set: {infralb.io/owner: x}}"),
            ("not valid!", "namespaceLabels: {team: not valid!}"),
        ] {
            let error = Policy::parse(format!("# a comment\n{mistake}\n").as_bytes()).unwrap_err();
            assert!(error.contains("line 2") && error.contains(words), "{error}");
        }
    }
}
