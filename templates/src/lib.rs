//! Images and Dockerfiles into named versions.

mod build;
mod builtin;
mod cache;
mod catalog;
mod dockerfile;
mod hashing;
mod image;
mod interpreter;
mod launching;
mod log;
mod oci;
mod tags;

pub use build::{Login, Recipe, Source};
pub use builtin::{BASE, CODE_INTERPRETER, prepare_image};
pub use catalog::{Listing, Shape, Templates, no_template};
pub use dockerfile::{Step, StepList};
pub use image::{BaseImage, ImageError};
pub use log::Log;
pub use oci::registry_of;
pub use tags::{
    DEFAULT_TAG, build_id, builtin_named, check_tags, count_builds, split_tag, with_tag,
};
