//! Child processes and folders that never outlive their owner, even if it is killed.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use rustix::process::{Pid, Signal, kill_process};

/// A port below the ephemeral range, so that no outgoing connection takes it before it is bound.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(fastrand::u16(..10_000)));
    let mut candidates =
        std::iter::repeat_with(|| 20_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 10_000)
            .take(10_000);
    candidates.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}

/// A shell that runs a command if this process ends before dropping it. Statics are never dropped.
struct Janitor(Child);

impl Janitor {
    fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r _ || {{ {script}; }}")]).arg(argument).process_group(0);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("sh runs"),
        )
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.0.stdin.take().map(|mut stdin| writeln!(stdin));
        self.0.wait().ok();
    }
}

/// A temporary folder.
pub struct Scratch {
    folder: tempfile::TempDir,
    _janitor: Janitor,
}

impl Default for Scratch {
    fn default() -> Self {
        let folder =
            tempfile::Builder::new().prefix("infralb-").tempdir().expect("a temporary folder");
        Self {
            _janitor: Janitor::new(r#"rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#, folder.path()),
            folder,
        }
    }
}

impl Scratch {
    /// The path of `name` in it.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Replaces a file in one step, as Kubernetes does with a mounted Secret, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let (next, path) = (self.path(&format!("{name}.next")), self.path(name));
        fs::write(&next, contents)
            .and_then(|()| fs::rename(&next, &path))
            .expect("a writable folder");
        path
    }
}

/// A program whose output goes to a file. It is killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    janitor: Option<Janitor>,
}

impl Process {
    /// Starts `command` in a process group of its own, out of Ctrl-C's reach.
    pub fn start(command: &mut Command, log: impl AsRef<Path>) -> Self {
        let file = File::create(&log).expect("a writable log");
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().expect("a file"))
            .stderr(file)
            .process_group(0);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self {
            janitor: Some(Janitor::new(r#"kill -9 "$0""#, child.id().to_string())),
            child,
            log: log.as_ref().into(),
        }
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The end of its output.
    pub fn tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(25)..].join("\n")
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        // Its ID is free again from then on.
        self.child.try_wait().expect("a child").inspect(|_| self.janitor = None)
    }

    /// Waits until it has printed `words`.
    pub async fn says(&mut self, words: &str) {
        crate::eventually(async || {
            let (ended, said) = (self.ended(), self.log().contains(words));
            assert!(said || ended.is_none(), "it ended before saying {words:?}:\n{}", self.tail());
            said.then_some(()).ok_or_else(|| format!("it has not said {words:?}:\n{}", self.tail()))
        })
        .await;
    }

    /// Waits until it ends.
    pub async fn end(&mut self) -> ExitStatus {
        crate::eventually(async || {
            self.ended().ok_or_else(|| format!("it still runs:\n{}", self.tail()))
        })
        .await
    }

    /// Sends SIGTERM, and waits until it ends.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM).await
    }

    /// Sends SIGINT, as Ctrl-C does, and waits until it ends.
    pub async fn interrupt(&mut self) -> ExitStatus {
        self.signal(Signal::INT).await
    }

    /// Sends SIGSTOP: it stands still, as on a paused VM, and its connections stay open.
    pub fn freeze(&mut self) {
        self.send(Signal::STOP);
    }

    /// Sends SIGCONT.
    pub fn thaw(&mut self) {
        self.send(Signal::CONT);
    }

    async fn signal(&mut self, signal: Signal) -> ExitStatus {
        self.send(signal);
        self.end().await
    }

    fn send(&mut self, signal: Signal) {
        if self.ended().is_none() {
            kill_process(Pid::from_child(&self.child), signal).expect("a child");
        }
    }

    /// Ends it at once.
    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.janitor = None;
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the end of {}\n{}", self.log.display(), self.tail());
        }
        self.kill();
    }
}
