//! Traffic reaches the VMs: EndpointSlices, and real packets.

mod packets;
mod slices;
mod vms;
