//! `postern key`, `limit`, `usage` and `audit`.

use anyhow::Result;
use http::Method;
use postern_api::wire::{self, Scope, Statement};
use serde_json::{Value, json};

use super::client::{Client, encode};
use super::output::{self, Format, or_dash};
use super::owners::{ListOptions, Owners};
use crate::units;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make, list and delete API keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// Show caps, use and budget
    Usage(ListOptions),
    /// Change an owner's caps, budget or prices; `none` lifts a limit
    Limit(Box<Limit>),
    /// Show who did what, oldest first
    Audit {
        /// Only what this owner's keys did
        #[arg(long)]
        owner: Option<String>,
        /// Only the last N
        #[arg(short = 'n', long, value_name = "N", default_value_t = 1000)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it; it is never shown again
    Create(NewKey),
    /// List keys
    Ls(Format),
    /// Delete a key by its id; it stops working at once
    Rm { id: String },
}

#[derive(clap::Args)]
pub struct NewKey {
    /// read, create, exec, policy, secrets, approve or admin; repeatable
    #[arg(long, required = true, num_args = 1.., value_delimiter = ',', value_parser = scope)]
    scope: Vec<Scope>,
    /// Whose sandboxes, templates and secrets it sees [default: yours]
    #[arg(long)]
    owner: Option<String>,
    /// Bind it to this stored policy or preset, which it can only narrow
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// Limit it to this sandbox, whoever owns that; repeatable
    #[arg(long, value_name = "SB")]
    sandbox: Vec<String>,
    /// It expires after this long
    #[arg(long, value_name = "DUR", value_parser = units::seconds)]
    ttl: Option<u32>,
    /// A label for `key ls`
    #[arg(long)]
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct Limit {
    owner: String,
    /// Sandboxes in any state
    #[arg(long, value_name = "N", value_parser = count)]
    sandboxes: Option<Value>,
    /// Running VMs
    #[arg(long, value_name = "N", value_parser = count)]
    running: Option<Value>,
    /// CPUs of the running VMs together
    #[arg(long, value_name = "N", value_parser = count)]
    cpus: Option<Value>,
    /// Memory of the running VMs together
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| size(text, 0))]
    memory: Option<Value>,
    /// The sandboxes' versions together
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| size(text, 20))]
    stored: Option<Value>,
    #[arg(long, value_name = "N", value_parser = count)]
    templates: Option<Value>,
    /// The credits that are left; at zero, sandboxes freeze
    #[arg(long, value_name = "CREDITS", value_parser = credits)]
    budget: Option<Value>,
    /// For a CPU second [default: 1]
    #[arg(long, value_name = "CREDITS", value_parser = credits)]
    cpu_price: Option<Value>,
    /// For a GiB of running memory for a second [default: 0.25]
    #[arg(long, value_name = "CREDITS", value_parser = credits)]
    memory_price: Option<Value>,
    /// For a frozen GiB for an hour [default: 1]
    #[arg(long, value_name = "CREDITS", value_parser = credits)]
    stored_price: Option<Value>,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        match self {
            Command::Key(command) => command.run(&client).await,
            Command::Usage(ListOptions { owners, format }) => usage(&client, owners, format).await,
            Command::Limit(limit) => limit.run(&client).await,
            Command::Audit {
                owner,
                limit,
                format,
            } => {
                let owner = owner.unwrap_or_default();
                let path = format!("/audit?limit={limit}&owner={}", encode(&owner));
                list_actions(client.get(&path).await?, format)
            }
        }
    }
}

impl KeyCommand {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            KeyCommand::Create(key) => key.create(client).await,
            KeyCommand::Ls(format) => list_keys(client.get("/keys").await?, format),
            KeyCommand::Rm { id } => client
                .delete(&format!("/keys/{}", encode(&id)))
                .await
                .map(drop),
        }
    }
}

impl NewKey {
    async fn create(self, client: &Client) -> Result<()> {
        let asked = wire::NewKey {
            scopes: self.scope,
            owner: self.owner,
            name: self.name,
            ttl: self.ttl,
            sandboxes: Some(self.sandbox).filter(|granted| !granted.is_empty()),
            policy: self.policy,
        };
        let made: wire::MadeKey = client.post("/keys", &asked).await?.json()?;
        let wire::Key { id, owner, .. } = made.details;
        eprintln!("Made {id} for {owner}. It is shown only now.");
        output::print(made.key)
    }
}

impl Limit {
    async fn run(self, client: &Client) -> Result<()> {
        let mut changes = json!({"caps": {}, "prices": {}});
        for (group, field, value) in [
            ("caps", "sandboxes", self.sandboxes),
            ("caps", "running", self.running),
            ("caps", "cpuCount", self.cpus),
            ("caps", "memoryMB", self.memory),
            ("caps", "storedBytes", self.stored),
            ("caps", "templates", self.templates),
            ("prices", "cpuSecond", self.cpu_price),
            ("prices", "memoryGibSecond", self.memory_price),
            ("prices", "storedGibHour", self.stored_price),
        ] {
            if let Some(value) = value {
                changes[group][field] = value;
            }
        }
        if let Some(budget) = self.budget {
            changes["budget"] = budget;
        }
        let path = format!("/owners/{}/limits", encode(&self.owner));
        let changed = client.submit(Method::PATCH, &path, &changes).await?;
        print_usage(vec![changed.json()?])
    }
}

async fn usage(client: &Client, owners: Owners, format: Format) -> Result<()> {
    let mut statements: Vec<Statement> = if owners.all || owners.owner.is_some() {
        client.get("/owners").await?
    } else {
        vec![client.get("/limits").await?]
    };
    if let Some(owner) = &owners.owner {
        statements.retain(|statement| statement.owner == *owner);
        anyhow::ensure!(
            !statements.is_empty(),
            "{owner:?} has no key, limit or sandbox; `postern usage --all` lists the owners"
        );
    }
    if !format.json {
        print_usage(statements)
    } else if owners.all {
        output::print_json(&statements)
    } else {
        output::print_json(&statements[0])
    }
}

fn print_usage(statements: Vec<Statement>) -> Result<()> {
    let of = |used: u64, cap: Option<u64>, show: fn(u64) -> String| {
        cap.map_or(show(used), |cap| format!("{}/{}", show(used), show(cap)))
    };
    let number = |count: u64| count.to_string();
    let memory = |mib: u64| units::show_bytes(mib.saturating_mul(1 << 20));
    let row = |it: Statement| {
        let Statement { caps, current, .. } = it;
        [
            it.owner,
            of(current.sandboxes, caps.sandboxes, number),
            of(current.running, caps.running, number),
            of(current.cpu_count, caps.cpu_count, number),
            of(current.memory_mib, caps.memory_mib, memory),
            of(current.stored_bytes, caps.stored_bytes, units::show_bytes),
            of(current.templates, caps.templates, number),
            format!("{:.1}", it.usage.cpu_seconds),
            format!("{:.1}", it.usage.memory_gib_seconds),
            format!("{:.3}", it.usage.stored_gib_hours),
            or_dash(it.budget.map(|left| format!("{left:.1}"))),
        ]
    };
    let header = [
        "OWNER",
        "SANDBOXES",
        "RUNNING",
        "CPUS",
        "MEMORY",
        "STORED",
        "TEMPLATES",
        "CPU-S",
        "MEMORY-GIB-S",
        "STORED-GIB-H",
        "BUDGET",
    ];
    output::print_table(header, statements, row)
}

fn list_keys(keys: Vec<wire::Key>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&keys);
    }
    let row = |key: wire::Key| {
        if key.damaged {
            return [&key.id, "(damaged)", "?", "-", "?", "?", "?"].map(str::to_owned);
        }
        [
            key.id,
            or_dash(key.name),
            key.owner,
            Vec::from_iter(key.scopes.iter().map(Scope::to_string)).join(","),
            or_dash(key.policy),
            or_dash(key.sandboxes.map(|granted| granted.join(","))),
            key.expires_at.map_or("never".into(), output::time),
        ]
    };
    let header = [
        "ID",
        "NAME",
        "OWNER",
        "SCOPES",
        "POLICY",
        "SANDBOXES",
        "EXPIRES",
    ];
    output::print_table(header, keys, row)
}

fn list_actions(actions: Vec<wire::Action>, format: Format) -> Result<()> {
    if format.json {
        return output::print_json(&actions);
    }
    let row = |action: wire::Action| {
        let detail = action.detail.map(|detail| detail.to_string());
        [
            output::time(action.time),
            action.key,
            action.owner,
            action.status.to_string(),
            action.action,
            detail.unwrap_or_default(),
        ]
    };
    let header = ["TIME", "KEY", "OWNER", "STATUS", "ACTION", "DETAIL"];
    output::print_table(header, actions, row)
}

fn scope(text: &str) -> Result<Scope, String> {
    serde_json::from_value(json!(text))
        .map_err(|_| "choose from read, create, exec, policy, secrets, approve and admin".into())
}

fn count(text: &str) -> Result<Value, &'static str> {
    match text.parse::<u64>() {
        Ok(count) => Ok(count.into()),
        Err(_) if text == "none" => Ok(Value::Null),
        Err(_) => Err("give a whole number, or none"),
    }
}

fn size(text: &str, shift: u32) -> Result<Value, String> {
    if text == "none" {
        return Ok(Value::Null);
    }
    Ok(json!(u64::from(units::mebibytes(text)?) << shift))
}

fn credits(text: &str) -> Result<Value, &'static str> {
    match text.parse::<f64>() {
        Ok(amount) if amount.is_finite() && amount >= 0.0 => Ok(amount.into()),
        _ if text == "none" => Ok(Value::Null),
        _ => Err("give a number of zero or more, or none"),
    }
}
