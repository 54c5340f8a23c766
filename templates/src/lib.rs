//! Images into named versions.

mod catalog;
mod image;

pub use catalog::{BASE, Templates};
pub use image::{BaseImage, ImageError};
