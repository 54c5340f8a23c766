//! Images into named versions.

mod image;

pub use image::{BaseImage, ImageError};
