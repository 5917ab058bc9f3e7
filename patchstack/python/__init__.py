"""All that knows Python upstreams: interpreters, wheels, pip and pytest."""
