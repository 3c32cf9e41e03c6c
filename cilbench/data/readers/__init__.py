"""One module per storage format. Each returns undecoded splits; `layouts` selects the module for a path."""
