//! Images and Dockerfiles into named versions.

mod announcements;
mod build;
mod builtin;
mod cache;
mod cached_steps;
mod catalog;
mod claim;
mod compression;
mod definition;
mod dockerfile;
mod hashing;
mod image;
mod interpreter;
mod launching;
mod log;
mod metered;
mod oci;
mod recipe;
mod services;
mod shape;
mod stage;
mod tags;
mod uploads;
mod variants;

pub use announcements::{Announcement, Level, LogEntry, Progress, Status};
pub use build::Begun;
pub use builtin::prepare_image;
pub use cache::CacheListing;
pub use catalog::{Listing, Templates, no_template};
pub use claim::Claim;
pub use definition::{
    AGENT, BASE, BootSize, CODE_INTERPRETER, DEFAULT_BUILD_TIMEOUT, MAX_BUILD_TIMEOUT,
    builtin_named,
};
pub use image::initramfs::agent_entries;
pub use image::{BaseImage, ImageError};
pub use launching::Prepared;
pub use log::Log;
pub use oci::registry_of;
pub use recipe::{Login, Recipe, Source, Step, StepList};
pub use services::Services;
pub use shape::Shape;
pub use tags::{build_id, check_tags, count_builds};
pub use uploads::Spooled;
