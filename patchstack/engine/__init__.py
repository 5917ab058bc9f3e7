"""What a patch changes, what a tree holds of it, and how a stack is replayed on a pin."""
