//! Clocks, counters and the table's rows.

use std::{
    collections::{BTreeMap, HashSet},
    fmt, fs,
    sync::LazyLock,
    time::{Duration, Instant},
};

use futures::{AsyncBufReadExt, StreamExt, stream::LocalBoxStream};
use serde_json::json;
use testbed::{Daemon, Kube, fixtures::text};

/// The machine's speed drifts, so infralb and its baseline take turns this often.
static ROUNDS: LazyLock<usize> = LazyLock::new(|| {
    std::env::var("INFRALB_TEST_ROUNDS").map_or(3, |rounds| rounds.parse().expect("a number"))
});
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
        self.0.len() >= *ROUNDS
    }
}

/// Three cells: the two median times, and the median of the rounds' ratios with their range.
impl fmt::Display for Rounds {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (ours, bare) = self.0.iter().copied().unzip();
        let ratios = self.0.iter().map(|(ours, bare)| ours.div_duration_f64(*bare)).collect();
        write!(out, "{:.1?} | {:.1?} | {}", median(ours), median(bare), spread(ratios))
    }
}

/// The median of `ratios`, and their range.
pub fn spread(mut ratios: Vec<f64>) -> String {
    ratios.sort_by(f64::total_cmp);
    let [least, middle, most] = [0, ratios.len() / 2, ratios.len() - 1].map(|index| ratios[index]);
    format!("{middle:.2}× ({least:.2}–{most:.2})")
}

/// For samples that took turns. Each fifth of them is a round.
pub fn row(measure: &str, ours: &[Duration], bare: &[Duration]) {
    let [ours, bare] =
        [ours, bare].map(|times| times.chunks(times.len() / 5).map(|round| median(round.to_vec())));
    println!("| {measure} | {} |", Rounds(ours.zip(bare).collect()));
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

/// How many watches the API server has open, by its own metrics.
pub async fn open_watches(kube: &Kube) -> i64 {
    let metrics = kube.text("/metrics").await.expect("metrics");
    let watches = metrics.lines().filter(|line| {
        line.starts_with("apiserver_longrunning_requests{") && line.contains(r#"verb="WATCH""#)
    });
    watches.filter_map(|line| line.rsplit(' ').next()?.parse::<i64>().ok()).sum()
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

/// The same, for those that write.
pub fn writes(mut requests: Vec<String>) -> String {
    requests.retain(|request| {
        !["get ", "list ", "watch "].iter().any(|read| request.starts_with(read))
    });
    tally(requests)
}

/// A bare watch, which parses no event that it passes over.
pub struct Watch {
    kube: Kube,
    path: String,
    events: Events,
    /// The last event, from which the watch goes on if the API server ends it.
    last: String,
}

type Events = LocalBoxStream<'static, std::io::Result<String>>;

async fn events_after(kube: &Kube, path: &str, event: &str) -> Events {
    let event = serde_json::from_str(event).expect("JSON");
    let version = text(&event, "/object/metadata/resourceVersion");
    let url = format!("{path}?watch=true&timeoutSeconds=3600&resourceVersion={version}");
    let request = http::Request::get(url).body(Vec::new()).expect("a path");
    kube.0.request_stream(request).await.expect("a watch").lines().boxed_local()
}

impl Watch {
    /// Follows the list at `path` from now on.
    pub async fn open(kube: &Kube, path: &str) -> Self {
        let last = json!({"object": kube.get(&format!("{path}?limit=1")).await}).to_string();
        let events = events_after(kube, path, &last).await;
        Self { kube: kube.clone(), path: path.into(), events, last }
    }

    /// The next event that has all of `words`.
    pub async fn sees(&mut self, words: &[&str]) -> String {
        loop {
            let next = tokio::time::timeout(Duration::from_mins(1), self.events.next()).await;
            // An API server ends a watch whose reader falls behind.
            let Some(event) = next.expect("an event within a minute") else {
                self.events = events_after(&self.kube, &self.path, &self.last).await;
                continue;
            };
            self.last = event.expect("text");
            assert!(!self.last.starts_with(r#"{"type":"ERROR""#), "{}", self.last);
            if words.iter().all(|words| self.last.contains(words)) {
                return self.last.clone();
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
