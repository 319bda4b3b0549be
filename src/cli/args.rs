//! The arguments of the commands that call the server, and the requests that they stand for.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use clap::{Args, builder::BoolishValueParser};

use super::{kubeconfig, output::Format};
use crate::{
    api::{MAX_WAIT, Remote, client::Client, parse_port, v1},
    capi::{ADAPTERS, InfraCluster, Subject},
    k8s::Api,
    model::{
        Address, IpFamily, IpFamilyPolicy, ServiceType, TrafficPolicy, flag, name, text::quote,
    },
};

#[derive(Args)]
pub struct Common {
    /// The owner's namespace in the management cluster [default: the kubeconfig's, else `default`]
    #[arg(short, long, env = "INFRALB_NAMESPACE", value_parser = flag::namespace)]
    namespace: Option<String>,
    /// The owner [default: the load balancer's name, with no kind; for list, any]
    #[arg(long, env = "INFRALB_OWNER", value_name = "[KIND/]NAME")]
    owner: Option<String>,
    /// The kubeconfig Secret of the infra cluster [default: the server's own cluster]
    #[arg(long, env = "INFRALB_SECRET", value_name = "[NAMESPACE/]NAME")]
    secret: Option<String>,
    /// The namespace on the infra cluster [default: the credentials']
    #[arg(long, env = "INFRALB_INFRA_NAMESPACE", value_name = "NAMESPACE")]
    infra_namespace: Option<String>,
    /// The format of the output
    #[arg(short, long, env = "INFRALB_OUTPUT", default_value = "table", ignore_case = true)]
    pub output: Format,
    /// For the default namespace, and to read a KIND/NAME [default: the usual Kubernetes rules]
    #[arg(long, env = "INFRALB_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
pub struct Named {
    /// The load balancer's name, or kubevirtcluster/NAME or virtinkcluster/NAME
    pub name: String,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Wait {
    /// Wait for it, and show the current cause meanwhile
    #[arg(long, env = "INFRALB_WAIT", value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "5m", value_parser = wait)]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub named: Named,
}

#[derive(Args)]
pub struct List {
    /// List the owners of every namespace
    #[arg(short = 'A', long, env = "INFRALB_ALL_NAMESPACES", value_parser = BoolishValueParser::new())]
    all_namespaces: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Delete {
    /// Give up ownership and leave the Service running
    #[arg(long, env = "INFRALB_KEEP_SERVICE", value_parser = BoolishValueParser::new())]
    pub keep_service: bool,
    /// Also delete the infra namespace, if infralb made it for this owner and it is empty
    #[arg(long, env = "INFRALB_DELETE_NAMESPACE", value_parser = BoolishValueParser::new(), conflicts_with = "keep_service")]
    pub delete_namespace: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long, env = "INFRALB_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub named: Named,
}

#[derive(Args)]
pub struct Ensure {
    /// Take over a Service of this name that has no owner
    #[arg(long, env = "INFRALB_ADOPT", value_parser = BoolishValueParser::new())]
    pub adopt: bool,
    /// Have the infra cluster check the change, and store nothing
    #[arg(long, env = "INFRALB_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub named: Named,
    #[command(flatten)]
    pub spec: Spec,
}

#[derive(Args)]
#[command(next_help_heading = "Service")]
pub struct Spec {
    /// A port; the first is the endpoint's
    #[arg(long, env = "INFRALB_PORT", value_name = "[NAME=]PORT[:TARGET][/PROTOCOL]", required = true, value_delimiter = ',', value_parser = parse_port)]
    port: Vec<v1::Port>,
    /// LoadBalancer, NodePort or ClusterIP [default: LoadBalancer]
    #[arg(long = "type", env = "INFRALB_TYPE", value_name = "TYPE", value_parser = service_type)]
    service_type: Option<ServiceType>,
    /// A label of the backends' pods
    #[arg(short = 'l', long, env = "INFRALB_SELECTOR", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    selector: Vec<(String, String)>,
    /// A label for the Service
    #[arg(long, env = "INFRALB_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    label: Vec<(String, String)>,
    /// An annotation for the Service
    #[arg(long, env = "INFRALB_ANNOTATION", value_name = "KEY=VALUE", value_parser = pair)]
    annotation: Vec<(String, String)>,
    /// Which implementation serves it
    #[arg(long, env = "INFRALB_LOAD_BALANCER_CLASS", value_name = "CLASS")]
    load_balancer_class: Option<String>,
    /// The address to ask for
    #[arg(long, env = "INFRALB_LOAD_BALANCER_IP", value_name = "IP")]
    load_balancer_ip: Option<String>,
    /// The CIDRs that may connect
    #[arg(long, env = "INFRALB_SOURCE_RANGES", value_name = "CIDR", value_delimiter = ',')]
    source_ranges: Vec<String>,
    /// Cluster or Local
    #[arg(long, env = "INFRALB_EXTERNAL_TRAFFIC_POLICY", value_name = "POLICY")]
    external_traffic_policy: Option<TrafficPolicy>,
    /// IPv4, IPv6, or both in order of preference
    #[arg(long, env = "INFRALB_IP_FAMILIES", value_name = "FAMILY", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<IpFamily>())]
    ip_families: Vec<IpFamily>,
    /// SingleStack, PreferDualStack or RequireDualStack
    #[arg(long, env = "INFRALB_IP_FAMILY_POLICY", value_name = "POLICY")]
    ip_family_policy: Option<IpFamilyPolicy>,
    /// Send each client to the same backend
    #[arg(long, env = "INFRALB_CLIENT_IP_AFFINITY", value_parser = BoolishValueParser::new())]
    client_ip_affinity: bool,
    /// A name or address to report as the endpoint's host
    #[arg(long, env = "INFRALB_ADVERTISE_HOST", value_name = "HOST")]
    advertise_host: Option<String>,
}

fn wait(text: &str) -> Result<Duration, String> {
    let wait = humantime::parse_duration(text.trim()).map_err(|error| error.to_string())?;
    (wait <= MAX_WAIT)
        .then_some(wait)
        .ok_or_else(|| format!("expected at most {}", humantime::format_duration(MAX_WAIT)))
}

fn service_type(text: &str) -> Result<ServiceType, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|parsed| *parsed != ServiceType::ExternalName)
        .ok_or("expected LoadBalancer, NodePort or ClusterIP")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
        .ok_or("expected KEY=VALUE")
}

/// Splits `[FIRST/]SECOND`.
fn halves(text: &str) -> (String, String) {
    let (first, second) = text.split_once('/').unwrap_or(("", text));
    (first.trim().to_owned(), second.trim().to_owned())
}

impl From<Spec> for v1::LoadBalancerSpec {
    fn from(spec: Spec) -> Self {
        Self {
            r#type: spec.service_type.map_or(0, Into::into),
            ports: spec.port,
            selector: spec.selector.into_iter().collect(),
            labels: spec.label.into_iter().collect(),
            annotations: spec.annotation.into_iter().collect(),
            load_balancer_class: spec.load_balancer_class.unwrap_or_default(),
            load_balancer_ip: spec.load_balancer_ip.unwrap_or_default(),
            source_ranges: spec.source_ranges,
            external_traffic_policy: spec.external_traffic_policy.map_or(0, Into::into),
            ip_families: spec.ip_families.into_iter().map(Into::into).collect(),
            client_ip_affinity: spec.client_ip_affinity,
            advertise_host: spec.advertise_host.unwrap_or_default(),
            ip_family_policy: spec.ip_family_policy.map_or(0, Into::into),
            ..Self::default()
        }
    }
}

impl Common {
    pub fn client(&self) -> anyhow::Result<Client> {
        Client::new(self.remote.clone(), 1)
    }

    async fn namespace(&self) -> anyhow::Result<String> {
        if let Some(namespace) = &self.namespace {
            return Ok(namespace.clone());
        }
        match kubeconfig::load(self.kubeconfig.as_deref(), None).await {
            // A caller needs no kubeconfig, unless it names one.
            Err(_) if self.kubeconfig.is_none() => Ok("default".into()),
            config => Ok(config?.default_namespace),
        }
    }

    fn secret(&self) -> Option<v1::SecretRef> {
        self.secret
            .as_deref()
            .map(halves)
            .map(|(namespace, name)| v1::SecretRef { namespace, name })
    }

    fn owner(&self, namespace: String, default_name: &str) -> v1::Owner {
        let (kind, name) = halves(self.owner.as_deref().unwrap_or(default_name));
        // As with kubectl, the kinds that infralb knows may be typed in any case.
        let known = ADAPTERS
            .iter()
            .map(|adapter| adapter.kind.name)
            .find(|known| known.eq_ignore_ascii_case(&kind));
        v1::Owner { kind: known.map_or(kind, Into::into), namespace, name }
    }
}

impl List {
    pub async fn request(&self) -> anyhow::Result<v1::ListLoadBalancersRequest> {
        let (common, owner_namespace) = (&self.common, self.common.namespace().await?);
        let secret = common.secret().map(|secret| v1::SecretRef {
            namespace: if secret.namespace.is_empty() {
                owner_namespace.clone()
            } else {
                secret.namespace
            },
            ..secret
        });
        Ok(v1::ListLoadBalancersRequest {
            owner: Some(
                common.owner(if self.all_namespaces { String::new() } else { owner_namespace }, ""),
            ),
            namespace: common.infra_namespace.clone().unwrap_or_default(),
            kubeconfig_secret: secret,
            page_size: 500,
            ..Default::default()
        })
    }
}

/// The load balancer that the arguments mean.
pub struct Chosen {
    pub target: v1::LoadBalancerRef,
    pub published: Option<Address>,
    /// What the controller says of it, where it was named by its object and that is a problem.
    pub complaint: Option<v1::Finding>,
}

impl Named {
    pub async fn choose(&self) -> anyhow::Result<Chosen> {
        let (common, namespace) = (&self.common, self.common.namespace().await?);
        let Some((kind, object)) = self.name.split_once('/') else {
            let target = v1::LoadBalancerRef {
                owner: Some(common.owner(namespace, &self.name)),
                name: self.name.clone(),
                namespace: common.infra_namespace.clone().unwrap_or_default(),
                kubeconfig_secret: common.secret(),
            };
            return Ok(Chosen { target, published: None, complaint: None });
        };
        let short = kind.split('.').next().unwrap_or_default();
        let adapter = ADAPTERS.into_iter().find(|adapter| {
            [adapter.kind.name, adapter.kind.plural]
                .iter()
                .any(|known| known.eq_ignore_ascii_case(short))
        });
        let Some(adapter) = adapter.filter(|_| (name::OBJECT_NAME.holds)(object)) else {
            bail!(
                "{} is neither a name, nor kubevirtcluster/NAME, nor virtinkcluster/NAME",
                quote(&self.name)
            );
        };
        let shown = format!("{} {namespace}/{object}", adapter.kind.name);
        let api = Api::new(kubeconfig::load(common.kubeconfig.as_deref(), None).await?)
            .map_err(anyhow::Error::from_boxed)?;
        let found: InfraCluster = api
            .document(&adapter.kind.one(&namespace, object))
            .await
            .with_context(|| format!("cannot read the {shown}"))?;
        let subject = Subject { adapter, object: &found };
        let placement = subject.placement().with_context(|| format!("no Cluster owns the {shown} yet, so it has no load balancer. Check its Cluster's infrastructureRef."))?;
        Ok(Chosen {
            target: subject.target(&placement),
            published: placement.published,
            complaint: found.complaint(),
        })
    }

    /// For the commands that write: an object's load balancer is its controller's to change.
    pub async fn choose_own(&self) -> anyhow::Result<v1::LoadBalancerRef> {
        anyhow::ensure!(
            !self.name.contains('/'),
            "the controller manages the load balancer of {}. Edit or delete that object instead.",
            quote(&self.name)
        );
        Ok(self.choose().await?.target)
    }
}
