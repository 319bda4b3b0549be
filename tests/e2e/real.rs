//! infralb beside other projects' real controllers. See `docs/real-controllers.md`.

mod hand_back;
mod life;
mod objects;
mod pools;
mod rig;
mod takeover;
