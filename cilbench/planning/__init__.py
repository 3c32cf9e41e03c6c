"""From a suite to run specifications."""
