mod cluster;
mod fixtures;
mod moving;
mod rows;
mod server;
