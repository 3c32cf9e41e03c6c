"""A strategy that divides its budget between the backbone, added blocks and exemplars."""
