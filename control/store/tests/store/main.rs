mod cluster;
mod fixtures;
mod moving;
mod reserve;
mod rows;
mod server;
