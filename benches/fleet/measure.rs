//! Clocks, counters and the table's rows.

use std::{
    collections::{BTreeMap, HashSet},
    fmt, fs,
    time::{Duration, Instant},
};

use futures::{AsyncBufReadExt, StreamExt, stream::LocalBoxStream};
use testbed::{Daemon, Kube, fixtures::text};

/// The machine's speed drifts, so infralb and its baseline take turns this often.
const ROUNDS: usize = 3;
/// How long a settled fleet is watched for requests.
pub const QUIET: Duration = Duration::from_secs(30);

pub async fn timed(work: impl Future) -> Duration {
    let started = Instant::now();
    work.await;
    started.elapsed()
}

/// Runs `work` for each index, 16 at once.
pub async fn each(indexes: std::ops::Range<usize>, work: impl AsyncFn(usize)) {
    futures::stream::iter(indexes).for_each_concurrent(16, |index| work(index)).await;
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// infralb's time and its baseline's, in each round.
#[derive(Default)]
pub struct Rounds(Vec<(Duration, Duration)>);

impl Rounds {
    pub fn push(&mut self, ours: Duration, bare: Duration) {
        self.0.push((ours, bare));
    }

    pub fn is_complete(&self) -> bool {
        self.0.len() == ROUNDS
    }
}

/// Three cells: the two median times, and the median of the rounds' ratios with their range.
impl fmt::Display for Rounds {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (ours, bare) = self.0.iter().copied().unzip();
        let mut ratios: Vec<_> =
            self.0.iter().map(|(ours, bare)| ours.div_duration_f64(*bare)).collect();
        ratios.sort_by(f64::total_cmp);
        let [least, middle, most] =
            [0, ratios.len() / 2, ratios.len() - 1].map(|index| ratios[index]);
        write!(
            out,
            "{:.1?} | {:.1?} | {middle:.2}× ({least:.2}–{most:.2})",
            median(ours),
            median(bare)
        )
    }
}

pub fn row(measure: &str, ours: Duration, bare: Duration) {
    println!("| {measure} | {ours:.2?} | {bare:.2?} | {:.2}× |", ours.div_duration_f64(bare));
}

/// The resident memory of all of `daemons` in MiB: `VmRSS` is now, `VmHWM` is each one's peak.
pub fn memory<'a>(daemons: impl IntoIterator<Item = &'a Daemon>, field: &str) -> u64 {
    let kib = |daemon: &Daemon| -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.id())).ok()?;
        status.split(field).nth(1)?.split_whitespace().nth(1)?.parse().ok()
    };
    daemons.into_iter().map(|daemon| kib(daemon).expect("it runs")).sum::<u64>().div_ceil(1024)
}

pub fn descriptors(daemon: &Daemon) -> usize {
    fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).expect("it runs").count()
}

/// The seconds of CPU time that `daemons` have used.
pub fn cpu_seconds(daemons: &[Daemon]) -> f64 {
    let ticks = |daemon: &Daemon| -> u32 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", daemon.process.id()));
        let stat = stat.expect("it runs");
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u32>().expect("ticks")).sum()
    };
    f64::from(daemons.iter().map(ticks).sum::<u32>()) / 100.0
}

/// The connections that `daemon` has open to `port`.
pub fn connections(daemon: &Daemon, port: u16) -> usize {
    let files = fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).expect("it runs");
    let sockets: Vec<_> = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()).collect();
    let table = fs::read_to_string("/proc/net/tcp").expect("Linux");
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[2].ends_with(&format!(":{port:04X}")))
        .filter(|row| sockets.contains(&format!("socket:[{}]", row[9]).into()))
        .count()
}

/// How often each request occurs, in words.
pub fn tally(requests: impl IntoIterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for request in requests {
        *counts.entry(request).or_default() += 1;
    }
    let counts: Vec<_> =
        counts.iter().map(|(request, count)| format!("{count} {request}")).collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}

/// A bare watch, which parses no event that it passes over.
pub struct Watch(LocalBoxStream<'static, std::io::Result<String>>);

impl Watch {
    /// Follows the list at `path` from now on.
    pub async fn open(kube: &Kube, path: &str) -> Self {
        let list = kube.get(&format!("{path}?limit=1")).await;
        let version = text(&list, "/metadata/resourceVersion");
        let url = format!("{path}?watch=true&timeoutSeconds=3600&resourceVersion={version}");
        let request = http::Request::get(url).body(Vec::new()).expect("a path");
        Self(kube.0.request_stream(request).await.expect("a watch").lines().boxed_local())
    }

    /// The next event that has all of `words`.
    pub async fn sees(&mut self, words: &[&str]) -> String {
        loop {
            let next = tokio::time::timeout(Duration::from_mins(1), self.0.next()).await;
            let event = next.ok().flatten().expect("an event within a minute").expect("text");
            if words.iter().all(|words| event.contains(words)) {
                return event;
            }
        }
    }

    /// Returns once `count` different objects have had an event with all of `words`.
    pub async fn sees_objects(&mut self, count: usize, words: &[&str]) {
        let mut seen = HashSet::new();
        while seen.len() < count {
            let event = serde_json::from_str(&self.sees(words).await).expect("JSON");
            seen.insert(text(&event, "/object/metadata/uid").to_owned());
        }
    }
}
