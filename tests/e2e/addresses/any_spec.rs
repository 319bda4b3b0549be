//! Edits to any field of a spec, with shared addresses, gateway moves and deleted Services between them.
//! `INFRALB_TEST_SEED` and `INFRALB_TEST_ROUNDS` vary them.

use fastrand::Rng;
use infralb::v1;
use serde_json::{Value, json};
use testbed::{eventually, fixtures::text, path};

use super::{random::setting, scene::*, sharing::KEY, site::Site};
use crate::{
    gateway::{answer, create_gateway, program},
    support::lab::*,
};

const BY_HAND: &str = "198.51.100.0/24";
const REFUSALS: [&str; 4] = ["WOULD_DISRUPT", "INVALID_FIELD", "IMMUTABLE_FIELD", "INFRA_REJECTED"];

/// A load balancer whose caller follows the recipe.
struct Member {
    name: &'static str,
    /// The last one that was accepted.
    spec: v1::LoadBalancerSpec,
    placement: String,
    endpoint: String,
    /// `None` from when it is behind a gateway until it has another.
    ip: Option<String>,
    ranges: Value,
}

struct Work {
    scene: Scene,
    rng: Rng,
    is_programmed: bool,
}

impl Work {
    fn edit(&mut self, member: &Member) -> v1::LoadBalancerSpec {
        let Self { scene, rng, .. } = self;
        let mut spec = member.spec.clone();
        let ip = member.ip.clone().filter(|_| rng.bool()).unwrap_or_else(|| scene.ip(rng.u8(1..9)));
        let pool = scene.pool(rng.choice(["main", "other"]).unwrap());
        let keys = [
            (POOL, &*pool),
            (KEY, "k"),
            (KEY, "j"),
            ("metallb.io/loadBalancerIPs", &ip),
            ("loadbalancer.example.net/a", "b"),
            ("example.net/a", "b"),
        ];
        let (key, value) = rng.choice(keys).unwrap();
        let is_set = rng.u8(..3) > 0;
        let text = |value: &str| if is_set { value.to_owned() } else { String::new() };
        match rng.u8(..if spec.advertise_host.is_empty() { 16 } else { 24 }) {
            0 => spec.r#type = rng.i32(0..=3),
            1 => spec.ports[0].port = rng.choice([6443, 443]).unwrap(),
            2 => spec
                .ports
                .splice(1.., is_set.then(|| port(rng.choice([80, 6443, 7443, 9345]).unwrap())))
                .for_each(drop),
            3 => spec.selector = [("app".into(), rng.choice(["a", "b"]).unwrap().into())].into(),
            4 => {
                spec.labels = [("tier".into(), rng.choice(["gold", "tin"]).unwrap().into())].into();
            }
            5 | 6 if is_set => drop(spec.annotations.insert(key.into(), value.into())),
            5 | 6 => drop(spec.annotations.remove(key)),
            7 => spec.load_balancer_class = text("example.net/other"),
            8 => spec.load_balancer_ip = text(&ip),
            9 => {
                spec.source_ranges =
                    Vec::from_iter(is_set.then(|| format!("203.0.113.{}/32", rng.u8(..))));
            }
            10 | 11 => spec.external_traffic_policy = rng.i32(0..=2),
            12 => {
                (spec.ip_families, spec.ip_family_policy) =
                    (rng.choice([vec![], vec![1], vec![1, 2], vec![2]]).unwrap(), rng.i32(0..=3));
            }
            13 => (spec.client_ip_affinity, spec.allocate_node_ports) = (is_set, Some(rng.bool())),
            14 => {
                spec.vm_backends =
                    is_set.then(|| v1::VmBackends { all: true, ..Default::default() });
            }
            15 => spec.ports[0].app_protocol = text("https"),
            16 => spec.advertise_host = text(&format!("other.{}.k8s.example.net", scene.lab.ns)),
            _ => {
                let gateway =
                    text(&format!("{}/{}", scene.lab.ns, rng.choice(["main", "next"]).unwrap()));
                let v1::LoadBalancerSpec { ports, selector, advertise_host, .. } = spec;
                spec = v1::LoadBalancerSpec {
                    ports,
                    selector,
                    advertise_host,
                    gateway,
                    ..Default::default()
                };
            }
        }
        spec
    }

    /// Calls with `spec` until the Service has a way in, and checks it. Returns whether it was refused.
    async fn settle(&self, member: &mut Member, spec: &v1::LoadBalancerSpec) -> bool {
        let lab = &self.scene.lab;
        let (is_refused, service) = eventually(async || {
            let reply = lab
                .ensure_placed(member.name, &mut member.placement, |request| {
                    request.spec = Some(spec.clone());
                })
                .await;
            let refusal = reply.as_ref().err().map(reason);
            assert!(
                refusal.as_ref().is_none_or(|reason| REFUSALS.contains(&&**reason)),
                "{reply:?}"
            );
            let routes = lab.infra.list(&path("tlsroutes", lab.ns, "")).await;
            for route in routes.iter().filter(|route| {
                route["status"]["parents"][0]["conditions"][0]["observedGeneration"]
                    != route["metadata"]["generation"]
            }) {
                answer(&lab.infra, route, "Accepted").await;
            }
            self.scene.provider_catches_up().await;
            let service = lab.infra.get(&lab.service(member.name)).await;
            let binding = text(&service, "/metadata/annotations/infralb.io~1gateway");
            let is_routed = binding.contains("Behind") && !routes.is_empty();
            let is_moving =
                binding.contains("Leaving") || (binding.contains("Entering") && self.is_programmed);
            let has_ip = member
                .ip
                .as_ref()
                .map_or(!ingress(&service).is_empty(), |ip| ingress(&service).contains(&&**ip));
            let is_stored = member.ip.is_some()
                || is_routed
                || member.placement.contains(ingress(&service).first().unwrap_or(&"?"));
            if ((is_routed || has_ip) && is_stored && (!is_moving || refusal.is_some()))
                || (service.is_null() && refusal.is_some())
            {
                return Ok((refusal.is_some(), service));
            }
            Err(format!("{reply:?} {service}"))
        })
        .await;
        // A request that the API does not take is refused before it is looked at.
        if service.is_null() {
            let last = member.spec.clone();
            assert!(*spec != last && !Box::pin(self.settle(member, &last)).await);
            return true;
        }
        self.check(member, &service, (!is_refused).then_some(spec)).await;
        is_refused
    }

    async fn check(
        &self,
        member: &mut Member,
        service: &Value,
        accepted: Option<&v1::LoadBalancerSpec>,
    ) {
        let is_routed = service["spec"]["type"] == "ClusterIP";
        let is_applied = is_routed || accepted.is_some_and(|spec| spec.gateway.is_empty());
        if is_routed {
            assert!(
                member.ip.take().is_none() || self.is_programmed,
                "it moved behind a Gateway that does not work"
            );
            member.ranges = service["spec"]["loadBalancerSourceRanges"].clone();
        } else {
            member.ip.get_or_insert_with(|| ingress(service)[0].into());
        }
        if let Some(spec) = accepted.filter(|_| is_applied) {
            if spec.source_ranges != member.spec.source_ranges {
                member.ranges =
                    json!(Some(&spec.source_ranges).filter(|ranges| !ranges.is_empty()));
            }
            member.spec = spec.clone();
        }
        assert_eq!(service["spec"]["loadBalancerSourceRanges"], member.ranges, "{service}");
        let balancer = self.scene.lab.get(member.name, false).await.unwrap();
        let first = balancer.addresses.iter().filter_map(|address| address.endpoint.as_ref());
        let has_endpoint = first
            .map(|at| format!("{}:{}", at.host, at.port))
            .any(|at| member.endpoint.is_empty() || at == member.endpoint);
        assert!(has_endpoint, "{} is not among {:?}", member.endpoint, balancer.addresses);
        if member.endpoint.is_empty() {
            member.endpoint = endpoint(&balancer);
        }
    }

    async fn start(
        &self,
        name: &'static str,
        edit: impl FnOnce(&mut v1::LoadBalancerSpec),
    ) -> Member {
        let mut spec = self.scene.lab.request(name).spec.unwrap();
        edit(&mut spec);
        let mut member = Member {
            name,
            spec: spec.clone(),
            placement: String::new(),
            endpoint: String::new(),
            ip: None,
            ranges: Value::Null,
        };
        assert!(!self.settle(&mut member, &spec).await);
        member
    }
}

pub async fn random_specs_keep_the_endpoint(site: Site) {
    let seed = setting("INFRALB_TEST_SEED", 6443);
    let scene = Scene::new(site, "any-spec").await;
    scene.add_ipv6().await;
    for name in ["main", "next"] {
        create_gateway(&scene.lab.infra, scene.lab.ns, name).await;
    }
    let lowest = scene.occupy(scene.lab.ns, "lowest", &scene.ip(1)).await;
    let mut work = Work { scene, rng: Rng::with_seed(seed), is_programmed: true };
    let shares = |number| {
        move |spec: &mut v1::LoadBalancerSpec| {
            (spec.annotations, spec.ports) =
                ([(KEY.into(), "k".into())].into(), vec![port(number)]);
        }
    };
    let mut members = [
        work.start("one", shares(6443)).await,
        work.start("two", shares(7443)).await,
        work.start("named", |spec| spec.advertise_host = "api.any-spec.k8s.example.net".into())
            .await,
    ];
    assert_eq!(members[0].ip, members[1].ip);
    let infra = work.scene.lab.infra.clone();
    members[1].ranges = json!([BY_HAND]);
    infra
        .patch(
            &work.scene.lab.service("two"),
            json!({"spec": {"loadBalancerSourceRanges": [BY_HAND]}}),
        )
        .await;
    let spec = members[1].spec.clone();
    testbed::until("the ranges are remembered", async || {
        !work.settle(&mut members[1], &spec).await && members[1].placement.contains(BY_HAND)
    })
    .await;
    work.scene.free(&lowest).await;

    let mut counts = [0; 2];
    for _ in 0..setting("INFRALB_TEST_ROUNDS", 1) * 80 {
        let member = &mut members[work.rng.usize(..3)];
        let spec = work.edit(member);
        if member.name == "named" {
            work.is_programmed = work.rng.u8(..3) > 0;
            for name in ["main", "next"] {
                program(
                    &infra,
                    work.scene.lab.ns,
                    name,
                    if work.is_programmed { "Programmed" } else { "AddressNotAssigned" },
                )
                .await;
            }
            work.scene.provider_catches_up().await;
        }
        let is_deleted = work.rng.u8(..4) == 0;
        println!("{}: deleted {is_deleted}, {spec:?}", member.name);
        if is_deleted {
            work.scene.free(&work.scene.lab.service(member.name)).await;
        }
        counts[usize::from(work.settle(member, &spec).await)] += 1;
    }
    println!("seed {seed}: {} edits accepted, {} refused", counts[0], counts[1]);
    assert!(counts.iter().all(|count| *count >= 10));
}
