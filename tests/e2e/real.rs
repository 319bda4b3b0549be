//! infralb beside other projects' real controllers. See `docs/real-controllers.md`.

mod cloud_provider;
mod hand_back;
mod install;
mod life;
mod objects;
mod pools;
mod rig;
mod takeover;
