//! Which proxy a kubeconfig's requests go through, as kubectl chooses it.

use hyper_util::client::proxy::matcher::Matcher;
use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};

/// `NO_PROXY` exempts a server from the environment's proxy, and not from the kubeconfig's own.
pub async fn config(file: Kubeconfig, context: Option<&str>) -> Result<Config, KubeconfigError> {
    let current = context.or(file.current_context.as_deref());
    let chosen = file.contexts.iter().find(|named| Some(named.name.as_str()) == current);
    let name = chosen.and_then(|named| Some(&named.context.as_ref()?.cluster));
    let cluster = file.clusters.iter().find(|named| Some(&named.name) == name);
    let own = cluster.and_then(|named| named.cluster.as_ref()?.proxy_url.as_ref());
    let has_own = own.is_some_and(|url| !url.is_empty());

    let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
    let mut config = Config::from_custom_kubeconfig(file, &options).await?;
    let mut lists = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|key| std::env::var(key).ok());
    if !has_own
        && lists
            .find(|list| !list.is_empty())
            .is_some_and(|list| is_exempt(&list, &config.cluster_url))
    {
        config.proxy_url = None;
    }
    Ok(config)
}

fn is_exempt(no_proxy: &str, server: &http::Uri) -> bool {
    // Go also takes an entry with a port, with a leading `*.`, and `*` for an IP.
    let port = format!(":{}", server.port_u16().unwrap_or(443));
    let entries = no_proxy.split(',').map(str::trim).map(|entry| {
        let host = entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']);
        host.strip_prefix("*.").unwrap_or(host)
    });
    let entries: Vec<_> = entries.filter(|entry| !entry.is_empty()).collect();
    let matcher = Matcher::builder().all("http://proxy").no(entries.join(",")).build();
    entries.contains(&"*") || matcher.intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (list, server, expected) in [
            (",127.0.0.1", "https://127.0.0.1:6443", true),
            (",", "https://127.0.0.1:6443", false),
            (" 10.0.0.0/8 ,", "https://10.1.2.3", true),
            ("*", "https://10.1.2.3", true),
            ("api.example.net:6443", "https://api.example.net:6443", true),
            ("api.example.net:443", "https://api.example.net:6443", false),
            ("*.example.net", "https://api.example.net", true),
            ("ample.net", "https://api.example.net", false),
            ("[2001:db8::1]:6443", "https://[2001:db8::1]:6443", true),
        ] {
            assert_eq!(is_exempt(list, &server.parse().unwrap()), expected, "{list} {server}");
        }
    }
}
