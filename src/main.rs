//! The `paramesh` command.

fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().map_or_else(|_| "paramesh".into(), Into::into);
    paramesh::cli::main(std::env::args_os(), vec![program]).into()
}
