//! Lists and watches, as Kubernetes puts them on the wire.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::BytesMut;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::{Decoder, LinesCodec};

use super::{
    Api, Failure, Key, Kind, Meta, Record, ResourceVersion, Stamp,
    api::{JSON, MAX_REPLY, decode},
    transport::Http,
};

/// The most objects on a page.
const PAGE: usize = 250;
/// A page that is larger than this is asked for again with fewer objects.
const MAX_PAGE_BYTES: usize = 8 << 20;
/// Bounds what a server that is not trusted can make this process read.
const MAX_PAGES: usize = 2_000;
/// `kube::core` builds no watch of over five minutes, which is why the queries are written here.
const WATCH_SECONDS: u64 = 1_500;

/// A set of objects to list or watch.
#[derive(Clone, Debug)]
pub struct Source {
    path: String,
    query: Vec<(&'static str, String)>,
    only_metadata: bool,
}

impl Source {
    /// All of a kind in `namespace`, or in the cluster when that is empty.
    pub fn new(kind: Kind, namespace: &str) -> Self {
        Self::at(kind.all(namespace))
    }

    pub fn at(path: String) -> Self {
        Self { path, query: Vec::new(), only_metadata: false }
    }

    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.query.push(("labelSelector", selector.into()));
        self
    }

    pub fn fields(mut self, selector: impl Into<String>) -> Self {
        self.query.push(("fieldSelector", selector.into()));
        self
    }

    pub fn only_metadata(self) -> Self {
        Self { only_metadata: true, ..self }
    }

    fn url(&self, more: &[(&str, &str)]) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        format!("{}?{}", self.path, query.extend_pairs(&self.query).extend_pairs(more).finish())
    }
}

#[derive(Deserialize)]
struct ListPage<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMeta {
    resource_version: ResourceVersion,
    r#continue: String,
}

impl Api {
    /// Every object, or a failure: never a part.
    pub async fn list<T: DeserializeOwned>(&self, source: &Source) -> Result<Vec<T>, Failure> {
        Ok(self.pages(source, |raw| decode(raw.get().as_bytes()).map(Some)).await?.0)
    }

    /// As [`Self::list`], but an object that cannot be decoded is left out unless it `matters`.
    pub async fn list_decodable<T: DeserializeOwned>(
        &self,
        source: &Source,
        matters: impl Fn(&Meta) -> bool,
    ) -> Result<Vec<T>, Failure> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Meta,
        }
        let read = |raw: &RawValue| match decode(raw.get().as_bytes()) {
            Err(Failure::Undecodable(_))
                if !matters(&decode::<Object>(raw.get().as_bytes())?.metadata) =>
            {
                Ok(None)
            }
            object => object.map(Some),
        };
        Ok(self.pages(source, read).await?.0)
    }

    pub(super) async fn list_records<T: Record>(
        &self,
        source: &Source,
    ) -> Result<Listed<T>, Failure> {
        let mut undecodable = BTreeSet::new();
        let read = |raw: &RawValue| match record::<T>(raw)? {
            Decoded::Record(record) => Ok(record.wanted().then(|| Arc::new(record))),
            Decoded::Skipped(stamp) => {
                undecodable.insert(stamp.key());
                Ok(None)
            }
        };
        let (records, version) = self.pages(source, read).await?;
        Ok(Listed { records, undecodable, version })
    }

    async fn pages<T>(
        &self,
        source: &Source,
        mut read: impl FnMut(&RawValue) -> Result<Option<T>, Failure>,
    ) -> Result<(Vec<T>, ResourceVersion), Failure> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        let accept = if source.only_metadata { METADATA } else { JSON };
        let mut items = Vec::new();
        let mut next = String::new();
        let mut limit = PAGE;
        for _ in 0..MAX_PAGES {
            let url = source.url(&[("limit", &limit.to_string()), ("continue", &next)]);
            let max_bytes = if limit == 1 { MAX_REPLY } else { MAX_PAGE_BYTES };
            let body = match self.read(&url, accept, max_bytes).await {
                Err(Failure::TooLarge(_)) if limit > 1 => {
                    limit = limit.div_ceil(16);
                    continue;
                }
                body => body?,
            };
            if body.len() < MAX_PAGE_BYTES / 4 {
                limit = PAGE.min(2 * limit);
            }
            let page: ListPage = decode(&body)?;
            for raw in page.items.unwrap_or_default() {
                items.extend(read(raw)?);
            }
            next = page.metadata.r#continue;
            if next.is_empty() {
                return Ok((items, page.metadata.resource_version));
            }
        }
        Err(Failure::Unreachable(format!(
            "the list of {} is longer than {MAX_PAGES} pages",
            source.path
        )))
    }

    pub(super) async fn watch(
        &self,
        source: &Source,
        from: ResourceVersion,
    ) -> Result<Watch, Failure> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
        let url = source.url(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &from.to_string()),
            ("timeoutSeconds", &WATCH_SECONDS.to_string()),
        ]);
        let (body, connection) =
            self.open(&url, if source.only_metadata { METADATA } else { JSON }).await?;
        Ok(Watch {
            body,
            unread: BytesMut::new(),
            lines: LinesCodec::new_with_max_length(MAX_REPLY),
            deadline: Instant::now() + Duration::from_secs(WATCH_SECONDS + 30),
            _connection: connection,
        })
    }
}

pub(super) struct Listed<T> {
    pub records: Vec<Arc<T>>,
    /// By namespace and name.
    pub undecodable: BTreeSet<Key>,
    pub version: ResourceVersion,
}

pub(super) enum Decoded<T> {
    Record(T),
    /// See [`Record::SKIP_UNDECODABLE`].
    Skipped(Stamp),
}

pub(super) enum Change<T> {
    Put(Decoded<T>),
    Deleted(Decoded<T>),
    /// Nothing to apply, but the watch has come this far.
    Bookmark(ResourceVersion),
}

pub(super) struct Watch {
    body: Incoming,
    unread: BytesMut,
    lines: LinesCodec,
    deadline: Instant,
    _connection: Arc<Http>,
}

impl Watch {
    /// Keeps no buffer between lines, as `FramedRead` would, since thousands of watches are idle.
    async fn line(&mut self) -> Result<Option<String>, Failure> {
        let broken = |error| Failure::unreachable(&error);
        loop {
            if let Some(line) = self.lines.decode(&mut self.unread).map_err(broken)? {
                return Ok(Some(line));
            }
            if self.unread.is_empty() {
                self.unread = BytesMut::new();
            }
            let Some(frame) = self.body.frame().await else {
                return self.lines.decode_eof(&mut self.unread).map_err(broken);
            };
            let frame = frame.map_err(|error| Failure::unreachable(&error))?;
            self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }

    /// `None` when the server has closed the watch normally.
    pub async fn next<T: Record>(&mut self) -> Result<Option<Change<T>>, Failure> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let overdue = |_| Failure::Unreachable("the watch outlasted its timeout".into());
        let Some(line) = timeout_at(self.deadline, self.line()).await.map_err(overdue)?? else {
            return Ok(None);
        };
        let Line { r#type, object } = decode(line.as_bytes())?;
        Ok(Some(match r#type {
            "ADDED" | "MODIFIED" => Change::Put(record(object)?),
            "DELETED" => Change::Deleted(record(object)?),
            "BOOKMARK" => Change::Bookmark(decode::<Stamp>(object.get().as_bytes())?.version()),
            _ => return Err(Failure::of_reply(200, object.get().as_bytes())),
        }))
    }
}

fn record<T: Record>(raw: &RawValue) -> Result<Decoded<T>, Failure> {
    match decode::<T>(raw.get().as_bytes()) {
        Ok(mut record) => {
            record.abridge();
            Ok(Decoded::Record(record))
        }
        Err(failure @ Failure::Undecodable(_)) if T::SKIP_UNDECODABLE => {
            tracing::warn!(%failure, "skipping an object");
            decode(raw.get().as_bytes()).map(Decoded::Skipped)
        }
        Err(failure) => Err(failure),
    }
}
