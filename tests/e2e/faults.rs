//! Random work under random faults: nothing may leak, be stolen or change its address.
//!
//! `INFRALB_TEST_SEED` varies it. `INFRALB_TEST_STEPS` is the number of operations for each fault,
//! and `INFRALB_TEST_ROUNDS` says how often each fault comes.

mod callers;
mod plain;
mod rig;
mod rival;
mod settled;
mod user;
mod web;

use std::time::Instant;

use fastrand::Rng;
use futures::future::join_all;
use testbed::eventually;

use self::{
    callers::Program,
    plain::PlainCaller,
    rig::{FAULTS, Rig},
    rival::Rival,
    user::User,
    web::WebCaller,
};
use crate::support::lab::HEAVY;

const OBJECTS: usize = 200;
/// The first few names are taken by Services that are not the objects'.
const TAKEN: usize = 10;
/// How many operations are under way at once.
const USERS: usize = 8;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

async fn operate(users: &mut [User], others: (&Rival, &PlainCaller, &WebCaller), count: usize) {
    join_all(users.iter_mut().map(|user| user.operate(others, count.div_ceil(USERS)))).await;
}

async fn run(program: Program) {
    let seed = setting("INFRALB_TEST_SEED", 6443);
    let rounds = setting("INFRALB_TEST_ROUNDS", 1);
    let steps = setting("INFRALB_TEST_STEPS", 150);
    let mut rng = Rng::with_seed(seed as u64);
    let mut rig = Rig::start(program).await;
    let taken = settled::take_names(&rig.lab).await;
    let rival = Rival::new(&rig.lab, &rig.abroad);
    let plain = PlainCaller::new(&rig.lab);
    let web = WebCaller::new([&rig.lab, &rig.abroad]);
    let mut users =
        join_all((0..USERS).map(|index| User::new([&rig.lab, &rig.abroad], index, rng.fork())))
            .await;

    let started = Instant::now();
    for _ in 0..rounds {
        let mut faults = FAULTS;
        rng.shuffle(&mut faults);
        for fault in faults {
            let during = rng.usize(steps / 10..=steps / 2);
            rig.has_callers().await;
            operate(&mut users, (&rival, &plain, &web), steps - during).await;
            rig.inject(fault).await;
            operate(&mut users, (&rival, &plain, &web), during).await;
            rig.heal(fault).await;
            println!("{:.0?}: {fault:?} is over", started.elapsed());
        }
    }

    let healed = Instant::now();
    let (plain_calls, kept) = plain.finish(&rig.lab).await;
    let (web_calls, clashes) = web.finish().await;
    let left = eventually(async || {
        rig.has_callers().await;
        settled::check([&rig.lab, &rig.abroad], &taken).await
    })
    .await;
    let settling = healed.elapsed();
    join_all(users.iter_mut().map(User::check_all)).await;
    let (calls, refused) = rival.finish().await;
    let total = |count: fn(&User) -> usize| users.iter().map(count).sum::<usize>();
    let (writes, endpoints) = (total(|user| user.writes), total(|user| user.endpoints));
    let (copies, moves) = (total(|user| user.copies), total(|user| user.moves));
    println!(
        "seed {seed}: {} operations ({writes} writes to objects, with {copies} copies and {moves} moves; \
         {calls} calls by rivals; {plain_calls} plain calls; {web_calls} on web names) under {} faults; {endpoints} endpoints followed, \
         {refused} thefts, {clashes} names and {kept} changes of address refused, {left} objects settled in {settling:.0?}",
        writes + calls + plain_calls + web_calls,
        rounds * FAULTS.len(),
    );
    assert!(left > TAKEN && endpoints >= left - TAKEN);
    assert!([refused, kept, clashes, copies, moves].iter().all(|count| *count > 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_controller_survives_faults() {
    let _turn = HEAVY.lock().await;
    Box::pin(run(Program::Controller)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Go"]
async fn the_go_package_survives_faults() {
    Box::pin(run(Program::Go)).await;
}
