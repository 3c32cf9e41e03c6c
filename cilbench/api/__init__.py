"""The Python entry points, on which the command line is built.

Each function imports its dependencies when it is called, so that `cilbench --help` and `cilbench report`
never load torch.
"""
