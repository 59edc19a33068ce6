//! The layer and the memory store, one behaviour to a file.

mod axum_positions;
mod checks;
mod client_address;
mod concurrency;
mod connections;
mod contract;
mod costs;
mod grpc;
mod identities;
mod leaks;
mod leaky_bucket;
mod lockouts;
mod manual;
mod matching;
mod memory;
mod nesting;
mod plans;
mod policy_errors;
mod policy_formats;
mod promises;
mod races;
mod rates;
mod reload;
mod shadow;
mod soak;
mod telemetry;
