"""The `new` and `check` commands for strategy authors."""
