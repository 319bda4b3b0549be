//! Nothing that is in service is destroyed on a guess.

mod objects;
mod rivals;
mod slices;

use std::sync::LazyLock;

use testbed::{ControlPlane, Setup, crds};

/// Another cluster, fit to be a management or an infra cluster. It runs no controllers, and lets
/// a Service's name start with a digit.
static SECOND: LazyLock<ControlPlane> = LazyLock::new(|| {
    let start = async || {
        let flags = vec!["--feature-gates=RelaxedServiceNameValidation=true".into()];
        let plane = ControlPlane::start(Setup { flags, ..Setup::default() }).await;
        crds::install_usual(&plane.kube()).await;
        crds::install(&plane.kube(), &[crds::vmi()]).await;
        plane
    };
    let thread =
        std::thread::spawn(move || tokio::runtime::Runtime::new().unwrap().block_on(start()));
    thread.join().unwrap()
});
