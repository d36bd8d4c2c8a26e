//! The `ripprof` command.

fn main() -> std::process::ExitCode {
    ripprof::main()
}
