//! Who a caller is and what it may do, by the management cluster's word.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::HeaderValue;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, UserInfo},
    authorization::v1::SubjectAccessReview,
};
use moka::future::Cache;
use parking_lot::Mutex;
use serde_json::json;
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
    /// `None` may do everything.
    identity: Option<TokenUser>,
}

struct TokenUser {
    api: Api,
    header: HeaderValue,
    user: UserInfo,
    /// By verb and namespace. They expire with the caller's entry in the cache.
    verdicts: Mutex<HashMap<(Verb, String), Verdict>>,
}

/// Shared, so that calls which come at once ask once.
type Verdict = Arc<OnceCell<bool>>;

fn unknown(why: &str) -> Error {
    Reason::CallerUnknown.error(format!(
        "the caller is unknown: {why}. Send `authorization: Bearer TOKEN`, with a ServiceAccount token for the audience {AUDIENCE:?}."
    ))
}

fn review_failed(resource: &str, failure: &Failure) -> Error {
    Reason::InfraUnreachable.error(format!(
        "the server cannot check its caller with the management cluster ({failure}). Check that cluster's API server, and that infralb may `create` `{resource}`."
    ))
}

impl Authenticator {
    pub fn new(api: Option<Api>, period: Duration) -> Self {
        let callers = Cache::builder().max_capacity(MAX_CALLERS).time_to_live(period).build();
        Self {
            api,
            anyone: Arc::new(Caller { name: "anonymous".into(), identity: None }),
            callers,
            period,
        }
    }

    /// How often an open stream's caller is checked again.
    pub fn period(&self) -> Option<Duration> {
        self.api.as_ref().map(|_| self.period)
    }

    pub async fn identify(&self, header: Option<&HeaderValue>) -> Result<Arc<Caller>> {
        let Some(api) = &self.api else { return Ok(self.anyone.clone()) };
        let header = header.ok_or_else(|| unknown("it sent no token"))?;
        if let Some(known) = self.callers.get(header).await {
            return known;
        }
        // A refusal is cached; a failure to ask is not.
        Box::pin(self.callers.try_get_with_by_ref(header, review(api, header)))
            .await
            .map_err(Arc::unwrap_or_clone)?
    }

    /// The same caller, as the management cluster sees it now.
    pub async fn again(&self, caller: &Caller) -> Result<Arc<Caller>> {
        self.identify(caller.identity.as_ref().map(|identity| &identity.header)).await
    }
}

async fn review(api: &Api, header: &HeaderValue) -> Result<Result<Arc<Caller>>> {
    let parts = header.to_str().ok().and_then(|text| text.split_once(' '));
    let Some((_, token)) = parts.filter(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty()
    }) else {
        return Ok(Err(unknown("its authorization is no bearer token")));
    };
    let question = json!({"spec": {"token": token.trim(), "audiences": [AUDIENCE]}});
    let answer = api
        .create::<TokenReview>(
            "/apis/authentication.k8s.io/v1/tokenreviews",
            &question,
            Mode::Store,
        )
        .await;
    let status = answer
        .map_err(|failure| review_failed("tokenreviews", &failure))?
        .object
        .status
        .unwrap_or_default();
    let for_us = status.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    let Some(user) = status.user.filter(|_| status.authenticated == Some(true) && for_us) else {
        let words =
            status.error.map_or_else(|| "not authenticated".into(), |words| text::relay(&words));
        return Ok(Err(unknown(&format!("the management cluster refuses its token ({words})"))));
    };
    let name = text::plain(user.username.as_deref().unwrap_or_default()).into();
    let identity =
        TokenUser { api: api.clone(), header: header.clone(), user, verdicts: Mutex::default() };
    Ok(Ok(Arc::new(Caller { name, identity: Some(identity) })))
}

impl Caller {
    /// An empty `namespace` asks about the whole cluster.
    pub async fn may(&self, verb: Verb, namespace: &str) -> Result<bool> {
        let Some(identity) = &self.identity else { return Ok(true) };
        // The wide question first: one answer then serves a controller's thousands of namespaces.
        Ok(identity.verdict(verb, "").await? || identity.verdict(verb, namespace).await?)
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
        verdict.get_or_try_init(|| Box::pin(self.ask(verb, namespace))).await.copied()
    }

    async fn ask(&self, verb: Verb, namespace: &str) -> Result<bool> {
        let UserInfo { username, uid, groups, extra } = &self.user;
        let attributes = json!({"group": "infralb.io", "resource": "loadbalancers", "verb": verb.to_string(), "namespace": namespace});
        let question = json!({"spec": {"user": username, "uid": uid, "groups": groups, "extra": extra, "resourceAttributes": attributes}});
        let answer = self
            .api
            .create::<SubjectAccessReview>(
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                &question,
                Mode::Store,
            )
            .await;
        Ok(answer
            .map_err(|failure| review_failed("subjectaccessreviews", &failure))?
            .object
            .status
            .is_some_and(|status| status.allowed))
    }
}
