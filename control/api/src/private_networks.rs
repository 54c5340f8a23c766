//! Private networks, which exist for as long as they have members.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Query;
use postern_netpolicy::peer_host;
use postern_sandboxes::Settings;

use crate::wire::OfOwner;
use crate::{Caller, Reply, Route, Scope, Shared, wire};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/networks", Scope::Read, list)
            .about("List private networks and their members")
            .query::<OfOwner>()
            .reply::<Vec<wire::PrivateNetwork>>(200),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    asked: Query<OfOwner>,
) -> Reply<Json<Vec<wire::PrivateNetwork>>> {
    let mut networks = BTreeMap::<_, Vec<_>>::new();
    for sandbox in api.sandboxes_of(&caller, &caller.owners(asked.owner.as_deref())?) {
        for name in sandbox.networks() {
            let host = peer_host(sandbox.name.as_deref().unwrap_or(&sandbox.id));
            networks
                .entry((sandbox.owner.clone(), name))
                .or_default()
                .push(wire::Member {
                    sandbox: sandbox.id.to_string(),
                    name: sandbox.name.clone(),
                    host: host.map(|it| it.to_string()),
                    phase: sandbox.state().as_str().into(),
                });
        }
    }
    let describe = |((owner, name), members)| wire::PrivateNetwork {
        name,
        owner,
        members,
    };
    Ok(Json(networks.into_iter().map(describe).collect()))
}

/// What is not given stays as it is.
pub(crate) fn join(
    caller: &Caller,
    request: &wire::CreateSandbox,
    settings: &mut Settings,
) -> Reply<()> {
    let Some(networks) = &request.networks else {
        return Ok(());
    };
    // A member reaches the others' ports, which otherwise takes their tokens.
    if !networks.is_subset(&settings.networks) {
        caller.require(Scope::Exec, "joining a network")?;
    }
    settings.networks.clone_from(networks);
    Ok(())
}
