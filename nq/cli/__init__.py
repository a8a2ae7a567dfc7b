"""The `nq` command: argument parsing, one module per subcommand, and terminal output."""
