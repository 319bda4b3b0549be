//! The operator's policy: what it sets on an owner's Services, and what that owner may ask for.
//!
//! `file` parses it, and `admit` checks a request and a running Service against it, with the rules for
//! `addresses`.

mod addresses;
mod admit;
mod file;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, anyhow};
use wildmatch::WildMatchPattern;

pub use self::file::Policy;
use self::file::Rule;
use crate::model::{Imposed, Labels, Owner, name};

type Wildcard = WildMatchPattern<'*', '\0'>;

/// The policy as it holds for one owner.
#[derive(Clone, Copy)]
pub struct OwnerPolicy<'a> {
    policy: &'a Policy,
    rule: &'a Rule,
    owner: &'a Owner,
}

impl Policy {
    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// The error names the file, and the line of a mistake.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let file = std::fs::read(path)
            .with_context(|| format!("cannot read the policy {}", path.display()))?;
        Self::parse(&file)
            .map_err(|words| anyhow!("the policy {} is invalid: {words}", path.display()))
    }

    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let policy: Option<Self> =
            serde_saphyr::from_reader(file).map_err(|error| error.without_snippet().to_string())?;
        // Shell redirection truncates the file before writing it, so an empty file must not clear the
        // policy.
        policy.ok_or_else(|| "it is empty. For a policy without any key, write {}".into())
    }

    /// Whether borrowed credentials may reach `namespace` for an owner in `owner`.
    pub(super) fn lends(&self, namespace: &str, owner: &str) -> bool {
        let mut patterns = self.borrowed_namespaces.iter();
        patterns.any(|pattern| Wildcard::new(&fill(pattern, owner)).matches(namespace))
    }

    pub(super) fn namespace_labels(&self, owner: &str) -> Labels {
        let labels = self.namespace_labels.iter();
        labels.map(|(key, value)| (fill(key, owner), fill(value, owner))).collect()
    }

    pub(super) fn of<'a>(&'a self, owner: &'a Owner) -> OwnerPolicy<'a> {
        let rule = self.rules.iter().find(|rule| rule.owners.matches(owner));
        OwnerPolicy { policy: self, rule: rule.unwrap_or(&self.no_rule), owner }
    }
}

impl OwnerPolicy<'_> {
    /// What it sets on the owner's Services.
    pub fn imposed(self) -> Imposed {
        let namespace = &self.owner.namespace;
        let annotations = self.policy.annotations.set.iter().chain(&self.rule.annotations.set);
        Imposed {
            labels: self.labels().filter(is_valid_label).collect(),
            annotations: annotations
                .map(|(key, value)| (fill(key, namespace), fill(value, namespace)))
                .collect(),
            class: self.rule.class.as_deref().map(Into::into),
            node_ports: self.rule.node_ports,
        }
    }

    /// Whether the owner may have `host` on a gateway, beside the names of its namespace.
    pub fn allows_hostname(self, host: &str) -> bool {
        self.rule.hostnames.iter().any(|pattern| {
            let pattern = fill(pattern.trim_end_matches('.'), &self.owner.namespace);
            Wildcard::new_case_insensitive(&pattern).matches(host)
        })
    }

    pub fn max_load_balancers(self) -> Option<usize> {
        self.rule.max_load_balancers
    }

    fn labels(self) -> impl Iterator<Item = (String, String)> {
        let namespace = &self.owner.namespace;
        self.rule.labels.iter().map(|(key, value)| (fill(key, namespace), fill(value, namespace)))
    }
}

fn fill(text: &str, owner_namespace: &str) -> String {
    text.replace("{owner}", owner_namespace)
}

/// A long namespace can make a label too long, and Kubernetes would then refuse every write.
fn is_valid_label((key, value): &(String, String)) -> bool {
    (name::KEY.holds)(key) && (name::WORD.holds)(value)
}
