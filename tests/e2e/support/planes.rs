//! The control planes that the tests share.

mod spare;

use std::sync::LazyLock;

use testbed::{ControlPlane, Kube, Setup, crds};

pub use self::spare::Spare;

pub const NODE_IP: &str = "192.0.2.200";

pub static MANAGEMENT: LazyLock<ControlPlane> =
    LazyLock::new(|| shared(Setup::default(), async |kube| crds::install_usual(&kube).await));
pub static INFRA: LazyLock<ControlPlane> = LazyLock::new(|| {
    shared(Setup { controllers: true, ..Setup::default() }, async |kube| {
        crds::install(&kube, &[crds::vmi()]).await;
        kube.node("host", &[("InternalIP", NODE_IP), ("InternalIP", "2001:db8::200")]).await;
    })
});

/// A further management or infra cluster. It runs no controllers, and lets a Service's name start
/// with a digit.
pub static SECOND: LazyLock<ControlPlane> = LazyLock::new(|| {
    let flags = vec!["--feature-gates=RelaxedServiceNameValidation=true".into()];
    shared(Setup { flags, ..Setup::default() }, async |kube| {
        crds::install_usual(&kube).await;
        crds::install(&kube, &[crds::vmi()]).await;
    })
});

/// Held by each test that keeps a core busy. Several at once make the API servers miss deadlines.
pub static HEAVY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// On a thread of its own, since it outlives the runtime of the test that needs it first.
pub fn shared(setup: Setup, prepare: impl AsyncFnOnce(Kube) + Send + 'static) -> ControlPlane {
    let start = async move || {
        let plane = ControlPlane::start(Setup { audit: true, ..setup }).await;
        prepare(plane.kube()).await;
        plane
    };
    std::thread::spawn(move || tokio::runtime::Runtime::new().unwrap().block_on(start()))
        .join()
        .unwrap()
}
