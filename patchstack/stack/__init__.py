"""The manifest, series and patch files as values. No git and no network."""
