//! Why a sandbox's network could not be set up or changed.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("cannot {step}: {cause}{}", remedy(.cause))]
    Setup {
        step: &'static str,
        cause: io::Error,
    },
    #[error("the `nft` program was not found; install the nftables package")]
    NftMissing,
    #[error(
        "nftables refused the sandbox's rules: {0}; the kernel needs nf_tables with tproxy, \
         reject and log support"
    )]
    RulesRefused(String),
    #[error(
        "the sandbox's saved DNS names have format {0}, which this version of Postern cannot \
         read; upgrade Postern"
    )]
    UnknownNamesFormat(u32),
    #[error("the sandbox's network is closed")]
    Closed,
}

/// For `map_err`: names the step that failed.
pub(super) fn cannot(step: &'static str) -> impl FnOnce(io::Error) -> NetworkError {
    move |cause| NetworkError::Setup { step, cause }
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "; run the gateway as root, and a container as privileged"
        }
        _ => "",
    }
}
