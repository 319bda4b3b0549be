//! Keeps some file descriptors free, so that the probes answer and certificates can be read when
//! connections have taken all the others.

use std::{
    io::stderr,
    os::fd::{AsFd, AsRawFd},
    sync::LazyLock,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const RESERVE: usize = 64;

/// Many container runtimes start a process with a soft limit of 1,024 and a far higher hard one.
static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    let current = getrlimit(Resource::Nofile).current;
    current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
});

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("infralb has run out of file descriptors, of which it may have {}", *LIMIT)]
pub struct Exhausted;

/// This process's limit on open files.
pub fn limit() -> usize {
    *LIMIT
}

/// Fails if another connection would take one of the reserve.
pub fn check() -> Result<(), Exhausted> {
    let usable = limit().saturating_sub(RESERVE);
    // A new descriptor has the lowest free number, so the reserve is the highest numbers.
    let next = stderr().as_fd().try_clone_to_owned().map_err(|_| Exhausted)?;
    if usize::try_from(next.as_raw_fd()).is_ok_and(|number| number < usable) {
        Ok(())
    } else {
        Err(Exhausted)
    }
}
