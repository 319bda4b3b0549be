//! A TCP relay on loopback that can be cut or stalled.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::watch,
    task::JoinSet,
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
}

/// Stops when dropped.
pub struct Proxy {
    /// Where it listens.
    pub port: u16,
    link: watch::Sender<Link>,
    open: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Relays to `target` on loopback.
    pub async fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let (port, (link, state), open) = (
            listener.local_addr().expect("bound").port(),
            watch::channel(Link::Up),
            Arc::new(AtomicUsize::new(0)),
        );
        let count = open.clone();
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (state, count) = (state.clone(), count.clone());
                relays.spawn(async move {
                    count.fetch_add(1, Ordering::Relaxed);
                    relay(client, target, state).await.ok();
                    count.fetch_sub(1, Ordering::Relaxed);
                });
                while relays.try_join_next().is_some() {}
            }
        });
        Self { port, link, open, _task: AbortOnDropHandle::new(task) }
    }

    /// Changes the state of the link.
    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }
}

async fn relay(
    mut client: TcpStream,
    target: u16,
    mut link: watch::Receiver<Link>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (up, down) =
        (pump(from_client, to_server, link.clone()), pump(from_server, to_client, link.clone()));
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link == Link::Cut) => Ok(()),
        result = up => result,
        result = down => result,
    }
}

async fn pump(
    mut from: tcp::ReadHalf<'_>,
    mut to: tcp::WriteHalf<'_>,
    mut link: watch::Receiver<Link>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        if link.wait_for(|link| *link == Link::Up).await.is_err() || count == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..count]).await?;
    }
}
