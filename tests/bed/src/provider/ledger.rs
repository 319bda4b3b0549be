//! Who holds which address.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    ops::RangeInclusive,
};

use super::claim::Claim;

/// Services are named `NAMESPACE/NAME`.
#[derive(Default)]
pub struct Ledger {
    holders: HashMap<IpAddr, Vec<Claim>>,
    held: HashMap<String, Vec<IpAddr>>,
    /// For each range, by its start: every address below this one is held or in `released`.
    /// So no search passes an address twice.
    searched: HashMap<IpAddr, IpAddr>,
    released: BTreeSet<IpAddr>,
}

impl Ledger {
    /// A Service that has `ip`, and cannot share it with `claim`.
    pub fn rival(&self, ip: IpAddr, claim: &Claim) -> Option<String> {
        self.holders.get(&ip)?.iter().find(|holder| !holder.shares_with(claim)).map(Claim::key)
    }

    /// For a Service that holds nothing.
    pub fn hold(&mut self, claim: &Claim, addresses: &[IpAddr]) {
        for ip in addresses {
            self.released.remove(ip);
            self.holders.entry(*ip).or_default().push(claim.clone());
        }
        self.held.insert(claim.key(), addresses.into());
    }

    /// Returns whether it held any.
    pub fn release(&mut self, service: &str) -> bool {
        let addresses = self.held.remove(service).unwrap_or_default();
        for ip in &addresses {
            let holders = self.holders.entry(*ip).or_default();
            holders.retain(|holder| holder.key() != service);
            if holders.is_empty() {
                self.holders.remove(ip);
                self.released.insert(*ip);
            }
        }
        !addresses.is_empty()
    }

    /// The lowest address that is free, or that `claim` can share.
    pub fn lowest_for(&mut self, claim: &Claim, range: &RangeInclusive<IpAddr>) -> Option<IpAddr> {
        let free = self.lowest_free(range);
        if !claim.may_share() {
            return free;
        }
        let shared = self
            .holders
            .keys()
            .filter(|ip| range.contains(*ip) && self.rival(**ip, claim).is_none());
        shared.copied().chain(free).min()
    }

    fn lowest_free(&mut self, range: &RangeInclusive<IpAddr>) -> Option<IpAddr> {
        let next = self.searched.entry(*range.start()).or_insert(*range.start());
        while *next < *range.end() && self.holders.contains_key(next) {
            *next = match *next {
                IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() + 1).into()),
                IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() + 1).into()),
            };
        }
        let released = self.released.range(*range.start()..*next).next();
        let lowest = *released.unwrap_or(next);
        (!self.holders.contains_key(&lowest)).then_some(lowest)
    }
}
