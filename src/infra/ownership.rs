//! Who owns a Service. `management` identifies the owning management cluster, and `placement` is the record
//! that the caller stores. Both are read before a call decides anything.

pub mod management;
pub mod placement;
