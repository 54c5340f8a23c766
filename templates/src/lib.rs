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

pub use build::{Login, Recipe, Source};
pub use builtin::{BASE, CODE_INTERPRETER, prepare_image};
pub use catalog::{Listing, Shape, Templates};
pub use image::{BaseImage, ImageError};
pub use log::Log;
