//! `infra-account`: a shell script that makes an account on an infra cluster, and the kubeconfig
//! Secret for it in the management cluster. Only the script ever has the token.

use clap::{Args, builder::NonEmptyStringValueParser};

use crate::model::{flag, name::OBJECT_NAME};

const MANIFESTS: [&str; 3] = [
    include_str!("../../deploy/infra/roles/roles.yaml"),
    include_str!("../../deploy/infra/one-namespace/account.yaml"),
    include_str!("../../deploy/infra/capk.yaml"),
];

#[derive(Args)]
pub struct InfraAccount {
    /// The clusters' namespace in the management cluster, which gets the Secret
    #[arg(short, long, env = "INFRALB_NAMESPACE", value_parser = flag::namespace)]
    namespace: String,
    /// The Secret's name, for infraClusterSecretRef
    #[arg(long, env = "INFRALB_SECRET", value_name = "NAME", default_value = "infra", value_parser = secret_name)]
    secret: String,
    /// The VMs' namespace, which is all that the account can reach [default: as --namespace]
    #[arg(long, env = "INFRALB_INFRA_NAMESPACE", value_name = "NAMESPACE", value_parser = flag::namespace)]
    infra_namespace: Option<String>,
    #[command(flatten)]
    admin: Admin,
}

// One is required, so that the account does not land in the management cluster by omission.
#[derive(Args)]
#[group(required = true)]
struct Admin {
    /// An administrator's kubeconfig for the infra cluster
    #[arg(long, env = "INFRALB_INFRA_KUBECONFIG", value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    infra_kubeconfig: Option<String>,
    /// The infra cluster's context, in that kubeconfig or in your usual one
    #[arg(long, env = "INFRALB_INFRA_CONTEXT", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    infra_context: Option<String>,
}

fn secret_name(text: &str) -> Result<String, String> {
    let is_valid = (OBJECT_NAME.holds)(text);
    is_valid.then(|| text.to_owned()).ok_or_else(|| format!("expected {}", OBJECT_NAME.expected))
}

impl InfraAccount {
    /// The names are valid Kubernetes names, so only the administrator's flags need quoting.
    pub fn script(&self) -> String {
        let Self { namespace, secret, infra_namespace, admin } = self;
        let infra_namespace = infra_namespace.as_ref().unwrap_or(namespace);
        let flags =
            [("--kubeconfig", &admin.infra_kubeconfig), ("--context", &admin.infra_context)];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag, value.as_deref()?]));
        let admin = shell_words::join(flags.flatten());
        let manifests = MANIFESTS.join("---\n");
        format!(
            r#"#!/bin/sh
set -eu
infra() {{ kubectl {admin} --namespace {infra_namespace} "$@"; }}
management() {{ kubectl --namespace {namespace} "$@"; }}

found=$(infra get namespace {infra_namespace} --ignore-not-found -o name)
[ -n "$found" ] || infra create namespace {infra_namespace}
infra apply -f - <<'EOF'
{manifests}EOF

found=$(management get namespace {namespace} --ignore-not-found -o name)
[ -n "$found" ] || management create namespace {namespace}
# Running clusters may depend on what an existing Secret points to.
found=$(management get secret {secret} --ignore-not-found -o name)
if [ -n "$found" ]; then
    echo "Kept the Secret {namespace}/{secret} as it is. For one with this account, give another --secret."
    exit
fi

infra wait secret/infralb-infra-token --for 'jsonpath={{.data.token}}' --timeout 90s
token=$(infra get secret infralb-infra-token -o 'go-template={{{{.data.token | base64decode}}}}')
cluster=$(infra config view --minify --flatten -o 'jsonpath={{.clusters[0].cluster}}')
management create secret generic {secret} --from-file kubeconfig=/dev/stdin <<EOF
apiVersion: v1
kind: Config
current-context: infra
contexts: [{{name: infra, context: {{cluster: infra, user: infralb, namespace: "{infra_namespace}"}}}}]
clusters: [{{name: infra, cluster: $cluster}}]
users: [{{name: infralb, user: {{token: "$token"}}}}]
EOF
"#
        )
    }
}
