use std::process::ExitCode;

fn main() -> ExitCode {
    match dbweir::cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dbweir: {error:#}");
            ExitCode::FAILURE
        }
    }
}
