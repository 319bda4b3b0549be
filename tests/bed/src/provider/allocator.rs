//! Decides each Service's addresses, as MetalLB 0.16 does: changes to Services → decisions.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    StandIn,
    claim::{ALLOCATED_FROM, Claim},
    ledger::Ledger,
    pool::{Family, Pool},
};

/// What a Service is to have.
#[derive(Debug)]
pub struct Decision {
    pub claim: Claim,
    pub addresses: Vec<IpAddr>,
    pub pool: Option<String>,
    pub failure: Option<Failure>,
}

/// A warning Event.
#[derive(Debug)]
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

impl Decision {
    /// Whether the Service has to be written.
    pub fn is_change(&self) -> bool {
        self.addresses != self.claim.addresses
            || self.pool.as_ref() != self.claim.annotations.get(ALLOCATED_FROM)
    }
}

pub struct Allocator {
    pools: Vec<Pool>,
    ledger: Ledger,
    /// The Services that lack an address. One that is being written returns with its next change.
    waiting: BTreeMap<String, Claim>,
}

impl Allocator {
    pub fn new(mut pools: Vec<Pool>) -> Self {
        pools.sort_by_key(|pool| pool.rank);
        Self { pools, ledger: Ledger::default(), waiting: BTreeMap::new() }
    }

    /// Takes the Services that exist. Those with addresses go first, so that they keep them.
    pub fn load(&mut self, mut claims: Vec<Claim>) -> Vec<Decision> {
        claims.sort_by_key(|claim| std::cmp::Reverse(claim.addresses.len()));
        claims.into_iter().flat_map(|claim| self.changed(claim)).collect()
    }

    /// Those that wait are tried again only if this one is left with nothing, not if it moves.
    pub fn changed(&mut self, claim: Claim) -> Vec<Decision> {
        if claim.has_class {
            return Vec::new();
        }
        self.waiting.remove(&claim.key());
        let held = self.ledger.release(&claim.key());
        let decision = self.decide(claim);
        let mut decisions = Vec::new();
        if held && decision.addresses.is_empty() {
            decisions = self.retry();
        }
        decisions.insert(0, self.note(decision));
        decisions
    }

    pub fn deleted(&mut self, claim: &Claim) -> Vec<Decision> {
        self.waiting.remove(&claim.key());
        if self.ledger.release(&claim.key()) { self.retry() } else { Vec::new() }
    }

    fn retry(&mut self) -> Vec<Decision> {
        let waiting = std::mem::take(&mut self.waiting);
        self.load(waiting.into_values().collect())
    }

    /// Remembers a Service that is left waiting.
    fn note(&mut self, decision: Decision) -> Decision {
        let claim = &decision.claim;
        let lacks = claim.is_load_balancer && !claim.is_complete_with(&decision.addresses);
        if lacks && !decision.is_change() {
            self.waiting.insert(claim.key(), claim.clone());
        }
        decision
    }

    /// For a Service that holds nothing in the ledger.
    fn decide(&mut self, claim: Claim) -> Decision {
        let (addresses, failure) = self.converge(&claim);
        self.ledger.hold(&claim, &addresses);
        let pool = self.pool_of(&addresses).map(|pool| pool.name.clone());
        Decision { claim, addresses, pool, failure }
    }

    fn converge(&mut self, claim: &Claim) -> (Vec<IpAddr>, Option<Failure>) {
        if !claim.is_load_balancer || self.pools.is_empty() {
            return (Vec::new(), None);
        }
        let requested = claim.requested_addresses();
        if claim.can_do_with(&claim.addresses) && self.check(claim, &claim.addresses).is_ok() {
            let mut held = claim.addresses.clone();
            held.sort_unstable();
            match requested {
                Err(message) => {
                    let failure = Failure { reason: "LoadBalancerFailed", message };
                    return (claim.addresses.clone(), Some(failure));
                }
                Ok(ref requested) if requested.is_empty() || *requested == held => {
                    return (self.with_other_family(claim), None);
                }
                Ok(_) => {}
            }
        }
        if claim.annotations.contains_key(StandIn::EMPTY_POOL) {
            return (Vec::new(), None);
        }
        match requested.and_then(|requested| self.allocate(claim, requested)) {
            Ok(addresses) => (addresses, None),
            Err(cause) => {
                let message = format!("Failed to allocate IP for {:?}: {cause}", claim.key());
                (Vec::new(), Some(Failure { reason: "AllocationFailed", message }))
            }
        }
    }

    /// What it has, and an address of the family that it lacks if the same pool has one.
    fn with_other_family(&mut self, claim: &Claim) -> Vec<IpAddr> {
        let mut addresses = claim.addresses.clone();
        let held = Family::of(addresses[0]);
        if !claim.is_complete_with(&addresses)
            && let Some(pool) = self.pools.iter().find(|pool| pool.contains(addresses[0]))
        {
            let free = lowest_free(&mut self.ledger, pool, claim);
            addresses.extend(free.into_iter().filter(|ip| Family::of(*ip) != held));
        }
        addresses
    }

    fn allocate(&mut self, claim: &Claim, requested: Vec<IpAddr>) -> Result<Vec<IpAddr>, String> {
        let addresses = if !requested.is_empty() {
            if !claim.is_complete_with(&requested) {
                return Err(format!("{requested:?} does not match the ipFamily of the service"));
            }
            requested
        } else if let Some(name) = claim.requested_pool() {
            let pool = self.pools.iter().find(|pool| pool.name == name);
            let pool = pool.ok_or_else(|| format!("unknown pool {name:?}"))?;
            let free = lowest_free(&mut self.ledger, pool, claim);
            if !claim.can_do_with(&free) {
                return Err(format!("no available IPs in pool {name}"));
            }
            free
        } else {
            self.choose(claim).ok_or("no available IPs")?
        };
        self.check(claim, &addresses)?;
        Ok(addresses)
    }

    /// From the first pool that has every family, else the primary one, else the other. A pool
    /// for certain Services comes before the rest, whatever it has.
    fn choose(&mut self, claim: &Claim) -> Option<Vec<IpAddr>> {
        let pools = self.pools.iter().filter(|pool| pool.auto_assign && pool.admits(claim));
        let offers = pools.map(|pool| (pool, lowest_free(&mut self.ledger, pool, claim)));
        let best = offers.filter(|(_, free)| claim.can_do_with(free)).min_by_key(|(pool, free)| {
            let is_general = pool.rank == u64::MAX;
            let lacks_primary = free.iter().all(|ip| Family::of(*ip) != claim.families[0]);
            (is_general, !claim.is_complete_with(free), lacks_primary)
        });
        best.map(|(_, free)| free)
    }

    /// Why the Service may not have these addresses.
    fn check(&self, claim: &Claim, addresses: &[IpAddr]) -> Result<(), String> {
        let Some(pool) = self.pool_of(addresses) else {
            return Err(format!("{addresses:?} is not allowed in config"));
        };
        if !pool.admits(claim) {
            return Err(format!("pool {} not compatible for ip assignment", pool.name));
        }
        if let Some(holder) = addresses.iter().find_map(|ip| self.ledger.rival(*ip, claim)) {
            return Err(format!("can't change sharing key, address also in use by {holder}"));
        }
        match claim.requested_pool() {
            Some(name) if name != pool.name => {
                Err(format!("{addresses:?} is not compatible with requested address pool {name}"))
            }
            _ => Ok(()),
        }
    }

    fn pool_of(&self, addresses: &[IpAddr]) -> Option<&Pool> {
        if addresses.is_empty() {
            return None;
        }
        self.pools.iter().find(|pool| addresses.iter().all(|ip| pool.contains(*ip)))
    }
}

/// One address for each of the Service's families that the pool has left, IPv4 first.
fn lowest_free(ledger: &mut Ledger, pool: &Pool, claim: &Claim) -> Vec<IpAddr> {
    let of_family = |family: &Family| {
        let mut ranges = pool.ranges.iter().filter(|range| Family::of(*range.start()) == *family);
        ranges.find_map(|range| ledger.lowest_for(claim, range))
    };
    let mut free: Vec<_> = claim.families.iter().filter_map(of_family).collect();
    free.sort_unstable();
    free
}
