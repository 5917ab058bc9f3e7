"""Pull requests: laying the stack out as branches, sending them, and following their fate."""
