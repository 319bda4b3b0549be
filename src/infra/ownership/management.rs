//! Which management cluster a Service belongs to. Owners in two of them can have the same name.
//!
//! A Service and a placement each carry a [`Claim`]. Comparing the two tells whether the caller owns the
//! Service, and whether the Service was created for a later owner of the same name.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{k8s::Meta, model::CreateToken};

/// On a Service, and on a namespace that infralb made. Its JSON is a stored format.
pub const MANAGEMENT: &str = "infralb.io/management";
const MAX_FORMER: usize = 16;

/// Names a management cluster by two hashes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterId {
    /// Of the UID of the namespace `kube-system`, where the server may read that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// Of the API server's CA.
    pub ca: String,
}

impl ClusterId {
    /// A CA can be rotated, or shared by two clusters, so it counts only where a UID is missing.
    pub fn is(&self, other: &Self) -> bool {
        match (&self.uid, &other.uid) {
            (Some(one), Some(other)) => one == other,
            _ => self.ca == other.ca,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(flatten)]
    cluster: ClusterId,
    /// When it began, in milliseconds. A successor's is later, and so is that of a move.
    since: i64,
    /// The clusters that it was taken from, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former: Vec<ClusterId>,
}

/// Why the caller may not manage a Service that has its owner's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NotOurs {
    Elsewhere,
    /// Another management cluster has taken the Service from this one.
    Lost,
    /// It was made for a later owner of the same name.
    Successor,
}

impl Claim {
    pub fn new(here: &ClusterId, now: Timestamp) -> Self {
        Self { cluster: here.clone(), since: now.as_millisecond(), former: Vec::new() }
    }

    /// For a deletion without a placement: it covers what any replica has made until now.
    pub fn until(here: &ClusterId, now: Timestamp) -> Self {
        Self::new(here, now + CreateToken::SKEW)
    }

    /// `None` for an object of formats 1 and 2.
    pub fn of(object: &Meta) -> Option<Self> {
        serde_json::from_str(object.annotation(MANAGEMENT)?).ok()
    }

    pub fn stored(&self) -> String {
        serde_json::to_string(self).expect("it has only string keys")
    }

    pub fn is_at(&self, cluster: &ClusterId) -> bool {
        self.cluster.is(cluster)
    }

    /// Whether a caller that presents this claim may manage a Service that records `held`.
    fn covers(&self, held: &Self) -> bool {
        let took_it =
            self.former.iter().any(|former| held.is_at(former)) && self.since > held.since;
        took_it || held.is_at(&self.cluster)
    }

    fn add_former<'a>(&mut self, clusters: impl IntoIterator<Item = &'a ClusterId>) {
        for cluster in clusters {
            if !self.is_at(cluster) && !self.former.iter().any(|known| known.is(cluster)) {
                self.former.push(cluster.clone());
            }
        }
        self.former.drain(..self.former.len().saturating_sub(MAX_FORMER));
    }
}

/// Checks that a caller in the cluster `here`, with the claim `shown`, may manage a Service that records
/// `held`.
pub fn check(held: Option<&Claim>, here: &ClusterId, shown: Option<&Claim>) -> Result<(), NotOurs> {
    match held {
        Some(held) if !held.is_at(here) && !shown.is_some_and(|shown| shown.covers(held)) => {
            let is_lost = held.former.iter().any(|former| former.is(here));
            Err(if is_lost { NotOurs::Lost } else { NotOurs::Elsewhere })
        }
        _ => Ok(()),
    }
}

/// Like [`check`], but also refuses a Service that was created for a later owner of the same name.
pub fn check_deletion(
    held: Option<&Claim>,
    here: &ClusterId,
    shown: &Claim,
) -> Result<(), NotOurs> {
    check(held, here, Some(shown))?;
    match held {
        Some(held) if held.since > shown.since => Err(NotOurs::Successor),
        _ => Ok(()),
    }
}

/// The claim to record for a caller that passed [`check`]. Idempotent.
pub fn take(
    held: Option<&Claim>,
    here: &ClusterId,
    shown: Option<&Claim>,
    now: Timestamp,
) -> Claim {
    let mut claim = Claim::new(here, now);
    if let Some(shown) = shown.filter(|shown| shown.is_at(here)) {
        claim.since = shown.since;
    }
    for earlier in [shown, held].into_iter().flatten() {
        let is_move = !earlier.is_at(here);
        claim.since = claim.since.max(earlier.since.saturating_add(is_move.into()));
        claim.add_former(earlier.former.iter().chain([&earlier.cluster]));
        // The server and the CLI can know different hashes of one cluster. Keep the recorded ID, so that
        // they do not keep overwriting each other.
        if !is_move && (earlier.cluster.uid.is_some() || here.uid.is_none()) {
            claim.cluster.clone_from(&earlier.cluster);
        }
    }
    claim
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(uid: &str) -> ClusterId {
        ClusterId { uid: Some(uid.into()), ca: "shared".into() }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// The claim that `to` has after a move or a restore of `claim`.
    fn moved(claim: &Claim, to: &str, second: i64) -> Claim {
        check(Some(claim), &cluster(to), Some(claim)).unwrap();
        take(Some(claim), &cluster(to), Some(claim), at(second))
    }

    #[test]
    fn a_ca_names_a_cluster_only_where_a_uid_is_missing() {
        let confined = ClusterId { uid: None, ca: "shared".into() };
        let rotated = ClusterId { ca: "new".into(), ..cluster("a") };
        assert!(cluster("a").is(&confined) && cluster("a").is(&rotated));
        assert!(!cluster("a").is(&cluster("b")) && !rotated.is(&confined));
    }

    #[test]
    fn a_stranger_has_no_claim_but_on_an_unrecorded_service() {
        let held = Claim::new(&cluster("a"), at(1));
        let own = Claim::new(&cluster("b"), at(2));
        for shown in [None, Some(&own)] {
            assert_eq!(check(Some(&held), &cluster("b"), shown), Err(NotOurs::Elsewhere));
            assert_eq!(check(None, &cluster("b"), shown), Ok(()));
        }
    }

    #[test]
    fn the_loser_of_a_move_cannot_take_it_back_whatever_the_clocks_say() {
        let first = Claim::new(&cluster("a"), at(100));
        let second = moved(&first, "b", 1);
        let third = moved(&second, "a", 1);
        assert_eq!(check(Some(&second), &cluster("a"), Some(&first)), Err(NotOurs::Lost));
        assert_eq!(check(Some(&third), &cluster("b"), Some(&second)), Err(NotOurs::Lost));
    }

    #[test]
    fn a_move_that_was_stored_and_not_yet_carried_out_can_go_on_or_back() {
        let first = Claim::new(&cluster("a"), at(1));
        let second = moved(&first, "b", 2);
        for next in ["a", "b", "c"] {
            assert_eq!(check(Some(&first), &cluster(next), Some(&second)), Ok(()));
        }
    }

    #[test]
    fn taking_again_changes_nothing() {
        let first = Claim::new(&cluster("a"), at(1));
        let second = moved(&first, "b", 2);
        for held in [&first, &second] {
            assert_eq!(take(Some(held), &cluster("b"), Some(&second), at(9)), second);
        }
    }

    #[test]
    fn a_deletion_spares_a_later_claim() {
        let [first, second] = [1, 2].map(|second| Claim::new(&cluster("a"), at(second)));
        let deletes = |held, shown| check_deletion(Some(held), &cluster("a"), shown);
        assert_eq!(deletes(&second, &first), Err(NotOurs::Successor));
        assert_eq!([deletes(&first, &first), deletes(&first, &second)], [Ok(()); 2]);
    }
}
