//! Images into named versions.
