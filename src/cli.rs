//! Arguments, wiring and output.

mod args;
mod calls;
mod check;
mod choose;
mod connection;
mod daemon;
mod daemon_args;
mod explain;
mod infra_account;
mod jobs;
mod kubeconfig;
mod output;
mod progress;
mod report;
mod status;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tonic::Code;

use self::{connection::Invocation, daemon_args::DaemonCommand, output::BAD};
use crate::{api::status::CallError, k8s::Failure, model::text};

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
  4  needs attention: status, check or explain found something, or a --wait ran out
  5  the server or a cluster is unavailable; worth retrying";

#[derive(Subcommand)]
enum Command {
    /// Show every cluster's load balancers, on whatever infra cluster, worst first
    #[command(after_help = "It needs only your kubeconfig, unless you give --server.

Examples:
  infralb status -A
  infralb status -n lab -o json")]
    Status(status::Status),
    /// Say what credentials lack, and what a take-over or a policy would change
    #[command(
        after_help = "It writes nothing, and needs only your kubeconfig, unless you give --server.

Examples:
  infralb check -A
  infralb check -A --policy policy.yaml
  infralb check -n lab --rbac > rbac.yaml"
    )]
    Check(check::Check),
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
    /// Delete all of one owner's load balancers on one infra cluster
    #[command(after_help = "Examples:
  infralb prune --owner kubevirtcluster/gone -n lab --secret infra --local
  infralb prune --owner web -n lab --keep web --dry-run")]
    Prune(args::Prune),
    /// Show the chain from credentials to backends, and where it breaks
    #[command(after_help = "Examples:
  infralb explain web -n lab
  infralb explain cluster/prod -n lab")]
    Explain(args::Named),
    /// Print a script that makes an infra account for infralb and CAPK, and its Secret
    #[command(
        after_help = "It calls no cluster itself. The script needs kubectl, whose current context must be the
management cluster.

Example:
  infralb infra-account -n lab --infra-kubeconfig infra-admin.yaml | sh"
    )]
    InfraAccount(infra_account::InfraAccount),
    #[command(flatten)]
    Daemon(Box<DaemonCommand>),
    /// List the clusters whose deletion would be stuck without infralb
    PreUninstall(jobs::PreUninstall),
    /// Make the Secret with the server's certificate, unless it exists
    InitTls(jobs::InitTls),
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

/// The exit code of a failure that is worth retrying.
const UNAVAILABLE: u8 = 5;

/// Runs the `infralb` command.
pub fn main() -> ExitCode {
    let matches = Arguments::command().bin_name(Invocation::program()).get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    let error = match run(arguments.command, &Invocation::of(flags)) {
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
    if call.is_some_and(CallError::is_server_unreachable) {
        anstream::eprintln!("With --local, this command needs no server, only your kubeconfig.");
    }
    match error.downcast_ref() {
        Some(Failure::Unreachable(_) | Failure::Throttled(_) | Failure::Backlog(_)) => {
            ExitCode::from(UNAVAILABLE)
        }
        _ => ExitCode::from(call.map_or(1, exit_code)),
    }
}

fn exit_code(error: &CallError) -> u8 {
    match error.code {
        Code::NotFound => Exit::NotFound as u8,
        _ if error.is_outage() => UNAVAILABLE,
        _ => 1,
    }
}

fn run(command: Command, invocation: &Invocation) -> anyhow::Result<Exit> {
    match command {
        Command::Status(args) => once(status::run(args, invocation)),
        Command::Check(args) => once(check::run(args, invocation)),
        Command::Ensure(args) => once(calls::ensure(*args)),
        Command::Get(args) => once(calls::get(args)),
        Command::List(args) => once(calls::list(args, invocation)),
        Command::Watch(args) => once(calls::watch(args)),
        Command::Delete(args) => once(calls::delete(args)),
        Command::Prune(args) => once(calls::prune(args)),
        Command::Explain(args) => once(explain::run(args)),
        Command::InfraAccount(args) => {
            output::print(&args.script())?;
            Ok(Exit::Done)
        }
        Command::Daemon(command) => command.run(),
        Command::PreUninstall(args) => once(jobs::pre_uninstall(args)),
        Command::InitTls(args) => once(jobs::init_tls(args)),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "infralb", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(Exit::Done)
        }
    }
}

fn once(call: impl Future<Output = anyhow::Result<Exit>>) -> anyhow::Result<Exit> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(call);
    // A blocking DNS lookup for an unreachable cluster may still be running.
    runtime.shutdown_background();
    result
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
