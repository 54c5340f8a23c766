//! Images and Dockerfiles into named versions.

mod build;
mod builtin;
mod cache;
mod catalog;
mod dockerfile;
mod hashing;
mod image;
mod launching;
mod log;
mod oci;

pub use build::{Login, Recipe, Source};
pub use builtin::BASE;
pub use catalog::{Listing, Shape, Templates};
pub use image::{BaseImage, ImageError};
pub use log::Log;
