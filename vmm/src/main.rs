fn main() -> std::process::ExitCode {
    pmcvm::main()
}
