//! The arguments of the commands that call the server, and the requests that they stand for.

use std::time::Duration;

use anyhow::Context;
use clap::{Args, builder::BoolishValueParser};

use super::connection::ConnectionArgs;
use crate::{
    api::{MAX_WAIT, parse_port, v1},
    capi::{ADAPTERS, TENANT_OWNER},
    model::{AddressPolicy, IpFamily, IpFamilyPolicy, ServiceType, TrafficPolicy, text::quote},
};

#[derive(Args)]
pub struct Common {
    /// The owner [default: the load balancer's name, with no kind; for list, any]
    #[arg(long, env = "INFRALB_OWNER", value_name = "[KIND/]NAME")]
    owner: Option<String>,
    /// The kubeconfig Secret of the infra cluster [default: the server's own cluster]
    #[arg(long, env = "INFRALB_SECRET", value_name = "[NAMESPACE/]NAME")]
    secret: Option<String>,
    /// The namespace on the infra cluster [default: the credentials']
    #[arg(long, env = "INFRALB_INFRA_NAMESPACE", value_name = "NAMESPACE")]
    infra_namespace: Option<String>,
    #[command(flatten)]
    pub connection: ConnectionArgs,
}

#[derive(Args)]
pub struct Named {
    /// The load balancer's name, or cluster/NAME, kubevirtcluster/NAME or virtinkcluster/NAME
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
    pub all_namespaces: bool,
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
#[command(mut_arg("owner", |owner| owner.required(true).help("The owner whose load balancers go")))]
#[command(mut_arg("infra_namespace", |flag| flag.help("The namespace on the infra cluster [default: all that the credentials may list]")))]
pub struct Prune {
    /// The name of a load balancer that stays
    #[arg(long, env = "INFRALB_KEEP", value_name = "NAME", value_delimiter = ',')]
    pub keep: Vec<String>,
    /// Say what would be deleted, and delete nothing
    #[arg(long, env = "INFRALB_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Ensure {
    /// Take over a Service of this name that has no owner
    #[arg(long, env = "INFRALB_ADOPT", value_parser = BoolishValueParser::new())]
    pub adopt: bool,
    /// Take the Service from another management cluster, which this one replaces
    #[arg(long, env = "INFRALB_RECLAIM", value_parser = BoolishValueParser::new())]
    pub reclaim: bool,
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
    /// What runs on a port, such as 443=https, for implementations that ask
    #[arg(long, env = "INFRALB_APP_PROTOCOL", value_name = "PORT=PROTOCOL", value_delimiter = ',', value_parser = pair)]
    app_protocol: Vec<(String, String)>,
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
    #[arg(
        help = "SingleStack, PreferDualStack or RequireDualStack",
        long,
        env = "INFRALB_IP_FAMILY_POLICY",
        value_name = "POLICY"
    )]
    ip_family_policy: Option<IpFamilyPolicy>,
    /// Send each client to the same backend
    #[arg(long, env = "INFRALB_CLIENT_IP_AFFINITY", value_parser = BoolishValueParser::new())]
    client_ip_affinity: bool,
    /// How long a client stays with its backend [default: 10800]
    #[arg(long, env = "INFRALB_CLIENT_IP_AFFINITY_SECONDS", value_name = "SECONDS", requires = "client_ip_affinity", value_parser = clap::value_parser!(i32).range(1..=86_400))]
    client_ip_affinity_seconds: Option<i32>,
    /// Whether a Service of type LoadBalancer gets node ports [default: true]
    #[arg(long, env = "INFRALB_ALLOCATE_NODE_PORTS", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_parser = BoolishValueParser::new())]
    allocate_node_ports: Option<bool>,
    /// A name or address to report as the endpoint's host
    #[arg(long, env = "INFRALB_ADVERTISE_HOST", value_name = "HOST")]
    advertise_host: Option<String>,
    /// Put it behind this Gateway of the infra cluster, by name and with no address of its own
    #[arg(long, env = "INFRALB_GATEWAY", value_name = "NAMESPACE/NAME")]
    gateway: Option<String>,
    /// A name for its HTTP and TLS traffic there: `shop` or `*` under the owner's domain, or a full name
    #[arg(
        long,
        env = "INFRALB_GATEWAY_HOSTNAMES",
        value_name = "NAME",
        value_delimiter = ',',
        requires = "gateway"
    )]
    gateway_hostnames: Vec<String>,
    /// `keep` refuses an edit that would move the address; `prefer` lets it move [default: keep]
    #[arg(long, env = "INFRALB_ADDRESS_POLICY", value_name = "POLICY", value_parser = |text: &str| text.trim().parse::<AddressPolicy>().map_err(|_| "expected keep or prefer"))]
    address_policy: Option<AddressPolicy>,
    /// An annotation that may change, although it could cost the load balancer its address
    #[arg(long, env = "INFRALB_ALLOW_EDITS", value_name = "KEY", value_delimiter = ',')]
    allow_edits: Vec<String>,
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
fn split_qualified(text: &str) -> (String, String) {
    let (first, second) = text.split_once('/').unwrap_or(("", text));
    (first.trim().to_owned(), second.trim().to_owned())
}

/// Reads `[NAMESPACE/]NAME`.
pub fn secret(text: &str, default_namespace: &str) -> v1::SecretRef {
    let (namespace, name) = split_qualified(text);
    let namespace = if namespace.is_empty() { default_namespace.into() } else { namespace };
    v1::SecretRef { namespace, name }
}

impl TryFrom<Spec> for v1::LoadBalancerSpec {
    type Error = anyhow::Error;

    fn try_from(mut spec: Spec) -> anyhow::Result<Self> {
        for (named, protocol) in spec.app_protocol {
            let is_named =
                |port: &&mut v1::Port| port.name == named || port.port.to_string() == named;
            let mut ports = spec.port.iter_mut().filter(is_named).peekable();
            ports.peek().with_context(|| {
                format!("--app-protocol names the port {}, which no --port has", quote(&named))
            })?;
            for port in ports {
                port.app_protocol.clone_from(&protocol);
            }
        }
        Ok(Self {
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
            gateway: spec.gateway.unwrap_or_default(),
            gateway_hostnames: spec.gateway_hostnames,
            ip_family_policy: spec.ip_family_policy.map_or(0, Into::into),
            client_ip_affinity_seconds: spec.client_ip_affinity_seconds.unwrap_or_default(),
            allocate_node_ports: spec.allocate_node_ports,
            address_policy: spec.address_policy.map_or(0, Into::into),
            allowed_edits: spec.allow_edits.iter().map(|key| key.trim().into()).collect(),
            ..Self::default()
        })
    }
}

impl Common {
    /// Its namespace is empty where it is the owner's.
    pub fn secret(&self) -> Option<v1::SecretRef> {
        self.secret.as_deref().map(|text| secret(text, ""))
    }

    pub fn infra_namespace(&self) -> String {
        self.infra_namespace.clone().unwrap_or_default()
    }

    pub fn owner(&self, namespace: String, default_name: &str) -> v1::Owner {
        let (kind, name) = split_qualified(self.owner.as_deref().unwrap_or(default_name));
        // As with kubectl, the kinds that infralb knows may be typed in any case.
        let mut known = ADAPTERS.iter().map(|adapter| adapter.kind.name).chain([TENANT_OWNER]);
        let known = known.find(|known| known.eq_ignore_ascii_case(&kind));
        v1::Owner { kind: known.map_or(kind, Into::into), namespace, name }
    }
}

impl List {
    pub async fn request(&self) -> anyhow::Result<v1::ListLoadBalancersRequest> {
        let common = &self.common;
        let namespace = common.connection.namespace().await?;
        Ok(v1::ListLoadBalancersRequest {
            kubeconfig_secret: common.secret.as_deref().map(|text| secret(text, &namespace)),
            owner: Some(
                common.owner(if self.all_namespaces { String::new() } else { namespace }, ""),
            ),
            namespace: common.infra_namespace(),
            page_size: 500,
            ..Default::default()
        })
    }
}
