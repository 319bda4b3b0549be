//! A TCP relay on loopback that can be cut, stalled or slowed.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

/// The state of every connection through a [`Proxy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Bytes pass.
    Up,
    /// Connections are closed, new ones at once.
    Cut,
    /// Connections stay open, and bytes are held until the link is up again.
    Stalled,
    /// Bytes pass this much later, in each direction.
    Lagging(Duration),
}

/// Stops when dropped.
pub struct Proxy {
    /// Where it listens.
    pub port: u16,
    link: watch::Sender<Link>,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    target: AtomicU16,
    open: AtomicUsize,
}

impl Proxy {
    /// Relays to `target` on loopback.
    pub async fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let port = listener.local_addr().expect("bound").port();
        let (link, state) = watch::channel(Link::Up);
        let shared = Arc::new(Shared { target: target.into(), open: 0.into() });
        let task = tokio::spawn(accept(listener, shared.clone(), state));
        Self { port, link, shared, _task: AbortOnDropHandle::new(task) }
    }

    /// Changes the state of the link.
    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }

    /// Sends new connections to another port on loopback.
    pub fn redirect(&self, target: u16) {
        self.shared.target.store(target, Ordering::Relaxed);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.shared.open.load(Ordering::Relaxed)
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>, link: watch::Receiver<Link>) {
    let mut relays = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let link = link.clone();
        let shared = shared.clone();
        relays.spawn(async move {
            shared.open.fetch_add(1, Ordering::Relaxed);
            relay(client, shared.target.load(Ordering::Relaxed), link).await.ok();
            shared.open.fetch_sub(1, Ordering::Relaxed);
        });
        while relays.try_join_next().is_some() {}
    }
}

async fn relay(
    mut client: TcpStream,
    target: u16,
    mut link: watch::Receiver<Link>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let up = pump(from_client, to_server, link.clone());
    let down = pump(from_server, to_client, link.clone());
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link == Link::Cut) => Ok(()),
        result = up => result,
        result = down => result,
    }
}

/// Reads ahead of what it writes, so that a lag does not also limit the throughput.
async fn pump(
    mut from: tcp::ReadHalf<'_>,
    mut to: tcp::WriteHalf<'_>,
    mut link: watch::Receiver<Link>,
) -> io::Result<()> {
    let (queue, mut queued) = mpsc::channel(256);
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            queue.send((Instant::now(), buffer[..count].to_vec())).await.ok();
        }
        // The end of the stream is held and delayed like any bytes.
        queue.send((Instant::now(), Vec::new())).await.ok();
        Ok(())
    };
    let write = async move {
        while let Some((arrived, bytes)) = queued.recv().await {
            let passes = |link: &Link| matches!(link, Link::Up | Link::Lagging(_));
            let state = *link.wait_for(passes).await.map_err(io::Error::other)?;
            if let Link::Lagging(lag) = state {
                sleep_until(arrived + lag).await;
            }
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}
