//! The client, against the real layer and against scripted servers.

mod budget;
mod credentials;
mod dialects;
mod free_routes;
mod guide;
mod logging;
mod network;
mod pacing;
mod redirects;
mod resending;
mod sockets;
mod stopping;
mod units;
mod unlearning;
mod vendors;
mod whole_quota;
