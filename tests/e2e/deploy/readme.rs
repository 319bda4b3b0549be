//! What the README and the manual tell a user to run.

use std::{path::Path, process::Command};

use testbed::{Daemon, Process, Scratch, StandIn, tool};

use crate::support::lab::*;

/// Runs a shell line that starts with `grpcurl` or `kubectl`, with the test bed's.
async fn shell(line: &str) -> String {
    let (program, arguments) = line.split_once(' ').unwrap();
    let known = ["grpcurl", "kubectl"].contains(&program);
    let mut command = Command::new(if known { tool(program) } else { program.into() });
    command.args(shell_words::split(arguments).unwrap());
    let (code, output, error) = run(command).await;
    assert_eq!(code, 0, "{line}\n{error}");
    output
}

/// `INFRALB_TEST_PROGRAM` names an installed `infralb` to run in place of the one just built.
#[tokio::test]
async fn the_grpcurl_lines_work() {
    let lab = Lab::new("demo").await;
    let program = std::env::var("INFRALB_TEST_PROGRAM").unwrap_or_else(|_| INFRALB.into());
    let server =
        Daemon::run(&program, &format!("serve --kubeconfig {}", MANAGEMENT.kubeconfig())).await;
    let plane = Spare::take().await;
    lab.use_kubeconfig(&plane.admin_config()).await;
    let _stand_in = StandIn::start(plane.kube());

    let address = format!("127.0.0.1:{}", server.port);
    let readme = include_str!("../../../README.md")
        .replace("\\\n", "")
        .replace("\n  ", " ")
        .replace("127.0.0.1:50051", &address);
    let mut output = String::new();
    for line in readme.lines().filter(|line| line.starts_with("grpcurl ")) {
        output += &shell(line).await;
    }
    assert_says(
        &output,
        &["infralb.v1.LoadBalancerService", "OUTCOME_CREATED", "198.18.0.1", "OUTCOME_DELETED"],
    );
    let health = format!("grpcurl -plaintext {address} grpc.health.v1.Health/Check");
    assert_says(&shell(&health).await, &["\"SERVING\""]);

    let mut refused = Command::new(tool("grpcurl"));
    refused.args(["-plaintext", &address, "infralb.v1.LoadBalancerService/GetEndpoint"]);
    assert_says(&run(refused).await.2, &["INVALID_FIELD", "fieldViolations"]);
}

/// The processes that `parent` has started.
fn children(parent: u32) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).unwrap();
    let lists =
        threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("children")));
    lists.flatten().collect::<String>().split_whitespace().map(Into::into).collect()
}

#[tokio::test]
async fn the_demo_runs_to_a_clean_exit() {
    let (program, files) = (Path::new(INFRALB).with_file_name("examples/demo"), Scratch::default());
    assert!(program.exists(), "run `cargo build --example demo` first; a plain `cargo test` does");
    let mut demo = Process::start(&mut Command::new(program), files.path("log"));
    for step in [
        "Ready: True",
        "ADDRESS_POOL_EXHAUSTED",
        "✓ backends",
        "tenant's Service has 198.18.",
        "2 clusters (2 with infralb); 2 tenant load balancers. Nothing needs attention.",
        "Ctrl-C",
    ] {
        demo.says(step).await;
    }
    let log = demo.log();
    let lines: Vec<_> = log
        .split("Try these")
        .nth(1)
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .collect();
    assert!(lines.len() >= 4, "{log}");
    for line in lines {
        shell(line).await;
    }
    let started = children(demo.id());
    assert!(started.len() >= 9 && demo.interrupt().await.success());
    assert!(started.iter().all(|child| !Path::new("/proc").join(child).exists()));
}
