"""What a recorded launch would do over its whole grid. Nothing here imports torch or triton."""
