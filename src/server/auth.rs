//! Authenticates and authorizes callers with the management cluster's TokenReview and SubjectAccessReview.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::HeaderValue;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::Resource;
use moka::future::Cache;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::OnceCell;

use crate::{
    k8s::{Api, Failure, Mode},
    model::{Error, Reason, Result, text},
};

const AUDIENCE: &str = "infralb";
const MAX_CALLERS: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Update,
    Delete,
    Get,
    Watch,
    List,
    Adopt,
}

pub struct Authenticator {
    /// `None` with `--auth none`.
    api: Option<Api>,
    anyone: Arc<Caller>,
    callers: Cache<HeaderValue, Result<Arc<Caller>>>,
    period: Duration,
}

pub struct Caller {
    pub name: Arc<str>,
    /// `None` with `--auth none`, which allows everything.
    user: Option<TokenUser>,
}

struct TokenUser {
    api: Api,
    header: HeaderValue,
    info: UserInfo,
    /// By verb and namespace. They expire with the caller's entry in the cache.
    verdicts: Mutex<HashMap<(Verb, String), IsAllowed>>,
}

/// Shared, so that concurrent calls make one SubjectAccessReview.
type IsAllowed = Arc<OnceCell<bool>>;

fn unknown(why: &str) -> Error {
    Reason::CallerUnknown.error(format!(
        "the caller is unknown: {why}. Send `authorization: Bearer TOKEN`, with a ServiceAccount token for the audience {AUDIENCE:?}."
    ))
}

impl Authenticator {
    pub fn new(api: Option<Api>, period: Duration) -> Self {
        let callers = Cache::builder().max_capacity(MAX_CALLERS).time_to_live(period).build();
        Self {
            api,
            anyone: Arc::new(Caller { name: "anonymous".into(), user: None }),
            callers,
            period,
        }
    }

    /// How often an open stream's caller is checked again.
    pub fn period(&self) -> Option<Duration> {
        self.api.as_ref().map(|_| self.period)
    }

    /// The answer of [`Self::identify`], if that needs no request.
    pub async fn cached(&self, header: Option<&HeaderValue>) -> Option<Result<Arc<Caller>>> {
        match (&self.api, header) {
            (None, _) => Some(Ok(self.anyone.clone())),
            (Some(_), Some(header)) => self.callers.get(header).await,
            (Some(_), None) => None,
        }
    }

    pub async fn identify(&self, header: Option<&HeaderValue>) -> Result<Arc<Caller>> {
        if let Some(known) = self.cached(header).await {
            return known;
        }
        let (Some(api), Some(header)) = (&self.api, header) else {
            return Err(unknown("it sent no token"));
        };
        // A rejected token is cached; a failed TokenReview request is not.
        Box::pin(self.callers.try_get_with_by_ref(header, review(api, header)))
            .await
            .map_err(Arc::unwrap_or_clone)?
    }

    /// Authenticates the caller's token again.
    pub async fn again(&self, caller: &Caller) -> Result<Arc<Caller>> {
        self.identify(caller.user.as_ref().map(|user| &user.header)).await
    }
}

fn bearer_token(header: &HeaderValue) -> Option<&str> {
    let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
    (scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty()).then(|| token.trim())
}

/// The outer error is a failed TokenReview request, and the inner one a rejected token.
async fn review(api: &Api, header: &HeaderValue) -> Result<Result<Arc<Caller>>> {
    let Some(token) = bearer_token(header) else {
        return Ok(Err(unknown("its authorization is no bearer token")));
    };
    let spec =
        TokenReviewSpec { token: Some(token.into()), audiences: Some(vec![AUDIENCE.into()]) };
    let review = ask(api, TokenReview { spec, ..TokenReview::default() }).await?;
    let status = review.status.unwrap_or_default();
    let for_us = status.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    let (Some(info), Some(true), true) = (status.user, status.authenticated, for_us) else {
        let words =
            status.error.map_or_else(|| "not authenticated".into(), |words| text::relay(&words));
        return Ok(Err(unknown(&format!("the management cluster refuses its token ({words})"))));
    };
    let name = text::plain(info.username.as_deref().unwrap_or_default()).into();
    let user =
        TokenUser { api: api.clone(), header: header.clone(), info, verdicts: Mutex::default() };
    Ok(Ok(Arc::new(Caller { name, user: Some(user) })))
}

async fn ask<Review>(api: &Api, review: Review) -> Result<Review>
where
    Review: Resource<DynamicType = ()> + Serialize + DeserializeOwned,
{
    match api.create(&Review::url_path(&(), None), &review, Mode::Store).await {
        Ok(answer) => Ok(answer.object),
        Err(failure @ Failure::OutOfDescriptors(_)) => Err(Reason::Overloaded.error(format!(
            "the server cannot check its caller ({failure}). Raise its hard limit on open files, or add a replica."
        ))),
        Err(failure) => Err(Reason::InfraUnreachable.error(format!(
            "the server cannot check its caller with the management cluster ({failure}). Check that cluster's API server, and that infralb may `create` `{}`.",
            Review::plural(&())
        ))),
    }
}

impl Caller {
    /// An empty `namespace` asks about the whole cluster.
    pub async fn may(&self, verb: Verb, namespace: &str) -> Result<bool> {
        let Some(user) = &self.user else { return Ok(true) };
        // Cluster-wide first: one review then covers a controller's thousands of namespaces.
        Ok(user.verdict(verb, "").await? || user.verdict(verb, namespace).await?)
    }

    pub async fn require(&self, verb: Verb, namespace: &str) -> Result<()> {
        if self.may(verb, namespace).await? {
            return Ok(());
        }
        let scope = if namespace.is_empty() {
            "the whole cluster".into()
        } else {
            format!("the namespace {namespace}")
        };
        Err(Reason::CallerForbidden.error(format!(
            "{} may not {verb} load balancers in {scope}. Grant it `{verb}` on `loadbalancers` in the group infralb.io there.",
            self.name
        )))
    }
}

impl TokenUser {
    async fn verdict(&self, verb: Verb, namespace: &str) -> Result<bool> {
        let verdict = self.verdicts.lock().entry((verb, namespace.to_owned())).or_default().clone();
        verdict.get_or_try_init(|| Box::pin(self.review(verb, namespace))).await.copied()
    }

    async fn review(&self, verb: Verb, namespace: &str) -> Result<bool> {
        let UserInfo { username, uid, groups, extra } = self.info.clone();
        let attributes = ResourceAttributes {
            group: Some("infralb.io".into()),
            resource: Some("loadbalancers".into()),
            verb: Some(verb.to_string()),
            namespace: Some(namespace.into()),
            ..ResourceAttributes::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: username,
            uid,
            groups,
            extra,
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        };
        let review = ask(&self.api, SubjectAccessReview { spec, ..Default::default() }).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}
