//! Arguments, wiring and output.

mod args;
mod calls;
mod daemon;
mod daemon_args;
mod explain;
mod kubeconfig;
mod output;
mod progress;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use tonic::Code;

use self::{daemon_args::DaemonCommand, output::BAD};
use crate::{api::status::CallError, model::text};

/// Load balancers for Kubernetes clusters that run as VMs
#[derive(Parser)]
#[command(name = "infralb", version, max_term_width = 100, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXIT_CODES: &str = "Exit codes:
  0  done
  1  failed
  2  wrong arguments
  3  no such load balancer
  4  not working yet: a --wait ran out, or explain found a broken link
  5  the server or the infra cluster is unavailable; worth retrying";

#[derive(Subcommand)]
enum Command {
    /// Make a load balancer match its flags, creating it if need be
    #[command(after_help = "Examples:
  infralb ensure web -n lab --port 443:8443 --selector app=web --wait
  infralb ensure api -n lab --secret infra --type NodePort --port 6443 --dry-run")]
    Ensure(Box<args::Ensure>),
    /// Show a load balancer and its endpoint
    #[command(after_help = "Examples:
  infralb get web -n lab
  infralb get web -n lab --wait=2m -o json")]
    Get(args::Get),
    /// List the load balancers on one infra cluster
    #[command(after_help = "Examples:
  infralb list -n lab --secret infra
  infralb list -A -o yaml")]
    List(args::List),
    /// Print a load balancer each time that it changes
    #[command(after_help = "Example:
  infralb watch web -n lab")]
    Watch(args::Named),
    /// Delete a load balancer, if it is this owner's
    #[command(after_help = "Examples:
  infralb delete web -n lab --wait
  infralb delete web -n lab --keep-service")]
    Delete(args::Delete),
    /// Show the chain from credentials to backends, and where it breaks
    #[command(after_help = "Examples:
  infralb explain web -n lab
  infralb explain kubevirtcluster/prod -n lab")]
    Explain(args::Named),
    #[command(flatten)]
    Daemon(Box<DaemonCommand>),
    /// Print a shell's completion script
    #[command(after_help = "Example:
  source <(infralb completion bash)")]
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// How a command that did not fail ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Done = 0,
    NotFound = 3,
    NotWorking = 4,
}

/// Runs the `infralb` command.
pub fn main() -> ExitCode {
    let error = match run(Arguments::parse().command) {
        Ok(exit) => return ExitCode::from(exit as u8),
        Err(error) => error,
    };
    // As in `infralb list | head`.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let call = error.downcast_ref::<CallError>();
    let reason = call.map(|call| format!(" ({})", call.reason)).unwrap_or_default();
    anstream::eprintln!("{BAD}error{reason}:{BAD:#} {}", text::plain(&format!("{error:#}")));
    ExitCode::from(call.map_or(1, exit_code))
}

fn exit_code(error: &CallError) -> u8 {
    match error.code {
        Code::NotFound => Exit::NotFound as u8,
        _ if error.is_outage() => 5,
        _ => 1,
    }
}

fn run(command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Ensure(args) => once(calls::ensure(*args)),
        Command::Get(args) => once(calls::get(args)),
        Command::List(args) => once(calls::list(args)),
        Command::Watch(args) => once(calls::watch(args)),
        Command::Delete(args) => once(calls::delete(args)),
        Command::Explain(args) => once(explain::run(args)),
        Command::Daemon(command) => command.run(),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "infralb", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(Exit::Done)
        }
    }
}

fn once(call: impl Future<Output = anyhow::Result<Exit>>) -> anyhow::Result<Exit> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(call)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_also_reads_its_variable() {
        let arguments = Arguments::command();
        arguments.clone().debug_assert();
        for flag in arguments.get_subcommands().flat_map(clap::Command::get_arguments) {
            if let Some(long) = flag.get_long() {
                let variable = format!("INFRALB_{}", long.to_uppercase().replace('-', "_"));
                assert_eq!(flag.get_env().and_then(|name| name.to_str()), Some(variable.as_str()));
            }
        }
    }
}
