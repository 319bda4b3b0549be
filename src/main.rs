//! The `infralb` command.

fn main() -> std::process::ExitCode {
    infralb::main()
}
