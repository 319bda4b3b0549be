//! Kubernetes objects, reduced to the fields that infralb uses: the `service` with infralb's annotations,
//! and the related objects in `observed`.

pub mod observed;
pub mod service;
