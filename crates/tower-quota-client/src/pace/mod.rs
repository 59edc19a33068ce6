//! The pacing of one origin and credential. Nothing here waits or does I/O: it is told the time,
//! what is sent and what comes back, and says what may go.

mod arrival;
mod coverage;
mod free;
mod gate;
mod last;
mod mixing;
mod moment;
mod policy;
mod price;
mod quota;
mod refusals;
mod route;
mod slots;
mod split;
mod state;
mod terms;

pub(crate) use arrival::Answered;
pub(crate) use gate::Hold;
pub(crate) use refusals::Backoff;
pub(crate) use route::Route;
pub(crate) use state::{Flight, Kept, State};
