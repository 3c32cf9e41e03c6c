"""The command line: argument parsing and printing over `cilbench.api`."""
