//! infralb beside other projects' real controllers. See `docs/real-controllers.md`.

mod metallb;
