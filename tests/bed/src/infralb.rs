//! Runs one of infralb's long-running commands.

use std::process::Command;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Process, Scratch, free_port};

/// `infralb serve`, `controller` or `tenant-controller`. It is killed when dropped.
pub struct Daemon {
    /// The running program.
    pub process: Process,
    /// A server's gRPC port.
    pub port: u16,
    /// The port of its metrics and probes.
    pub metrics_port: u16,
    greeting: &'static str,
    command: Command,
    scratch: Scratch,
}

impl Daemon {
    /// `command` has the program and its arguments. Its ports are set here, through variables.
    pub async fn start(command: Command) -> Self {
        Self::start_until(command, "serving metrics").await
    }

    /// The same for a program of another kind, which prints `greeting` once it runs.
    pub async fn start_until(mut command: Command, greeting: &'static str) -> Self {
        let (scratch, port, metrics_port) = (Scratch::default(), free_port(), free_port());
        command
            .env("INFRALB_LISTEN", format!("127.0.0.1:{port}"))
            .env("INFRALB_METRICS_LISTEN", format!("127.0.0.1:{metrics_port}"));
        let mut daemon = Self {
            process: Process::start(&mut command, scratch.path("infralb.log")),
            port,
            metrics_port,
            greeting,
            command,
            scratch,
        };
        daemon.process.says(greeting).await;
        daemon
    }

    /// Starts `program` with the arguments in `line`, which are separated by spaces.
    pub async fn run(program: &str, line: &str) -> Self {
        let mut command = Command::new(program);
        command.args(line.split_whitespace());
        Self::start(command).await
    }

    /// Kills it if it runs, and starts it again on the same ports.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(&mut self.command, self.scratch.path("infralb.log"));
        self.process.says(self.greeting).await;
    }

    /// A server's URL in plain text.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// A server's URL with TLS.
    pub fn tls_url(&self) -> String {
        format!("https://localhost:{}", self.port)
    }

    /// The whole HTTP reply of its metrics port.
    pub async fn probe(&self, path: &str) -> String {
        self.try_probe(path).await.expect("a reply from the metrics port")
    }

    /// Whether a controller acts. One that has ended does not.
    pub async fn leads(&self) -> bool {
        self.try_probe("/metrics").await.is_ok_and(|text| text.contains("\ninfralb_leader 1\n"))
    }

    async fn try_probe(&self, path: &str) -> std::io::Result<String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.metrics_port)).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        Ok(reply)
    }

    /// The sum of the samples whose line starts with `prefix`.
    pub async fn metric(&self, prefix: &str) -> u64 {
        self.metric_with(prefix, "").await
    }

    /// The same, of those that have `labels`, such as `result="ok"`.
    pub async fn metric_with(&self, prefix: &str, labels: &str) -> u64 {
        let text = self.probe("/metrics").await;
        text.lines()
            .filter(|line| line.starts_with(prefix) && line.contains(labels))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
            .sum()
    }
}
