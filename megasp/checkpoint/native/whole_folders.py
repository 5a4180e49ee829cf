"""Makes, renames and removes a save's folder so that no kill leaves half of one that counts as a save.

A disk renames a folder at once, so there an unfinished folder has another name. A store cannot, so there it has its
own name from the start, and an empty object beside it, such as `iter_0000123.partial`, says that it does not count
while it lacks its index. The index is the last file to come and the first to go. So a mark that has outlived its
purpose, as in a backup that copies new objects and deletes none, never costs a whole save.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from megasp.files import remove_folder, sync
from megasp.urls import Place, Url, in_parallel

INDEX = "index.json"
PARTIAL = ".partial"


def _mark(folder: Place) -> Place:
    return folder.with_name(folder.name + PARTIAL)


def listed(root: Place) -> list[Place]:
    """List what is named like a save in `root`, but for unfinished ones. A copy to a disk keeps the marks."""
    names = {path.name for path in root.glob("iter_*")}
    return [root / name for name in names if name + PARTIAL not in names or (root / name / INDEX).is_file()]


def remove_unfinished(root: Place) -> None:
    """Remove what killed saves and removals have left in `root`."""
    for path in [root / entry.name for entry in root.glob("iter_*")]:
        if path.suffix == PARTIAL and path.is_file():
            if not (path.with_suffix("") / INDEX).is_file():
                remove_folder(path.with_suffix(""))
            path.unlink()
        elif path.suffix == ".tmp" and path.name.removesuffix(".tmp")[-1].isdecimal():
            with suppress(OSError):
                remove_folder(path)


def staging_folder(folder: Place) -> Place:
    """Return the place in which the files of `folder` are written."""
    return folder.with_suffix(".tmp") if isinstance(folder, Path) else folder


def begin(folder: Place) -> None:
    """Make the staging folder. In a store, the name `folder` must be free by now."""
    if isinstance(folder, Url):
        _mark(folder).write_bytes(b"")
    staging_folder(folder).mkdir(parents=True)


def finish(folder: Place) -> None:
    """Let `folder` count, now that its staging folder is complete."""
    if isinstance(folder, Url):
        _mark(folder).unlink()
    else:
        folder.with_suffix(".tmp").rename(folder)
        sync(folder.parent)


def discard(folder: Place) -> None:
    """Remove a save. It ceases to count first."""
    if isinstance(folder, Url):
        begin(folder)
        (folder / INDEX).unlink()
        remove_folder(folder)
        finish(folder)
    else:
        shutil.rmtree(folder.rename(folder.with_name(f"iter_old_{folder.name[5:]}.tmp")), ignore_errors=True)


def rename(folder: Place, name: str) -> Place:
    """Give `folder` the free `name`, and return its new place. A store copies each object within itself."""
    if isinstance(folder, Path):
        return folder.rename(folder.with_name(name))
    source, target = folder, folder.with_name(name)
    files = set(source.files())
    begin(target)
    for group in (files - {INDEX}, files & {INDEX}):
        in_parallel(lambda file: (source / file).copy(target / file), group)
    finish(target)
    discard(source)
    return target
