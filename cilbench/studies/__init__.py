"""Work outside a suite: layer probes, architecture search, and cloning between trained models."""
