//! The opaque values that the server gives out, alone or inside a placement.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::RouteKind;

/// How new a load balancer's state is. Each part is a `resourceVersion`. They stay apart because
/// each kind has a watch of its own, and Events can even have an etcd of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version {
    pub service: u64,
    pub events: u64,
    pub nodes: u64,
    pub slices: u64,
    pub tls_routes: u64,
    pub gateway: u64,
    pub http_routes: u64,
    /// The start of the Service's UID, which distinguishes it from an earlier Service of the same name.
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
            tls_routes: newest(|version| version.tls_routes),
            http_routes: newest(|version| version.http_routes),
            gateway: newest(|version| version.gateway),
            incarnation: None,
        }
    }

    pub fn routes(&mut self, kind: RouteKind) -> &mut u64 {
        match kind {
            RouteKind::Http => &mut self.http_routes,
            RouteKind::Tls => &mut self.tls_routes,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}.", self.service, self.events, self.nodes, self.slices)?;
        if let Some(incarnation) = self.incarnation {
            write!(f, "{incarnation}")?;
        }
        if self.tls_routes != 0 || self.gateway != 0 || self.http_routes != 0 {
            write!(f, ".{}.{}", self.tls_routes, self.gateway)?;
        }
        if self.http_routes != 0 {
            write!(f, ".{}", self.http_routes)?;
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
            tls_routes: parts.next().map_or(Ok(0), str::parse)?,
            gateway: parts.next().map_or(Ok(0), str::parse)?,
            http_routes: parts.next().map_or(Ok(0), str::parse)?,
        })
    }
}

/// Permission to create a Service for a short time. It is only the time of its issue: callers are
/// authorized anyway, and the token is there to bound how late a create can arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CreateToken(Timestamp);

impl CreateToken {
    /// How long after its issue a create may leave the server.
    const VALID: SignedDuration = SignedDuration::from_secs(10);
    /// How far the replicas' clocks may differ.
    pub const SKEW: SignedDuration = SignedDuration::from_secs(2);
    /// How long the network may hold a create.
    const IN_TRANSIT: SignedDuration = SignedDuration::from_secs(5);
    /// The API server gives up on a request after this long.
    pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

    pub fn issue(now: Timestamp) -> Self {
        Self(now)
    }

    pub fn allows_create(self, now: Timestamp) -> bool {
        (-Self::SKEW..Self::VALID).contains(&now.duration_since(self.0))
    }

    /// How much longer a create that was sent under this token can still be stored.
    pub fn unsettled_for(self, now: Timestamp) -> Option<Duration> {
        let left = Self::VALID + Self::SKEW + Self::IN_TRANSIT - now.duration_since(self.0);
        let left = left + SignedDuration::try_from(Self::REQUEST_TIMEOUT).ok()?;
        Duration::try_from(left).ok()
    }

    /// Rejects a token from the far future, which would block a deletion until then.
    pub fn is_plausible(self, now: Timestamp) -> bool {
        self.0.duration_since(now) < SignedDuration::from_mins(5)
    }
}

impl From<CreateToken> for String {
    fn from(token: CreateToken) -> Self {
        token.0.as_millisecond().to_string()
    }
}

impl TryFrom<String> for CreateToken {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let time = text.parse().ok().and_then(|number| Timestamp::from_millisecond(number).ok());
        time.map(Self).ok_or("expected a time in milliseconds")
    }
}

/// Names an infra cluster by one or two hashes, separated by a dot: that of its URL and CA, and
/// that of an object which every cluster has.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
        let behind_gateway = ["9.0.0.3.77.5.0", "4.8.1.0..2.6.7"].map(|text| text.parse().unwrap());
        assert_eq!(Version::newest(&behind_gateway).to_string(), "9.8.1.3..5.6.7");
    }

    #[test]
    fn a_token_settles_only_after_its_last_create_has_timed_out() {
        let token = CreateToken::try_from("1767225600000".to_owned()).unwrap();
        let after = |seconds| token.0 + SignedDuration::from_secs(seconds);
        assert_eq!(
            [-60, 0, 9, 10].map(|at| token.allows_create(after(at))),
            [false, true, true, false]
        );
        assert_eq!(token.unsettled_for(after(25)), Some(Duration::from_secs(2)));
        assert_eq!(token.unsettled_for(after(28)), None);
    }

    #[test]
    fn a_cluster_is_the_same_under_another_url_or_without_its_second_hash() {
        let id = |text: &str| InfraId(text.into());
        assert!(
            id("a1.c0").is_same_cluster(&id("b2.c0")) && id("a1.c0").is_same_cluster(&id("a1"))
        );
        assert!(
            !id("a1.c0").is_same_cluster(&id("b2.d0")) && !id("a1").is_same_cluster(&id("a11"))
        );
    }
}
