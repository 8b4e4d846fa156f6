"""The built-in tools, and the modules that implement them."""
