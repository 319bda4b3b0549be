//! Limits on calls, streams, bytes and connections, in total and for each caller.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::model::{Reason, Result};

/// For the messages of all calls in flight and all waits.
const MESSAGE_BYTES: usize = 32 << 20;
/// This much of a message is not counted, so that large calls cannot lock ordinary ones out.
pub const FREE_BYTES_IN_FLIGHT: usize = 8 << 10;
/// The uncounted part during a wait. Smaller, since there can be many more waits than calls.
pub const FREE_BYTES_WAITING: usize = 1 << 10;

pub struct Budgets {
    /// Calls from their first byte. Limited only for each caller, since unauthorized callers could
    /// exhaust a shared total.
    pub received_calls: Budget,
    /// Calls whose caller has been authorized.
    pub calls: Budget,
    /// Watches and waits.
    pub streams: Budget,
    pub bytes: Budget,
    pub connections: Budget,
}

pub struct Limits {
    pub calls: usize,
    pub streams: usize,
    pub connections_per_caller: usize,
    /// False without authentication, where all callers count as one.
    pub has_shares: bool,
}

impl Budgets {
    pub fn new(limits: &Limits) -> Self {
        const CALLS: &str = "calls in flight (--max-calls)";
        let share = |total: usize, parts| total.div_ceil(if limits.has_shares { parts } else { 1 });
        let connections =
            if limits.has_shares { limits.connections_per_caller } else { usize::MAX };
        Self {
            received_calls: Budget::new(CALLS, usize::MAX, share(limits.calls, 2)),
            calls: Budget::new(CALLS, limits.calls, usize::MAX),
            streams: Budget::new(
                "watches and waits (--max-streams)",
                limits.streams,
                share(limits.streams, 2),
            ),
            bytes: Budget::new("bytes of large requests", MESSAGE_BYTES, share(MESSAGE_BYTES, 4)),
            connections: Budget::new("connections", usize::MAX, connections),
        }
    }
}

#[derive(Clone)]
pub struct Budget(Arc<Ledger>);

struct Ledger {
    /// What is counted, for errors.
    what: &'static str,
    total: usize,
    share: usize,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    total: usize,
    by_caller: BTreeMap<Arc<str>, usize>,
}

/// Gives its amount back when dropped.
pub struct Permit {
    budget: Budget,
    pub caller: Arc<str>,
    amount: usize,
}

impl Budget {
    fn new(what: &'static str, total: usize, share: usize) -> Self {
        Self(Arc::new(Ledger { what, total, share, used: Mutex::default() }))
    }

    pub fn take(&self, caller: &Arc<str>, amount: usize) -> Result<Permit> {
        let mut permit = Permit { budget: self.clone(), caller: caller.clone(), amount: 0 };
        permit.grow_to(amount)?;
        Ok(permit)
    }
}

impl Permit {
    pub fn grow_to(&mut self, amount: usize) -> Result<()> {
        if amount <= self.amount {
            return Ok(());
        }
        let more = amount - self.amount;
        let Ledger { what, total, share, used } = &*self.budget.0;
        let mut used = used.lock();
        if used.total + more > *total {
            return Err(Reason::Overloaded.error(format!(
                "the server is at its limit of {total} {what}. Try again shortly, or add a replica."
            )));
        }
        if used.by_caller.get(&self.caller).unwrap_or(&0) + more > *share {
            return Err(Reason::Overloaded.error(format!(
                "{} is at its limit of {share} {what}. Try again when some have ended.",
                self.caller
            )));
        }
        used.total += more;
        *used.by_caller.entry(self.caller.clone()).or_default() += more;
        self.amount = amount;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount == 0 {
            return;
        }
        let mut used = self.budget.0.used.lock();
        used.total -= self.amount;
        if let Some(held) = used.by_caller.get_mut(&self.caller) {
            *held -= self.amount;
            if *held == 0 {
                used.by_caller.remove(&self.caller);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_limit_and_holds_nothing() {
        let budget = Budget::new("bytes", 10, 6);
        let [a, b] = ["a", "b"].map(Arc::from);
        let mut first = budget.take(&a, 5).unwrap();
        assert!(first.grow_to(7).unwrap_err().message.starts_with("a is at its limit of 6 bytes"));
        let second = budget.take(&b, 5).unwrap();
        assert!(first.grow_to(6).unwrap_err().message.starts_with("the server is at its limit"));
        drop((first, second));
        let used = budget.0.used.lock();
        assert_eq!((used.total, used.by_caller.len()), (0, 0));
    }
}
