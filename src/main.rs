//! The `infralb` command.

/// A fleet is mostly small strings, which the system's allocator pads to 32 bytes.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    infralb::main()
}
