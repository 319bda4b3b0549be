//! Tables, JSON and YAML. Colour is dropped where the output is no terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets::NOTHING};
use prost_reflect::{DescriptorPool, DynamicMessage};
use serde::Serialize;

use crate::{
    api::{DESCRIPTORS, v1},
    model::text::{escaped, plain},
};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const DIM: Style = Style::new().dimmed();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

impl Format {
    /// Prints `message`, whose type in the API is `name`, as the API's JSON or as what `table` gives.
    pub fn print(
        self,
        name: &str,
        message: &impl prost::Message,
        table: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        if self == Self::Table {
            return Ok(print(&table())?);
        }
        let descriptor =
            DescriptorPool::decode(DESCRIPTORS)?.get_message_by_name(&format!("infralb.v1.{name}"));
        let dynamic = DynamicMessage::decode(
            descriptor.expect("the API has it"),
            message.encode_to_vec().as_slice(),
        )?;
        if self == Self::Yaml {
            print("---\n")?;
        }
        self.show(&dynamic, table)
    }

    /// As [`Self::print`], for a value that is not an API message.
    pub fn show(
        self,
        value: &impl Serialize,
        table: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        let text = match self {
            Self::Table => table(),
            Self::Json => escaped(&serde_json::to_string_pretty(value)?) + "\n",
            Self::Yaml => escaped(&serde_saphyr::to_string(value)?),
        };
        Ok(print(&text)?)
    }
}

pub fn print(text: &str) -> io::Result<()> {
    anstream::stdout().write_all(text.as_bytes())
}

pub fn state(balancer: &v1::LoadBalancer) -> &'static str {
    match balancer.state() {
        v1::State::Pending => "Pending",
        v1::State::Ready => "Ready",
        v1::State::Deleting => "Deleting",
        v1::State::Absent => "Absent",
        v1::State::Unspecified => "Unknown",
    }
}

pub fn service_type(balancer: &v1::LoadBalancer) -> &'static str {
    match balancer.r#type() {
        v1::ServiceType::LoadBalancer => "LoadBalancer",
        v1::ServiceType::NodePort => "NodePort",
        v1::ServiceType::ClusterIp => "ClusterIP",
        v1::ServiceType::Unspecified => "<none>",
    }
}

pub fn endpoint(balancer: &v1::LoadBalancer) -> String {
    balancer
        .endpoint
        .as_ref()
        .and_then(v1::Endpoint::to_model)
        .map_or("<none>".into(), |endpoint| plain(&endpoint.to_string()))
}

pub fn columns<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(Vec::from_iter(header));
    for row in rows {
        table.add_row(row.into_iter().map(|cell| plain(&cell)).collect::<Vec<_>>());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt() + "\n"
}

pub fn table(balancers: &[v1::LoadBalancer]) -> String {
    let rows = balancers.iter().map(|balancer| {
        [
            balancer.r#ref.as_ref().map(|target| target.name.clone()).unwrap_or_default(),
            balancer.owner_text(),
            balancer.service_text(),
            if balancer.gateway.is_empty() { service_type(balancer) } else { "Gateway" }.into(),
            state(balancer).into(),
            endpoint(balancer),
            balancer.findings.first().map(|finding| finding.reason.clone()).unwrap_or_default(),
        ]
    });
    columns(["NAME", "OWNER", "SERVICE", "TYPE", "STATE", "ENDPOINT", "CAUSE"], rows)
}

pub fn findings(findings: &[v1::Finding]) -> String {
    let paragraph = |finding: &v1::Finding| {
        format!(
            "\n{WARN}{}{WARN:#}: {}\nRemedy: {}\n",
            plain(&finding.reason),
            plain(&finding.message),
            plain(&finding.remedy)
        )
    };
    findings.iter().map(paragraph).collect()
}

/// One load balancer, with what is wrong with it.
pub fn details(balancer: &v1::LoadBalancer) -> String {
    table(std::slice::from_ref(balancer)) + &findings(&balancer.findings)
}

/// One line of a watch.
pub fn line(balancer: &v1::LoadBalancer) -> String {
    let cause = balancer
        .findings
        .first()
        .map(|finding| plain(&format!("   {}: {}", finding.reason, finding.message)))
        .unwrap_or_default();
    let style = if balancer.state() == v1::State::Ready { GOOD } else { WARN };
    format!(
        "{}   {style}{:8}{style:#}   {}{cause}\n",
        balancer.service_text(),
        state(balancer),
        endpoint(balancer)
    )
}
