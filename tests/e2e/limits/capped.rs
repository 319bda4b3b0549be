//! Servers that run under a cap on memory and on file descriptors.

use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use testbed::Daemon;

use crate::support::lab::*;

/// Half of what the shipped pod may use.
const MEMORY_KIB: u32 = 512 << 10;
pub const DESCRIPTORS: u32 = 1_024;

/// Runs `line`, with a soft limit on descriptors below the hard one, as a container has.
pub async fn capped(lab: &Lab, line: &str, descriptors: u32) -> Daemon {
    // The tests themselves hold more connections than the server may.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let caps = format!("ulimit -d {MEMORY_KIB}; ulimit -n {descriptors}; ulimit -S -n 100");
    let mut command: Command = lab.command("sh", &format!("-ec '{caps}; exec \"$0\" \"$@\"'"));
    let program = std::env::var("INFRALB_TEST_PROGRAM").unwrap_or_else(|_| INFRALB.into());
    command.arg(program).args(line.split_whitespace());
    // Threads' stacks count as data, and must not depend on the machine.
    command.env("TOKIO_WORKER_THREADS", "2");
    Daemon::start(command).await
}

/// Replaces the lab's server with a capped one.
pub async fn cap(mut lab: Lab, flags: &str, descriptors: u32) -> Lab {
    let server = capped(&lab, &format!("serve {flags}"), descriptors).await;
    lab.use_server(server);
    lab
}

pub fn open_descriptors(daemon: &Daemon) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap().count()
}

pub fn resident_mib(daemon: &Daemon) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}
