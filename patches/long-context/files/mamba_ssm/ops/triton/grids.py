def fold_grid(grid):
    """Merge axis 1 of a grid into axis 0, the only one that CUDA lets exceed 65535. Programs start in the same order."""
    def folded(META):
        inner, outer, last = grid(META)
        return inner * outer, last

    return folded
