//! A user who makes, copies, edits, replaces, moves and deletes some of the objects, and watches their Services.

use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};
use testbed::{
    Kube,
    fixtures::{kubevirt_cluster, text},
    path,
};

use super::{OBJECTS, TAKEN, USERS, plain::PlainCaller, rival::Rival, web::WebCaller};
use crate::support::lab::*;

/// Marks an object that a PUT has robbed of its finalizer.
const REPLACED: &str = "example.net/replaced";

/// No other user writes its objects, so it knows when each one's life starts and ends.
pub struct User {
    ns: &'static str,
    /// The two management clusters.
    homes: [Kube; 2],
    infra: Kube,
    rng: Rng,
    slots: Vec<Slot>,
    /// The writes that the API server accepted.
    pub writes: usize,
    /// The objects that were seen with an endpoint.
    pub endpoints: usize,
    pub copies: usize,
    pub moves: usize,
}

/// One name, with the first of each value that was seen in its present object's life.
struct Slot {
    index: usize,
    /// The management cluster that has it.
    home: usize,
    /// Its Cluster in each.
    clusters: [Value; 2],
    first: Seen,
}

#[derive(Default)]
struct Seen {
    endpoint: String,
    service_uid: String,
    address: String,
    has_moved: bool,
}

impl User {
    pub async fn new(labs: [&Lab; 2], number: usize, rng: Rng) -> Self {
        let lab = labs[0];
        let mut slots = Vec::new();
        for index in (number..OBJECTS).step_by(USERS) {
            let name = format!("c{index}");
            let cluster = async |lab: &Lab| {
                lab.management.cluster(lab.ns, &name, "KubeadmControlPlane").await
            };
            let clusters = [cluster(labs[0]).await, cluster(labs[1]).await];
            slots.push(Slot { index, home: 0, clusters, first: Seen::default() });
        }
        let homes = labs.map(|lab| lab.management.clone());
        let infra = lab.infra.clone();
        Self { ns: lab.ns, homes, infra, rng, slots, writes: 0, endpoints: 0, copies: 0, moves: 0 }
    }

    /// Makes `count` operations. A write that loses a race with the controller is not one.
    pub async fn operate(
        &mut self,
        (rival, plain, web): (&Rival, &PlainCaller, &WebCaller),
        count: usize,
    ) {
        let mut done = 0;
        for _ in 0..count * 10 {
            let slot = self.rng.usize(..self.slots.len());
            let index = self.slots[slot].index;
            match self.rng.u8(..21) {
                0 if index >= TAKEN && !has_secret(index) => {
                    rival.impersonate(index, self.rng.bool());
                }
                0 | 1 => rival.meddle(index, self.rng.bool()),
                2 | 3 => plain.operate(self.rng.fork()),
                4 => web.operate(self.rng.fork()),
                _ if self.write(slot).await => self.writes += 1,
                _ => continue,
            }
            done += 1;
            if done == count {
                return;
            }
        }
        assert_eq!(done, count, "nine writes in ten were refused");
    }

    pub async fn check_all(&mut self) {
        for slot in 0..self.slots.len() {
            self.read_and_check(slot).await;
        }
    }

    async fn write(&mut self, slot: usize) -> bool {
        let object = self.read_and_check(slot).await;
        let metadata = &object["metadata"];
        let is_live = metadata["deletionTimestamp"].is_null();
        // Deleting it before the finalizer is back leaks its Service, whatever a controller does.
        let is_bare = metadata["labels"][REPLACED].is_string() && metadata["finalizers"].is_null();
        let Slot { index, home, first, .. } = &self.slots[slot];
        let is_settled = is_live && available(&object)["reason"] == "Available";
        // After a move, only the placement gives the new management cluster its right.
        let may_replace = is_live && (is_settled || !first.has_moved);
        let may_move = is_settled && has_secret(*index) && metadata["finalizers"].is_array();
        let management = self.homes[*home].clone();
        let mut name = text(&object, "/metadata/name");
        let (method, body) = match self.rng.u8(..10) {
            _ if object.is_null() => {
                name = "";
                (Method::POST, self.new_or_copied(slot).await)
            }
            0..3 if is_live && !is_bare => {
                let seen = json!({"resourceVersion": version(&object)});
                (Method::DELETE, json!({"preconditions": seen}))
            }
            4 | 5 if may_move => {
                let Slot { home, clusters, first, .. } = &mut self.slots[slot];
                *home = 1 - *home;
                first.has_moved = true;
                management
                    .move_to(
                        &path("kubevirtclusters", self.ns, name),
                        &self.homes[*home],
                        &clusters[*home],
                    )
                    .await;
                self.moves += 1;
                return true;
            }
            3 if may_replace => {
                let mut manifest = self.manifest(slot);
                manifest["metadata"]["resourceVersion"] = version(&object).into();
                manifest["metadata"]["labels"] = json!({REPLACED: "true"});
                (Method::PUT, manifest)
            }
            _ => {
                let ports = json!({"infralb.io/extra-ports": self.rng.u16(1..1000).to_string()});
                (Method::PATCH, json!({"metadata": {"annotations": ports}}))
            }
        };
        match management.send(method, &path("kubevirtclusters", self.ns, name), &body).await {
            Ok(_) => true,
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => false,
            Err(error) => panic!("{error}"),
        }
    }

    /// Half of the new objects have the annotations of another.
    async fn new_or_copied(&mut self, slot: usize) -> Value {
        let mut object = self.manifest(slot);
        let other = self.rng.usize(..self.slots.len());
        let original = self.read_and_check(other).await;
        if self.rng.bool() && !original.is_null() {
            object["metadata"]["annotations"] = original["metadata"]["annotations"].clone();
            self.copies += 1;
        }
        object
    }

    /// The object as it is in Git, with the owner that Cluster API gives it.
    fn manifest(&self, slot: usize) -> Value {
        let Slot { index, home, clusters, .. } = &self.slots[slot];
        let mut object = kubevirt_cluster(self.ns, &format!("c{index}"));
        object["metadata"]["ownerReferences"] = json!([clusters[*home]]);
        if !has_secret(*index) {
            object["spec"].as_object_mut().unwrap().remove("infraClusterSecretRef");
        }
        object
    }

    /// While an object lives, its endpoint and its Service's UID and address stay as they were
    /// first seen. Once it is gone, so is its Service.
    async fn read_and_check(&mut self, slot: usize) -> Value {
        let Slot { index, home, first, .. } = &mut self.slots[slot];
        let name = format!("c{index}");
        let object = self.homes[*home].get(&path("kubevirtclusters", self.ns, &name)).await;
        if object.is_null() {
            *first = Seen::default();
        }
        let host = text(&object, "/spec/controlPlaneEndpoint/host");
        // A PUT drops the endpoint for a moment.
        if !host.is_empty() {
            self.endpoints += usize::from(first.endpoint.is_empty());
            assert_stays(&mut first.endpoint, &published(&object), &name);
        }
        if *index < TAKEN || !object["metadata"]["deletionTimestamp"].is_null() {
            return object;
        }
        let service = path("services", self.ns, &format!("{name}-lb"));
        let service = match self.infra.send(Method::GET, &service, &Value::Null).await {
            Ok(service) => service,
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            // The infra cluster is down.
            Err(_) => return object,
        };
        assert!(!object.is_null() || service.is_null(), "{name} is gone, and leaked {service}");
        assert_stays(&mut first.service_uid, text(&service, "/metadata/uid"), &name);
        assert_stays(
            &mut first.address,
            text(&service, "/status/loadBalancer/ingress/0/ip"),
            &name,
        );
        assert!(host.is_empty() || host == first.address, "{name} has {host}, not its Service's");
        object
    }
}

/// The others are on the servers' own cluster, so they cannot move.
fn has_secret(index: usize) -> bool {
    index.is_multiple_of(3)
}

#[track_caller]
fn assert_stays(first: &mut String, now: &str, name: &str) {
    if first.is_empty() {
        now.clone_into(first);
    }
    assert_eq!(first, now, "it changed while {name} lived");
}
