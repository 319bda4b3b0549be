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
    metrics_port: u16,
    command: Command,
    scratch: Scratch,
}

impl Daemon {
    /// `command` has the program and its arguments. Its ports are set here, through variables.
    pub async fn start(mut command: Command) -> Self {
        let (scratch, port, metrics_port) = (Scratch::default(), free_port(), free_port());
        command
            .env("INFRALB_LISTEN", format!("127.0.0.1:{port}"))
            .env("INFRALB_METRICS_LISTEN", format!("127.0.0.1:{metrics_port}"));
        let mut daemon = Self {
            process: Process::start(&mut command, scratch.path("infralb.log")),
            port,
            metrics_port,
            command,
            scratch,
        };
        daemon.process.says("serving metrics").await;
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
        self.process.says("serving metrics").await;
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
        let mut stream =
            TcpStream::connect(("127.0.0.1", self.metrics_port)).await.expect("the metrics port");
        let mut reply = String::new();
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
            .await
            .expect("a request");
        stream.read_to_string(&mut reply).await.expect("a reply");
        reply
    }

    /// The sum of the samples whose line starts with `prefix`.
    pub async fn metric(&self, prefix: &str) -> u64 {
        let text = self.probe("/metrics").await;
        text.lines()
            .filter(|line| line.starts_with(prefix))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
            .sum()
    }
}
