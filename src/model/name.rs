//! Kubernetes' rules for names, and the derivation of a Service's name.

use std::net::IpAddr;

use sha2::{Digest, Sha256};

/// A rule for a piece of text, with the words that describe it in an error.
#[derive(Clone, Copy)]
pub struct Rule {
    pub holds: fn(&str) -> bool,
    pub expected: &'static str,
}

pub const DNS_LABEL: Rule = Rule {
    holds: is_dns_label,
    expected: "at most 63 lower-case letters, digits and '-', with a letter or digit at each end",
};
pub const OBJECT_NAME: Rule = Rule {
    holds: is_subdomain,
    expected: "at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end",
};
pub const KIND: Rule = Rule {
    holds: |kind| kind.is_empty() || is_word(kind),
    expected: "at most 63 letters, digits, '-', '_' and '.', such as KubevirtCluster",
};
pub const WORD: Rule = Rule {
    holds: |value| value.is_empty() || is_word(value),
    expected: "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
};
pub const KEY: Rule = Rule {
    holds: is_key,
    expected: "a name of at most 63 letters, digits, '-', '_' and '.', after an optional DNS prefix and '/'",
};
pub const HOST: Rule = Rule {
    holds: |host| host.parse::<IpAddr>().is_ok() || is_hostname(host),
    expected: "a DNS name or an IP address, without a scheme, a port or brackets",
};
pub const ROUTE_HOST: Rule = Rule {
    holds: is_route_host,
    expected: "a name such as shop, *, shop.example.com or *.example.com, without a scheme or a port",
};

fn is_run(text: &str, end: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(end)
        && bytes.last().is_some_and(end)
        && bytes.iter().all(|byte| end(byte) || inner.contains(byte))
}

fn is_dns_part(text: &str) -> bool {
    is_run(text, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_part(text)
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_part)
}

fn is_hostname(text: &str) -> bool {
    // A name of only digits and dots is a mistyped address.
    is_subdomain(&text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase())
        && !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

fn is_route_host(text: &str) -> bool {
    let rest = text.strip_prefix("*.").unwrap_or(text);
    let is_name = rest.split('.').all(is_dns_label) && (!text.contains('.') || is_hostname(rest));
    text == "*" || (text.len() <= 253 && is_name)
}

/// Lower case and without a final dot, as a route's hostname must be.
pub fn normalize_host(host: &str) -> String {
    let host = host.trim();
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

/// Whether a route for `pattern` matches all that one for `name` does. Either may be a wildcard.
pub fn covers(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix('*').map_or(pattern == name, |suffix| name.ends_with(suffix))
}

/// `name`, or for a wildcard one of the names that it matches.
pub fn concrete(name: &str) -> String {
    name.replacen('*', "wildcard", 1)
}

fn is_word(text: &str) -> bool {
    text.len() <= 63 && is_run(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_word(name),
        None => is_word(text),
    }
}

fn is_service_name(text: &str) -> bool {
    is_dns_label(text) && text.starts_with(|first: char| first.is_ascii_lowercase())
}

/// The Service's name for an object name. This is a stored format: it must never change.
pub fn service_name(name: &str) -> String {
    if is_service_name(name) {
        return name.to_owned();
    }
    let prefix =
        if name.starts_with(|first: char| first.is_ascii_lowercase()) { "" } else { "lb-" };
    let stem: String = prefix
        .chars()
        .chain(name.chars().map(|c| if c == '.' { '-' } else { c }))
        .take(52)
        .collect();
    format!("{}-{}", stem.trim_end_matches('-'), short_hash(name))
}

/// The first ten hex digits of the SHA-256. Stored formats depend on it.
pub fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    let hash =
        Sha256::digest(bytes).iter().take(5).fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    format!("{hash:010x}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn derived_names_match_the_stored_format() {
        assert_eq!(service_name("edge-2-lb"), "edge-2-lb");
        assert_eq!(service_name("2team.prod-lb"), "lb-2team-prod-lb-9c2cd28753");
        assert_eq!(service_name("a.b"), "a-b-2e7336dc8e");
        assert_eq!(service_name(&"a".repeat(63)), "a".repeat(63));
        assert_eq!(service_name(&"a".repeat(64)), "a".repeat(52) + "-ffe054fe7a");
    }

    #[test]
    fn hosts_are_names_or_addresses_and_nothing_more() {
        for good in ["api.example.net", "API.Example.net.", "192.0.2.1", "2001:db8::1"] {
            assert!((HOST.holds)(good), "{good}");
        }
        for bad in ["", "https://a.net", "a.net:443", "[::1]", "192.0.2.300", "a b"] {
            assert!(!(HOST.holds)(bad), "{bad}");
        }
    }

    #[test]
    fn a_routes_wildcard_is_a_whole_first_label() {
        for good in ["*", "shop", "404", "a.example.net", "*.example.net"] {
            assert!((ROUTE_HOST.holds)(good), "{good}");
        }
        for bad in
            ["", "*.", "**", "*a.net", "a.*.net", "*.*.net", "a..net", "192.0.2.1", "a:80", "ü"]
        {
            assert!(!(ROUTE_HOST.holds)(bad), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_object_name_gives_its_own_valid_service_name(
            name in "[a-z0-9]([a-z0-9-]{0,70}[a-z0-9])?(\\.[a-z0-9]{1,40}){0,3}",
        ) {
            let derived = service_name(&name);
            prop_assert!(is_service_name(&derived));
            prop_assert_eq!(&service_name(&derived), &derived);
            prop_assert_ne!(service_name(&format!("{name}.x")), service_name(&format!("{name}-x")));
        }
    }
}
