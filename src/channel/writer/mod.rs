//! The sending end of a channel.
//!
//! Frame n gets room only once frame n - depth is finished and every "all" reader is past it. A
//! slot is used again only when no entry or view refers to it. A reader that dies is dismissed,
//! which wakes the writer. A closed writer keeps its last frames until its readers have drained
//! them or left.
//!
//! Any number of callers' threads send, and fill their slots with no lock held. The service thread
//! admits and dismisses readers.
//!
//! Lock order: the open writers, the needed ones, a writer's state, then the owner's exports, the service's parties
//! or the pool's free lists. The service thread takes the state, so it is never held across a CUDA
//! call or the GIL.

mod pace;
mod slots;
mod detour;
mod template;
mod in_flight;
mod subscriber;
mod state;
mod writer;

pub use writer::{DEFAULT_DEPTH, Loan, Writer};
