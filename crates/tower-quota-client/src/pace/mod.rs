//! The pacing of one origin and credential. Nothing here waits or does I/O: it is told the time,
//! what is sent and what comes back, and says what may go.

mod coverage;
mod gate;
mod policy;
mod quota;
mod slots;
mod state;

pub(crate) use coverage::Route;
pub(crate) use gate::Hold;
pub(crate) use state::{Answered, Flight, Kept, State};
