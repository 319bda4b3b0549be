//! Makes text that others wrote safe to pass on.

use std::{error::Error, sync::LazyLock};

use regex_lite::Regex;

/// The most bytes of another system's words that one message quotes.
const RELAY_LIMIT: usize = 1024;

/// Each pattern's first group stays; the rest of the match is a credential.
static CREDENTIALS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    [
        r"()-----BEGIN [A-Z ]+-----.*?(?:-----END [A-Z ]+-----|$)",
        r"(://)[^/\s@]+@",
        r#"(://[^\s?"']*\?)[^\s"']+"#,
        r"(?i)\b((?:bearer|authorization:? +basic) +)[\w.~+/=-]{8,}",
        r#"(?i)((?:api|secret|access|session|private)[-_ ]?key(?:[-_]?id)?\\?["']? *[:=] *\\?["']?)[^\s&"',;]+"#,
        r#"(?i)((?:token|passw(?:or)?d|signature|secret|credential)\\?["']? *[:=] *\\?["']?)[^\s&"',;]+"#,
        r"()\beyJ[\w-]{8,}\.[\w.-]+",
        r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    ]
    .iter()
    .map(|pattern| Regex::new(pattern).expect("the patterns are constant and tested"))
    .collect()
});

/// Sanitizes another system's message: bounded, on one line, and without keys or tokens.
pub fn relay(text: &str) -> String {
    let mut text = plain(&clip(text, 4 * RELAY_LIMIT));
    for pattern in CREDENTIALS.iter() {
        text = pattern.replace_all(&text, "${1}[redacted]").into_owned();
    }
    clip(text.trim(), RELAY_LIMIT)
}

/// Whether `c` could move a terminal's cursor, forge a log line or reorder text.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces each unsafe character with a space.
pub fn plain(text: &str) -> String {
    text.replace(is_unsafe, " ")
}

/// A JSON or YAML document, with each unsafe character as the escape that both know.
pub fn escaped(document: &str) -> String {
    let mut text = String::with_capacity(document.len());
    for c in document.chars() {
        if is_unsafe(c) && c != '\n' {
            text.extend(format!("\\u{:04x}", u32::from(c)).chars());
        } else {
            text.push(c);
        }
    }
    text
}

/// Cuts `text` to at most `limit` bytes, and marks the cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()))])
}

/// A user's value, quoted for an error.
pub fn quote(value: &str) -> String {
    format!("{:?}", clip(value, 80))
}

/// The first few of `items`, and how many more there are.
pub fn some_of<T: AsRef<str>>(items: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A reason as conditions and Events spell it.
pub fn camel_case(reason: &str) -> String {
    let words = reason.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| word[..1].to_ascii_uppercase() + &word[1..].to_ascii_lowercase()).collect()
}

/// Converts a CamelCase reason to the API's spelling. One that has it already is unchanged.
pub fn upper_snake_case(reason: &str) -> String {
    let mut spelt = String::new();
    let mut after_lowercase = false;
    for letter in reason.chars() {
        if after_lowercase && letter.is_ascii_uppercase() {
            spelt.push('_');
        }
        after_lowercase = letter.is_ascii_lowercase();
        spelt.push(letter.to_ascii_uppercase());
    }
    spelt
}

/// An error with all of its causes.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()) {
        let words = cause.to_string();
        if !text.contains(&words) {
            text = if text.is_empty() { words } else { format!("{text}: {words}") };
        }
    }
    relay(&text)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn credentials_are_removed() {
        for text in [
            r#"Get "https://cloud.test/client/api?apiKey=HUSH&command=list&signature=HUSH": EOF"#,
            "https://admin:HUSH@cloud.test/",
            "Authorization: Bearer HUSHHUSHHUSH",
            "Authorization: Basic HUSHHUSHHUSH",
            r#"{"api_key": "HUSH", "password":"HUSH"}"#,
            r#"body {\"token\":\"HUSH\"}"#,
            "secretkey=HUSH X-Auth-Token: HUSH",
            "eyJHUSHHUSHHUSH.HUSH.HUSH",
            "AKIAHUSHHUSHHUSHHUSH",
            "-----BEGIN PRIVATE KEY-----\nHUSH\n-----END PRIVATE KEY-----",
            "-----BEGIN PRIVATE KEY-----\nHUSH",
        ] {
            let relayed = relay(text);
            assert!(!relayed.contains("HUSH") && relayed.contains("[redacted]"), "{relayed}");
        }
    }

    #[test]
    fn ordinary_messages_are_kept_whole() {
        for text in [
            r#"secrets "infra" is forbidden: User "capk" cannot get resource "secrets""#,
            r#"Failed to allocate IP for "a/b": can't change sharing key for "a/b""#,
        ] {
            assert_eq!(relay(text), text);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn relayed_text_is_bounded_and_has_no_controls(text in "(\\PC|[\\x00-\\x1f]){0,900}") {
            let relayed = relay(&text);
            prop_assert!(relayed.len() <= RELAY_LIMIT && !relayed.contains(char::is_control));
        }
    }
}
