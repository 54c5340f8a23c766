//! `postern networks`.

use anyhow::Result;
use postern_api::wire;

use super::client::Client;
use super::output::{self, or_dash};
use super::owners::ListOptions;

pub async fn list(options: ListOptions) -> Result<()> {
    let path = options.owners.added_to("/networks");
    let networks: Vec<wire::PrivateNetwork> = Client::from_environment()?.get(&path).await?;
    if options.format.json {
        return output::print_json(&networks);
    }
    let members = networks
        .iter()
        .flat_map(|network| network.members.iter().map(move |it| (network, it)));
    let header = ["NETWORK", "OWNER", "HOST", "SANDBOX", "STATE"];
    output::print_table(header, members.collect(), |(network, member)| {
        [
            network.name.clone(),
            network.owner.clone(),
            or_dash(member.host.as_ref()),
            member.sandbox.clone(),
            member.phase.clone(),
        ]
    })
}
