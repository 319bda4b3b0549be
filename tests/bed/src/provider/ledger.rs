//! Who holds which address.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    ops::RangeInclusive,
};

/// Services are named `NAMESPACE/NAME`.
#[derive(Default)]
pub struct Ledger {
    holders: HashMap<IpAddr, String>,
    held: HashMap<String, Vec<IpAddr>>,
    /// For each range, by its start: every address below this one is held or in `released`.
    /// So no search passes an address twice.
    searched: HashMap<IpAddr, IpAddr>,
    released: BTreeSet<IpAddr>,
}

impl Ledger {
    pub fn holder(&self, ip: IpAddr) -> Option<&str> {
        self.holders.get(&ip).map(String::as_str)
    }

    /// For a Service that holds nothing.
    pub fn hold(&mut self, service: &str, addresses: &[IpAddr]) {
        for ip in addresses {
            self.released.remove(ip);
            self.holders.insert(*ip, service.into());
        }
        self.held.insert(service.into(), addresses.into());
    }

    /// Returns whether it held any.
    pub fn release(&mut self, service: &str) -> bool {
        let addresses = self.held.remove(service).unwrap_or_default();
        for ip in &addresses {
            self.holders.remove(ip);
            self.released.insert(*ip);
        }
        !addresses.is_empty()
    }

    pub fn lowest_free(&mut self, range: &RangeInclusive<IpAddr>) -> Option<IpAddr> {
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
