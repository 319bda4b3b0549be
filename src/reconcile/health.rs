//! What keeps this process from its work, for `/readyz` and the metric `infralb_blocked`.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{model::text::some_of, telemetry::metrics::METRICS};

/// Each cause, with how many [`Blocker`]s have it.
static CAUSES: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// Makes the process unready until it is dropped.
pub struct Blocker(String);

impl Blocker {
    pub fn new(cause: String) -> Self {
        *CAUSES.lock().entry(cause.clone()).or_default() += 1;
        METRICS.blocked.inc();
        Self(cause)
    }
}

impl Drop for Blocker {
    fn drop(&mut self) {
        let mut causes = CAUSES.lock();
        if let Some(count @ 2..) = causes.remove(&self.0) {
            causes.insert(self.0.clone(), count - 1);
        }
        METRICS.blocked.dec();
    }
}

pub fn ready() -> Result<(), String> {
    let causes = CAUSES.lock();
    if causes.is_empty() { Ok(()) } else { Err(some_of(&causes.keys().collect::<Vec<_>>())) }
}

/// A task that panics would otherwise end alone, and its object would never be reconciled again.
pub fn exit_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(70);
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_panic_in_any_thread_ends_the_process() {
        const CHILD: &str = "INFRALB_TEST_PANIC";
        if std::env::var_os(CHILD).is_some() {
            super::exit_on_panic();
            std::thread::spawn(|| panic!("on purpose")).join().ok();
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let ended = child.arg("a_panic_in_any_thread").env(CHILD, "").output().unwrap();
        assert_eq!(ended.status.code(), Some(70));
    }
}
