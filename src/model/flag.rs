//! Parsers for the values of flags that several commands share.

use std::{net::SocketAddr, time::Duration};

use super::name::DNS_LABEL;

/// An address to listen on. As in Go programs, `:8080` means every interface.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let full = match text.trim().split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.trim().to_owned(),
    };
    full.parse().map_err(|_| {
        "expected an IP address and a port, such as 127.0.0.1:50051, [::]:50051 or :50051".into()
    })
}

/// A time between two repetitions.
pub fn period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text.trim()).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(10)..=Duration::from_hours(24);
    if !sensible.contains(&period) {
        return Err("expected a time from 10ms to 24h".into());
    }
    Ok(period)
}

pub fn namespace(text: &str) -> Result<String, String> {
    let name = text.trim();
    if !(DNS_LABEL.holds)(name) {
        return Err(format!("expected {}", DNS_LABEL.expected));
    }
    Ok(name.to_owned())
}
