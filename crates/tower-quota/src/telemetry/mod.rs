//! A limiter's metrics, which cost nothing without the `metrics` feature. Their names are in core's
//! `telemetry.rs`, and the stores declare their own.

#[cfg(not(feature = "metrics"))]
mod disabled;
#[cfg(feature = "metrics")]
mod limiter;
#[cfg(feature = "metrics")]
mod policy;

#[cfg(not(feature = "metrics"))]
pub(crate) use self::disabled::*;
#[cfg(feature = "metrics")]
pub(crate) use self::{limiter::*, policy::*};
