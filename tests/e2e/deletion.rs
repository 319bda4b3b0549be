//! What a deletion removes, and what it spares.

mod calls;
mod leftovers;
