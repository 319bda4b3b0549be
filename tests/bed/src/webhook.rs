//! An admission webhook on loopback that allows everything, and can take its time.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use http::Method;
use k8s_openapi::ByteString;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{Authority, Kube, until};

const CONFIGURATIONS: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// Slow admission for one namespace. Dry runs pass at once, and so does all once it is dropped.
pub struct Webhook {
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    delay: Mutex<Duration>,
    released: Condvar,
    held: AtomicUsize,
    reviews: AtomicUsize,
}

impl Webhook {
    /// Reviews `operation` on `resources` in `namespace`, which need not exist and counts as being
    /// in itself. Returns once the API server calls it.
    pub async fn start(kube: &Kube, namespace: &str, operation: &str, resources: &[&str]) -> Self {
        let authority = Authority::default();
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let client = json!({
            "url": format!("https://{}", listener.local_addr().expect("bound")),
            "caBundle": ByteString(authority.pem().into()),
        });
        let state = Arc::new(State::default());
        let tls = Arc::new(authority.server_config("webhook"));
        let task = AbortOnDropHandle::new(tokio::spawn(accept(listener, tls, state.clone())));

        let webhook = |name: &str, namespace: &str, operation: &str, resources: &[&str]| {
            let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": resources});
            json!({
                "name": name, "admissionReviewVersions": ["v1"], "sideEffects": "None",
                "failurePolicy": "Ignore", "timeoutSeconds": 30, "clientConfig": client, "rules": [rule],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            })
        };
        // Both take effect together, and the second can be tried without any object.
        let probe = format!("probe-{}", fastrand::u32(..));
        let webhooks = [
            webhook("slow.example.net", namespace, operation, resources),
            webhook("probe.example.net", &probe, "CREATE", &["namespaces"]),
        ];
        kube.post(CONFIGURATIONS, json!({"metadata": {"name": probe}, "webhooks": webhooks})).await;
        until("the webhook is called", async || {
            let namespace = json!({"metadata": {"name": probe}});
            kube.send(Method::POST, "/api/v1/namespaces?dryRun=All", &namespace).await.ok();
            state.reviews.load(SeqCst) > 0
        })
        .await;
        Self { state, _task: task }
    }

    /// Holds each request from now on for `delay`, or until [`Self::release`].
    pub fn hold(&self, delay: Duration) {
        *self.state.delay.lock().expect("no panic") = delay;
        self.state.released.notify_all();
    }

    /// Lets all requests pass, also those that are held.
    pub fn release(&self) {
        self.hold(Duration::ZERO);
    }

    /// How many requests it holds now.
    pub fn held(&self) -> usize {
        self.state.held.load(SeqCst)
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.release();
    }
}

async fn accept(listener: TcpListener, tls: Arc<ServerConfig>, state: Arc<State>) {
    while let Ok((stream, _)) = listener.accept().await {
        let stream = stream.into_std().expect("a socket");
        let connection = ServerConnection::new(tls.clone()).expect("TLS");
        let state = state.clone();
        std::thread::spawn(move || serve(StreamOwned::new(connection, stream), &state).ok());
    }
}

/// Answers reviews over HTTP/1.1 until the API server closes the connection.
fn serve(stream: StreamOwned<ServerConnection, TcpStream>, state: &State) -> Result<()> {
    stream.sock.set_nonblocking(false)?;
    stream.sock.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let head = stream.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
        let mut body = vec![0; length.context("no request")?.parse()?];
        stream.read_exact(&mut body)?;
        let mut review: Value = serde_json::from_slice(&body)?;
        let request = review["request"].take();
        state.reviews.fetch_add(1, SeqCst);
        if request["dryRun"] != true {
            state.wait();
        }
        review["response"] = json!({"uid": request["uid"], "allowed": true});
        let body = review.to_string();
        let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json";
        let reply = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(reply.as_bytes())?;
    }
}

impl State {
    fn wait(&self) {
        let delay = self.delay.lock().expect("no panic");
        let longest = *delay;
        self.held.fetch_add(1, SeqCst);
        drop(self.released.wait_timeout_while(delay, longest, |delay| !delay.is_zero()));
        self.held.fetch_sub(1, SeqCst);
    }
}
