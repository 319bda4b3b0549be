//! Measures infralb beside the bare API server: `cargo bench [-- PART…]`.
//!
//! The parts are `calls`, `addresses`, `tenants`, and the names in [`fleets::FLEETS`].

mod addresses;
mod caller;
mod calls;
mod fleets;
mod gateway;
mod measure;
mod rig;
mod tenants;
mod view;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let parts: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let known: Vec<_> = ["calls", "addresses", "tenants"]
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
    println!("\n{}", fleets::HEADER);
    for fleet in fleets::FLEETS.into_iter().filter(|fleet| wanted(fleet.name)) {
        Box::pin(fleet.run()).await;
    }
    if wanted("tenants") {
        println!("\n{}", tenants::HEADER);
        for count in [5, 50] {
            Box::pin(tenants::run(count)).await;
        }
    }
}
