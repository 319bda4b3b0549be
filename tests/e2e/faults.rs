//! Random work under random faults: nothing may leak, be stolen or change its address.
//!
//! `INFRALB_TEST_SEED` varies it. `INFRALB_TEST_STEPS` is the number of operations for each fault,
//! and `INFRALB_TEST_ROUNDS` says how often each fault comes.

mod callers;
mod rig;
mod rival;
mod settled;
mod user;

use std::time::Instant;

use fastrand::Rng;
use futures::future::join_all;
use testbed::eventually;

use self::{
    callers::Program,
    rig::{FAULTS, Rig},
    rival::Rival,
    user::User,
};

const OBJECTS: usize = 200;
/// The first few names are taken by Services that are not the objects'.
const TAKEN: usize = 10;
/// How many operations are under way at once.
const USERS: usize = 8;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

async fn operate(users: &mut [User], rival: &Rival, count: usize) {
    join_all(users.iter_mut().map(|user| user.operate(rival, count.div_ceil(USERS)))).await;
}

async fn run(program: Program) {
    let seed = setting("INFRALB_TEST_SEED", 6443);
    let rounds = setting("INFRALB_TEST_ROUNDS", 1);
    let steps = setting("INFRALB_TEST_STEPS", 150);
    let mut rng = Rng::with_seed(seed as u64);
    let mut rig = Rig::start(program).await;
    let taken = settled::take_names(&rig.lab).await;
    let rival = Rival::new(&rig.lab);
    let mut users = join_all((0..USERS).map(|index| User::new(&rig.lab, index, rng.fork()))).await;

    let started = Instant::now();
    for _ in 0..rounds {
        let mut faults = FAULTS;
        rng.shuffle(&mut faults);
        for fault in faults {
            let during = rng.usize(steps / 10..=steps / 2);
            rig.callers.leader().await;
            operate(&mut users, &rival, steps - during).await;
            rig.inject(fault).await;
            operate(&mut users, &rival, during).await;
            rig.heal(fault).await;
            println!("{:.0?}: {fault:?} is over", started.elapsed());
        }
    }

    let healed = Instant::now();
    let left = eventually(async || {
        rig.callers.leader().await;
        settled::check(&rig.lab, &taken).await
    })
    .await;
    let settling = healed.elapsed();
    join_all(users.iter_mut().map(User::check_all)).await;
    let (calls, refused) = rival.finish().await;
    let writes: usize = users.iter().map(|user| user.writes).sum();
    let endpoints: usize = users.iter().map(|user| user.endpoints).sum();
    println!(
        "seed {seed}: {} operations ({writes} writes to objects, {calls} calls by a rival) under {} faults; \
         {endpoints} endpoints followed, {refused} thefts refused, {left} objects settled in {settling:.0?}",
        writes + calls,
        rounds * FAULTS.len(),
    );
    assert!(left > TAKEN && endpoints >= left - TAKEN && refused > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_leaks_or_moves_and_everything_settles() {
    run(Program::Controller).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Go"]
async fn a_caller_on_the_go_package_leaks_and_moves_nothing_either() {
    run(Program::Go).await;
}
