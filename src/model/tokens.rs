//! The opaque values that the server gives out and callers send back.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// How new a load balancer's state is. Each part is a `resourceVersion`. They stay apart because
/// each kind has a watch of its own, and Events can even have an etcd of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version {
    pub service: u64,
    pub events: u64,
    pub nodes: u64,
    pub slices: u64,
    pub routes: u64,
    pub gateway: u64,
    /// The start of the Service's UID, which tells it from an earlier one of its name.
    pub incarnation: Option<u32>,
}

impl Version {
    /// The oldest state that is no older than any of `seen`.
    pub fn newest(seen: &[Self]) -> Self {
        let newest = |part: fn(&Self) -> u64| seen.iter().map(part).max().unwrap_or_default();
        Self {
            service: newest(|version| version.service),
            events: newest(|version| version.events),
            nodes: newest(|version| version.nodes),
            slices: newest(|version| version.slices),
            routes: newest(|version| version.routes),
            gateway: newest(|version| version.gateway),
            incarnation: None,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}.", self.service, self.events, self.nodes, self.slices)?;
        if let Some(incarnation) = self.incarnation {
            write!(f, "{incarnation}")?;
        }
        if self.routes != 0 || self.gateway != 0 {
            write!(f, ".{}.{}", self.routes, self.gateway)?;
        }
        Ok(())
    }
}

impl FromStr for Version {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.split('.');
        let mut next = || parts.next().unwrap_or_default();
        Ok(Self {
            service: next().parse()?,
            events: next().parse()?,
            nodes: next().parse()?,
            slices: next().parse()?,
            incarnation: match next() {
                "" => None,
                digits => Some(digits.parse()?),
            },
            routes: parts.next().map_or(Ok(0), str::parse)?,
            gateway: parts.next().map_or(Ok(0), str::parse)?,
        })
    }
}

/// Permission to create a Service for a short time. It is only the time of its issue: callers are
/// authorized anyway, and the token is there to bound how late a create can arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CreateToken(Timestamp);

impl CreateToken {
    /// How long after its issue a create may be sent.
    const VALID: SignedDuration = SignedDuration::from_secs(15);
    /// How far the replicas' clocks may differ.
    const SKEW: SignedDuration = SignedDuration::from_secs(2);
    /// The API server gives up on a request after this long.
    pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

    pub fn issue(now: Timestamp) -> Self {
        Self(now)
    }

    pub fn allows_create(self, now: Timestamp) -> bool {
        (-Self::SKEW..Self::VALID).contains(&now.duration_since(self.0))
    }

    /// How much longer a create that it allowed can still arrive.
    pub fn unsettled_for(self, now: Timestamp) -> Option<Duration> {
        let left = Self::VALID + Self::SKEW - now.duration_since(self.0);
        let left = left + SignedDuration::try_from(Self::REQUEST_TIMEOUT).ok()?;
        Duration::try_from(left).ok()
    }

    /// A token from the far future would hold a deletion until then.
    pub fn is_plausible(self, now: Timestamp) -> bool {
        self.0.duration_since(now) < SignedDuration::from_mins(5)
    }
}

impl fmt::Display for CreateToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_millisecond().fmt(f)
    }
}

impl FromStr for CreateToken {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let milliseconds = text.parse().map_err(drop)?;
        Timestamp::from_millisecond(milliseconds).map(Self).map_err(drop)
    }
}

/// Names an infra cluster by one or two hashes, separated by a dot: that of its URL and CA, and
/// that of an object which every cluster has. Callers store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InfraId(pub Arc<str>);

impl InfraId {
    pub fn has(&self, hash: &str) -> bool {
        self.0.split('.').any(|part| part == hash)
    }

    /// One hash in common is enough, since each of the two can change while the cluster stays.
    pub fn is_same_cluster(&self, other: &Self) -> bool {
        other.0.split('.').any(|hash| self.has(hash))
    }
}

impl FromStr for InfraId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let is_hash = |part: &str| !part.is_empty() && part.bytes().all(|c| c.is_ascii_hexdigit());
        if text.len() <= 128 && text.split('.').all(is_hash) {
            Ok(Self(text.into()))
        } else {
            Err(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_read_back_and_combine_part_by_part() {
        let seen: Vec<Version> =
            ["9.2.0.3.77", "4.8.1.0."].map(|text| text.parse().unwrap()).into();
        assert_eq!([seen[0].to_string(), seen[1].to_string()], ["9.2.0.3.77", "4.8.1.0."]);
        assert_eq!(Version::newest(&seen).to_string(), "9.8.1.3.");
        assert!("9".parse::<Version>().is_err());
        let behind_gateway = ["9.0.0.3.77.5.0", "4.8.1.0..2.6"].map(|text| text.parse().unwrap());
        assert_eq!(Version::newest(&behind_gateway).to_string(), "9.8.1.3..5.6");
    }

    #[test]
    fn a_token_settles_only_after_its_last_create_has_timed_out() {
        let token: CreateToken = "1767225600000".parse().unwrap();
        let after = |seconds| token.0 + SignedDuration::from_secs(seconds);
        assert_eq!(
            [-60, 0, 14, 15].map(|at| token.allows_create(after(at))),
            [false, true, true, false]
        );
        assert_eq!(token.unsettled_for(after(25)), Some(Duration::from_secs(2)));
        assert_eq!(token.unsettled_for(after(28)), None);
    }

    #[test]
    fn a_cluster_is_the_same_under_another_url_or_without_its_second_hash() {
        let id = |text: &str| text.parse::<InfraId>().unwrap();
        assert!(
            id("a1.c0").is_same_cluster(&id("b2.c0")) && id("a1.c0").is_same_cluster(&id("a1"))
        );
        assert!(
            !id("a1.c0").is_same_cluster(&id("b2.d0")) && !id("a1").is_same_cluster(&id("a11"))
        );
    }
}
