//! Measures infralb beside the bare API server: `cargo bench [-- PART…]`.
//!
//! The parts are `calls`, `addresses`, `neighbours`, `tenant-web`, `capk`, `cloud-provider`, and the names in
//! [`fleets::FLEETS`] and [`tenants::SIZES`].

mod addresses;
mod caller;
mod calls;
mod capk;
mod cloud_provider;
mod fleets;
mod gateway;
mod measure;
mod neighbours;
mod rig;
mod tenants;
mod view;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    // Five hundred tenants' proxies need more descriptors than a shell usually allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("the hard limit");
    let parts: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let known: Vec<_> =
        ["calls", "addresses", "neighbours", "tenant-web", "capk", "cloud-provider"]
            .into_iter()
            .chain(fleets::FLEETS.map(|fleet| fleet.name))
            .chain(tenants::SIZES.map(|size| size.name))
            .collect();
    assert!(parts.iter().all(|part| known.contains(&part.as_str())), "the parts are {known:?}");
    let wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| part == name);

    println!("| Measure | infralb | Baseline | Ratio |\n| --- | --- | --- | --- |");
    if wanted("calls") {
        Box::pin(calls::run()).await;
    }
    if wanted("addresses") {
        addresses::run().await;
    }
    if wanted("neighbours") {
        Box::pin(neighbours::run()).await;
    }
    println!("\n{}", fleets::HEADER);
    for fleet in fleets::FLEETS.into_iter().filter(|fleet| wanted(fleet.name)) {
        Box::pin(fleet.run()).await;
    }
    println!("\n{}", tenants::HEADER);
    for size in tenants::SIZES.into_iter().filter(|size| wanted(size.name)) {
        Box::pin(size.run()).await;
    }
    if wanted("tenant-web") {
        println!("\n{}", tenants::WEB_HEADER);
        for size in tenants::WEB_SIZES {
            Box::pin(size.run_web()).await;
        }
    }
    // These are last, because they leave this thread in a network namespace.
    if parts.is_empty() && std::env::var_os("INFRALB_TEST_REAL").is_none() {
        return println!(
            "\nNOT RUN: capk and cloud-provider, because INFRALB_TEST_REAL is not set"
        );
    }
    if wanted("cloud-provider") {
        Box::pin(cloud_provider::run()).await;
    }
    if wanted("capk") {
        Box::pin(capk::run()).await;
    }
}
