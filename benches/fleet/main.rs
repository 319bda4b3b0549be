//! Measures infralb beside the bare API server: `cargo bench [-- PART…]`.
//!
//! The parts are `calls`, `addresses`, `neighbours`, `tenants`, `capk`, and the names in [`fleets::FLEETS`].

mod addresses;
mod caller;
mod calls;
mod capk;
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
    let known: Vec<_> = ["calls", "addresses", "neighbours", "tenants", "capk"]
        .into_iter()
        .chain(fleets::FLEETS.map(|fleet| fleet.name))
        .collect();
    assert!(parts.iter().all(|part| known.contains(&part.as_str())), "the parts are {known:?}");
    let wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| part == name);

    println!("| Measure | infralb | Baseline | Ratio |\n| --- | --- | --- | --- |");
    if wanted("calls") {
        calls::run().await;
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
    if wanted("tenants") {
        println!("\n{}", tenants::HEADER);
        for size in tenants::SIZES {
            Box::pin(size.run()).await;
        }
    }
    // It is last, because it leaves this thread in a network namespace.
    if parts.is_empty() && std::env::var_os("INFRALB_TEST_REAL").is_none() {
        println!("\nNOT RUN: capk, because INFRALB_TEST_REAL is not set");
    } else if wanted("capk") {
        Box::pin(capk::run()).await;
    }
}
