"""One module per method. A class that declares its own `name` is discovered without registration."""
