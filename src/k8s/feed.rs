//! Lists and watches, as Kubernetes puts them on the wire.

use std::{io, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{
    Api, Failure, Kind, Record, ResourceVersion, Stamp,
    api::{JSON, decode},
    transport::Http,
};
use crate::model::text;

const PAGE: &str = "250";
/// Bounds what a server that is not trusted can make this process read.
const MAX_PAGES: usize = 2_000;
const MAX_OBJECT: usize = 4 << 20;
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

    pub(super) async fn list_records<T: Record>(
        &self,
        source: &Source,
    ) -> Result<(Vec<Arc<T>>, ResourceVersion), Failure> {
        self.pages(source, |raw| Ok(record(raw)?.filter(T::wanted).map(Arc::new))).await
    }

    async fn pages<T>(
        &self,
        source: &Source,
        read: impl Fn(&RawValue) -> Result<Option<T>, Failure>,
    ) -> Result<(Vec<T>, ResourceVersion), Failure> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        let (mut items, mut next) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let url = source.url(&[("limit", PAGE), ("continue", &next)]);
            let body = self.read(&url, if source.only_metadata { METADATA } else { JSON }).await?;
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
        let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        let lines =
            FramedRead::with_capacity(bytes, LinesCodec::new_with_max_length(MAX_OBJECT), 256);
        let lines = lines.map_err(|error| Failure::unreachable(&error)).boxed();
        Ok(Watch {
            lines,
            deadline: Instant::now() + Duration::from_secs(WATCH_SECONDS + 30),
            _connection: connection,
        })
    }
}

pub(super) enum Change<T> {
    Put(T),
    Gone(T),
    /// Nothing to apply, but the watch has come this far.
    Reached(ResourceVersion),
}

pub(super) struct Watch {
    lines: BoxStream<'static, Result<String, Failure>>,
    deadline: Instant,
    _connection: Arc<Http>,
}

impl Watch {
    /// `None` when the server has ended the watch in good order.
    pub async fn next<T: Record>(&mut self) -> Result<Option<Change<T>>, Failure> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let overdue = |_| Failure::Unreachable("the watch outlasted its timeout".into());
        let Some(line) =
            timeout_at(self.deadline, self.lines.try_next()).await.map_err(overdue)??
        else {
            return Ok(None);
        };
        let Line { r#type, object } = decode(line.as_bytes())?;
        let change = match r#type {
            "ADDED" | "MODIFIED" => record(object)?.map(Change::Put),
            "DELETED" => record(object)?.map(Change::Gone),
            "BOOKMARK" => None,
            _ => return Err(Failure::of_reply(200, object.get().as_bytes())),
        };
        match change {
            Some(change) => Ok(Some(change)),
            None => Ok(Some(Change::Reached(decode::<Stamp>(object.get().as_bytes())?.version()))),
        }
    }
}

fn record<T: Record>(raw: &RawValue) -> Result<Option<T>, Failure> {
    match serde_json::from_str(raw.get()) {
        Ok(record) => Ok(Some(record)),
        Err(error) if T::SKIP_UNDECODABLE => {
            let key = decode::<Stamp>(raw.get().as_bytes())?.key();
            tracing::warn!(object = %key, error = text::chain(&error), "skipping an object that cannot be decoded");
            Ok(None)
        }
        Err(_) => Err(Failure::Foreign(200)),
    }
}
