//! Who may call, and which credentials are trusted.

mod access;
mod kubeconfigs;
