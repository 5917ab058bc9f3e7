"""What the doctor.py of both stacks check. This runs in the user's Python, 3.9 or newer, without patchstack."""
