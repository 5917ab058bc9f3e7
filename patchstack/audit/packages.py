"""Names a source file from the folder that holds its package, so that the name is the same wherever that is."""

from pathlib import Path


def package_of(file: Path) -> Path:
    """The outermost package that holds the file, or the file itself. An inner folder may lack an __init__.py."""
    top = file
    for folder in file.parents:
        if (folder / "__init__.py").is_file():
            top = folder
        elif not (folder.name.isidentifier() and (folder.parent / "__init__.py").is_file()):
            break
    return top


def short_path(file: str, module: str = "") -> str:
    """The module's name, where it is known, tells of packages that have no __init__.py at all."""
    path = Path(file)
    depth = module.count(".") + (path.name == "__init__.py")
    top = package_of(path.parents[depth - 1] if 0 < depth < len(path.parents) else path)
    return path.relative_to(top.parent).as_posix()
