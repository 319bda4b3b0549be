//! A cluster's VMs, as its Nodes need to know them.

use std::net::IpAddr;

use super::{Finding, Labels, Target};

#[derive(Debug)]
pub struct WatchInstances {
    /// Its name is not used.
    pub target: Target,
    pub selector: Labels,
    /// `None` for the pod network.
    pub interface: Option<String>,
}

#[derive(Debug, Hash)]
pub struct Instances {
    pub instances: Vec<Instance>,
    pub finding: Option<Finding>,
}

#[derive(Debug, Hash)]
pub struct Instance {
    pub name: String,
    pub hostname: String,
    pub is_stopped: bool,
    pub addresses: Vec<IpAddr>,
    pub other_addresses: Vec<IpAddr>,
    pub type_name: String,
    pub zone: String,
    pub region: String,
}
