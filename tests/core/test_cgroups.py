"""The memory that bounds the default KV cache, under mock cgroup filesystems."""

import psutil
import pytest
import torch

from usd.core import cgroups, platform
from usd.core.platform import get_total_memory

HOST_BYTES = psutil.virtual_memory().total
V1_UNLIMITED = 9223372036854771712
V1, V2 = "memory.limit_in_bytes", "memory.max"
CASES = {
    "v2 with a cgroup namespace": ("0::/", "/", {f"v2/{V2}": 4096}, 4096),
    "v2 without a limit": ("0::/", "/", {f"v2/{V2}": "max"}, HOST_BYTES),
    "v2 with a lower limit on the parent": (
        "0::/pod/app",
        "/",
        {f"v2/pod/app/{V2}": 8192, f"v2/pod/{V2}": 4096, f"v2/other/{V2}": 1},
        4096,
    ),
    "v2 with only the parent limited": (
        "0::/pod/app",
        "/",
        {f"v2/pod/app/{V2}": "max", f"v2/pod/{V2}": 4096},
        4096,
    ),
    "v1 with its subtree mounted": ("4:memory:/docker/a", "/docker/a", {f"v1/{V1}": 4096}, 4096),
    "v1 without a limit": ("4:memory:/", "/", {f"v1/{V1}": V1_UNLIMITED}, HOST_BYTES),
    "v1 beside v2": (
        "5:cpu:/other\n4:blkio,memory:/job\n0::/",
        "/",
        {f"v1/{V1}": V1_UNLIMITED, f"v1/job/{V1}": 4096, f"v1/other/{V1}": 1},
        4096,
    ),
    "a limit above the host's memory": ("0::/", "/", {f"v2/{V2}": 2 * HOST_BYTES}, HOST_BYTES),
}


@pytest.mark.parametrize(("membership", "root", "limits", "expected"), CASES.values(), ids=CASES)
def test_total_memory_is_the_lowest_limit(
    membership, root, limits, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path)
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"21 20 0:30 {root} {tmp_path}/v1 rw shared:9 - cgroup cgroup rw,memory\n"
        f"22 20 0:31 {root} {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
    )
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert get_total_memory(torch.device("cpu")) == expected


def test_total_memory_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path / "absent")
    assert get_total_memory(torch.device("cpu")) == HOST_BYTES


def test_available_memory_stays_within_the_limit(monkeypatch):
    limit = psutil.Process().memory_info().rss + (64 << 20)
    monkeypatch.setattr(platform, "read_memory_limit", lambda: limit)
    assert 0 < platform.get_available_host_memory() < 128 << 20
