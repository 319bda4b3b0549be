//! infralb beside other projects' real controllers. See `docs/real-controllers.md`.

mod life;
mod objects;
mod pools;
mod rig;
mod takeover;
