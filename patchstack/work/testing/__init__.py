"""Running the patches' tests, and judging what they prove."""
