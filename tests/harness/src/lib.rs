//! The world and the lab that Postern's tests run in.
