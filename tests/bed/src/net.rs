//! Network namespaces. Making one needs root and iproute2.

use std::{
    fs::File,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::{fd::AsFd, unix::fs::MetadataExt},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::eventually;

/// Runs `ip` in the calling thread's namespace. The arguments in `line` are separated by spaces.
pub fn ip(line: &str) {
    let status = Command::new("ip").args(line.split(' ')).status().expect("iproute2 is installed");
    assert!(status.success(), "`ip {line}` failed; it needs root");
}

/// A network namespace. It has no name, so it goes when this process does.
#[derive(Clone)]
pub struct Net(Arc<File>);

impl Net {
    /// A namespace with only loopback.
    pub fn isolated() -> Self {
        Self::new(|_| ())
    }

    /// A machine at 10.200.`subnet`.2, whose router is the calling thread's namespace.
    pub fn machine(subnet: u8) -> Self {
        Self::new(|name| {
            ip(&format!("link add to{subnet} type veth peer name eth0 netns {name}"));
            ip(&format!("address add 10.200.{subnet}.1/24 dev to{subnet}"));
            ip(&format!("link set to{subnet} up"));
            ip(&format!("-n {name} address add 10.200.{subnet}.2/24 dev eth0"));
            ip(&format!("-n {name} link set eth0 up"));
            ip(&format!("-n {name} route add default via 10.200.{subnet}.1"));
        })
    }

    /// `set_up` gets the name that the namespace has until it returns.
    fn new(set_up: impl FnOnce(&str)) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let name = format!("infralb-{}-{number}", std::process::id());
        ip(&format!("netns add {name}"));
        let file = File::open(format!("/run/netns/{name}")).expect("the new namespace");
        ip(&format!("-n {name} link set lo up"));
        set_up(&name);
        ip(&format!("netns delete {name}"));
        Self(Arc::new(file))
    }

    /// Moves the calling thread here. The threads and processes that it starts later follow it.
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("root may enter a namespace");
    }

    /// Whether the calling thread is here.
    pub fn is_current(&self) -> bool {
        let current = std::fs::metadata("/proc/thread-self/ns/net").expect("/proc is mounted");
        self.0.metadata().expect("an open file").ino() == current.ino()
    }

    /// Runs `work` here, on a thread of its own.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                self.enter();
                work()
            });
            thread.join().expect("the work does not panic")
        })
    }

    /// Answers each connection to `ports` with `name:port`.
    pub fn answer(&self, name: &'static str, ports: &[u16]) {
        for &port in ports {
            let listener = self.inside(|| TcpListener::bind(("0.0.0.0", port)).expect("a port"));
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    write!(stream, "{name}:{port}").ok();
                }
            });
        }
    }

    /// What `address` answers to a connection from here.
    pub fn ask(&self, address: &str) -> Result<String, String> {
        let address: SocketAddr = address.parse().expect("an IP and a port");
        let reply = self.inside(|| {
            let mut reply = String::new();
            TcpStream::connect_timeout(&address, Duration::from_secs(1))?
                .read_to_string(&mut reply)?;
            Ok::<_, std::io::Error>(reply)
        });
        reply.map_err(|error| format!("{address}: {error}"))
    }

    /// Waits until `address` answers, and then expects `who` every time.
    pub async fn reaches(&self, address: &str, who: &str) {
        assert_eq!(eventually(async || self.ask(address)).await, who);
        for _ in 0..30 {
            assert_eq!(self.ask(address).as_deref(), Ok(who));
        }
    }
}
