"""From a name, file or class to a strategy and its identity."""
