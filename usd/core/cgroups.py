"""The memory limit that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC_SELF = Path("/proc/self")
_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}  # By filesystem type.


def read_memory_limit() -> int | None:
    """Return the lowest limit in bytes of this cgroup (v1 or v2) and its visible ancestors."""
    limits = []
    with suppress(OSError, ValueError):  # There are no cgroups, or /proc has another format.
        for path in _list_limit_files():
            with suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limits.append(int(path.read_text()))
    return min(limits, default=None)


def _list_limit_files() -> Iterator[Path]:
    cgroups = {}
    for line in (PROC_SELF / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (PROC_SELF / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        filesystem_type = filesystem.partition(" ")[0]
        if cgroup := cgroups.get(filesystem_type):
            # A container may have only its own subtree mounted, which starts at `root`.
            root, mount_point = mount.split()[3:5]
            for ancestor in (cgroup, *cgroup.parents):
                if ancestor.is_relative_to(root):
                    directory = Path(mount_point, ancestor.relative_to(root))
                    yield directory / _LIMIT_FILES[filesystem_type]
