//! Images and Dockerfiles into named versions.

mod build;
mod builtin;
mod cache;
mod cached_steps;
mod catalog;
mod dockerfile;
mod hashing;
mod image;
mod interpreter;
mod launching;
mod log;
mod metered;
mod oci;
mod shape;
mod tags;
mod variants;

pub use build::{Begun, DEFAULT_BUILD_TIMEOUT, Login, MAX_BUILD_TIMEOUT, Recipe, Source};
pub use builtin::{BASE, CODE_INTERPRETER, prepare_image};
pub use cache::CacheListing;
pub use catalog::{Claim, Listing, Templates, no_template};
pub use dockerfile::{Step, StepList};
pub use image::{BaseImage, ImageError};
pub use launching::Prepared;
pub use log::Log;
pub use oci::registry_of;
pub use shape::Shape;
pub use tags::{
    DEFAULT_TAG, build_id, builtin_named, check_tags, count_builds, split_tag, with_tag,
};
pub use variants::BootSize;
