//! Small CRDs of the project's own, or upstream's from the folder in `INFRALB_TEST_CRDS`.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::{Kube, documents, path};

const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

/// The CRDs of one release of one project.
pub struct Release {
    /// Such as `capk-v0.11.1`.
    pub name: String,
    /// Their manifests.
    pub crds: Vec<Value>,
}

/// A CRD that keeps any spec, and the part of a status that `status` describes.
pub fn small(group: &str, kind: &str, versions: &[&str], status: &Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": anything(), "status": status}}});
    let versions = versions.iter().enumerate().map(|(index, version)| {
        json!({"name": version, "served": true, "storage": index == 0, "subresources": {"status": {}}, "schema": schema})
    });
    json!({
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions.collect::<Vec<_>>()},
    })
}

/// A schema that accepts any object.
pub fn anything() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// KubeVirt's `VirtualMachineInstance`, for an infra cluster.
pub fn vmi() -> Value {
    let mut crd = small("kubevirt.io", "VirtualMachineInstance", &["v1"], &anything());
    crd["spec"]["names"]["shortNames"] = json!(["vmi"]);
    crd
}

/// Gateway API's `Gateway`, then its `TLSRoute` in only `route_version`, then its `ListenerSet` and `HTTPRoute`.
pub fn gateway_api(route_version: &str) -> Vec<Value> {
    [("Gateway", "v1"), ("TLSRoute", route_version), ("ListenerSet", "v1"), ("HTTPRoute", "v1")]
        .map(|(kind, version)| small("gateway.networking.k8s.io", kind, &[version], &anything()))
        .into()
}

/// The releases of `capi`, `capk`, `gateway-api` or `virtink`, the usual one first.
pub fn releases(project: &str) -> Vec<Release> {
    let Some(folder) = std::env::var_os("INFRALB_TEST_CRDS") else { return own(project) };
    let entries = |folder: PathBuf| {
        let listed = fs::read_dir(&folder)
            .unwrap_or_else(|error| panic!("INFRALB_TEST_CRDS: {}: {error}", folder.display()));
        listed.map(|entry| entry.expect("an entry").path())
    };
    let read = |release: PathBuf| {
        let name =
            release.file_name()?.to_str().filter(|name| name.starts_with(project))?.to_owned();
        Some(Release {
            name,
            crds: entries(release)
                .flat_map(|file| documents(&fs::read_to_string(file).expect("a CRD")))
                .collect(),
        })
    };
    let mut releases: Vec<_> = entries(folder.into()).filter_map(read).collect();
    assert!(!releases.is_empty(), "INFRALB_TEST_CRDS has no release of {project}");
    // The one with the most kinds, then the one with the most versions of them.
    releases.sort_by_key(|release| {
        std::cmp::Reverse((
            release.crds.len(),
            release.crds[0]["spec"]["versions"].as_array().map(Vec::len),
        ))
    });
    releases
}

fn own(project: &str) -> Vec<Release> {
    let release = |name: &str, crds| Release { name: name.into(), crds };
    let (text, ready) = (json!({"type": "string"}), json!({"type": "boolean"}));
    let core = |versions: &[&str]| {
        ["Cluster", "Machine"]
            .map(|kind| small("cluster.x-k8s.io", kind, versions, &anything()))
            .into()
    };
    match project {
        "capi" => vec![
            release("both versions", core(&["v1beta2", "v1beta1"])),
            release("v1beta1 only", core(&["v1beta1"])),
        ],
        "gateway-api" => vec![release("v1", gateway_api("v1"))],
        "capk" => {
            let fields = json!({"type": text, "status": text, "reason": text, "message": text, "lastTransitionTime": text});
            let conditions =
                json!({"type": "array", "items": {"type": "object", "properties": fields}});
            let pruning =
                json!({"type": "object", "properties": {"ready": ready, "conditions": conditions}});
            let kinds = ["KubevirtCluster", "KubevirtMachine", "KubevirtClusterTemplate"];
            vec![
                release(
                    "whole status",
                    kinds
                        .map(|kind| small(INFRASTRUCTURE, kind, &["v1alpha1"], &anything()))
                        .into(),
                ),
                release(
                    "pruned status",
                    vec![small(INFRASTRUCTURE, "KubevirtCluster", &["v1alpha1"], &pruning)],
                ),
            ]
        }
        _ => vec![release(
            "ready only",
            vec![small(
                INFRASTRUCTURE,
                "VirtinkCluster",
                &["v1beta1"],
                &json!({"type": "object", "properties": {"ready": ready}}),
            )],
        )],
    }
}

/// Installs the usual release of each project.
pub async fn install_usual(kube: &Kube) {
    for project in ["capi", "capk", "virtink"] {
        install(kube, &releases(project)[0].crds).await;
    }
}

/// Returns once they are served.
pub async fn install(kube: &Kube, crds: &[Value]) {
    // Kubernetes takes a CRD under k8s.io only with this.
    let annotations = json!({"api-approved.kubernetes.io": "unapproved, for tests"});
    for crd in crds {
        kube.post(
            &path("customresourcedefinitions", "", ""),
            json!({"metadata": {"name": crd["metadata"]["name"], "annotations": annotations}, "spec": crd["spec"]}),
        )
        .await;
    }
    for spec in crds.iter().map(|crd| &crd["spec"]) {
        let stored = spec["versions"]
            .as_array()
            .and_then(|versions| versions.iter().find(|version| version["storage"] == true))
            .expect("a version");
        let [group, version, plural] = [&spec["group"], &stored["name"], &spec["names"]["plural"]]
            .map(|part| part.as_str().expect("text"));
        crate::eventually(async || kube.text(&format!("/apis/{group}/{version}/{plural}")).await)
            .await;
    }
}

/// Returns once they are gone, with their objects.
pub async fn uninstall(kube: &Kube, crds: &[Value]) {
    for crd in crds {
        let path = path(
            "customresourcedefinitions",
            "",
            crd["metadata"]["name"].as_str().expect("a name"),
        );
        kube.delete(&path).await;
        kube.vanishes(&path).await;
    }
}
