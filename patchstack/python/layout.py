"""Where a tree keeps its Python code, and under which names that is imported."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from patchstack.git.objects import parents


@dataclass(frozen=True)
class Layout:
    """`roots` are the folders that hold the patched packages. `modules` has each patched file by its import name."""

    roots: list[str] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)


def root_of(path: str, tree: Collection[str]) -> tuple[str, bool]:
    """The folder from which a file is imported, and whether the file lies in a package."""
    packages = [folder for folder in parents(path) if f"{folder}/__init__.py" in tree and folder != "src"]
    return (packages[-1] if packages else path).rpartition("/")[0], bool(packages)


def of(tree: Collection[str], patched: Iterable[str]) -> Layout:
    layout = Layout()
    for path in sorted(path for path in patched if path.endswith(".py") and path in tree):
        root, in_package = root_of(path, tree)
        name = path.removeprefix(f"{root}/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        layout.modules[name] = path
        if in_package and root not in layout.roots:
            layout.roots.append(root)
    return layout
