//! Accepts connections, and closes those that make no authenticated call in time.
//!
//! After such a call, the connection counts against that caller's budget, and HTTP/2 pings close it
//! if its peer goes away.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use futures::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::{Timeout, sleep, timeout},
};
use tonic::transport::server::{Connected, TlsConnectInfo};

use super::budget::Permit;
use crate::descriptors;

/// From accepting a connection to its first authenticated call.
const FIRST_CALL: Duration = Duration::from_secs(15);

/// The permit of the connection's first caller, which the admission layer sets.
#[derive(Clone, Default)]
pub struct Claim(pub Arc<OnceLock<Permit>>);

impl Claim {
    pub fn of(extensions: &http::Extensions) -> Self {
        let under_tls = || extensions.get::<TlsConnectInfo<Self>>().map(TlsConnectInfo::get_ref);
        extensions.get::<Self>().or_else(under_tls).cloned().unwrap_or_default()
    }
}

pub struct Connection {
    tcp: BufWriter<TcpStream>,
    /// Whether a write has come since the last flush.
    is_writing: bool,
    claim: Claim,
    /// Set until the first authenticated call. Dropping the sender ends it early, to evict the connection.
    deadline: Option<Pin<Box<Timeout<oneshot::Receiver<()>>>>>,
    is_closed: bool,
}

/// How many connections one caller may have, and how many may wait for their first call.
pub fn share() -> usize {
    (descriptors::limit() / 4).min(1_000)
}

pub fn incoming(listener: TcpListener) -> impl Stream<Item = io::Result<Connection>> {
    let unclaimed = VecDeque::<oneshot::Sender<()>>::new();
    futures::stream::unfold((listener, unclaimed), async |(listener, mut unclaimed)| {
        let tcp = loop {
            match accept(&listener).await {
                Ok(tcp) => break tcp,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        };
        unclaimed.retain(|sender| !sender.is_closed());
        if unclaimed.len() >= share() {
            unclaimed.pop_front();
            // Lets that connection close before another descriptor is taken.
            tokio::task::yield_now().await;
        }
        let (sender, receiver) = oneshot::channel();
        unclaimed.push_back(sender);
        let deadline = Some(Box::pin(timeout(FIRST_CALL, receiver)));
        let connection = Connection {
            tcp: BufWriter::with_capacity(16 << 10, tcp),
            is_writing: false,
            claim: Claim::default(),
            deadline,
            is_closed: false,
        };
        Some((Ok(connection), (listener, unclaimed)))
    })
}

async fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let (tcp, _) = listener.accept().await?;
    descriptors::check().map_err(io::Error::other)?;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

impl Connection {
    /// The socket, or an error once the deadline for the first call has passed.
    fn open(
        &mut self,
        context: &mut Context<'_>,
    ) -> io::Result<Pin<&mut (dyn AsyncWrite + Unpin)>> {
        if let Some(deadline) = &mut self.deadline {
            if self.claim.0.get().is_some() {
                self.deadline = None;
            } else if deadline.as_mut().poll(context).is_ready() {
                self.deadline = None;
                self.is_closed = true;
            }
        }
        if self.is_closed {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "no authenticated call came"));
        }
        // A failed TLS handshake writes its alert without a flush, so buffering starts later.
        Ok(Pin::new(if self.deadline.is_some() { self.tcp.get_mut() } else { &mut self.tcp }))
    }
}

impl Connected for Connection {
    type ConnectInfo = Claim;

    fn connect_info(&self) -> Claim {
        self.claim.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.open(context)?;
        Pin::new(&mut self.tcp).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.is_writing = true;
        self.open(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    /// `h2` flushes after each reply of over 256 bytes. Yielding first lets it add the other replies
    /// that are ready, so that they share one system call.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.is_writing) && !self.tcp.buffer().is_empty() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}
