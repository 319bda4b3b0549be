//! infralb beside other projects' real controllers. See `docs/real-controllers.md`.

mod life;
mod objects;
mod rig;
mod takeover;
