//! The tenant controller's flags, which say what a tenant may ask for.

use wildmatch::WildMatchPattern;

use super::objects::Service;
use crate::model::KEY_PREFIX;

/// What a tenant may ask for.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tenants")]
pub struct Rules {
    /// Also serve the Services of this loadBalancerClass
    #[arg(long, env = "INFRALB_CLASS")]
    class: Option<String>,
    /// Serve only that class, and leave Services without one to a load balancer in the tenant
    #[arg(long, env = "INFRALB_ONLY_CLASS", requires_if("true", "class"), value_parser = clap::builder::BoolishValueParser::new())]
    only_class: bool,
    /// An annotation that crosses to the infra Service; `*` is a wildcard; may be repeated
    #[arg(long, env = "INFRALB_PASS_ANNOTATION", value_name = "KEY", value_delimiter = ',')]
    pass_annotation: Vec<String>,
    /// Let tenants ask for an address with loadBalancerIP
    #[arg(long, env = "INFRALB_PASS_LOAD_BALANCER_IP", value_parser = clap::builder::BoolishValueParser::new())]
    pub(super) pass_load_balancer_ip: bool,
    /// Load balancers for each tenant cluster
    #[arg(long, env = "INFRALB_MAX_SERVICES", value_name = "COUNT", default_value_t = 100)]
    pub(super) max_services: usize,
    /// How long a new Node may keep the `uninitialized` taint before it is reported
    #[arg(long, env = "INFRALB_NODE_GRACE", value_name = "DURATION", default_value = "2m", value_parser = crate::model::flag::period)]
    pub(super) node_grace: std::time::Duration,
}

impl Rules {
    /// Whether the Service's `loadBalancerClass` is served, regardless of its type.
    pub(super) fn has_class(&self, service: &Service) -> bool {
        match &service.spec.load_balancer_class {
            Some(class) => Some(class) == self.class.as_ref(),
            None => !self.only_class,
        }
    }

    pub(super) fn serves(&self, service: &Service) -> bool {
        service.wants_load_balancer() && self.has_class(service)
    }

    pub(super) fn passes(&self, key: &str) -> bool {
        !key.to_ascii_lowercase().starts_with(KEY_PREFIX)
            && self
                .pass_annotation
                .iter()
                .any(|pattern| WildMatchPattern::<'*', '\0'>::new(pattern.trim()).matches(key))
    }
}
