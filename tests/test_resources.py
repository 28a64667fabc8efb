import pytest

from vlserve.resources import available_memory, usable_cores

MIB = 1 << 20
V2 = {
    "own": "0::/pod/box\n",
    "pod/cpu.max": "150000 100000",
    "pod/box/cpu.max": "max 100000",
    "pod/memory.max": "max",
    "pod/box/memory.max": str(100 * MIB),
    "pod/box/memory.stat": f"anon {20 * MIB}\nfile {70 * MIB}\nshmem {10 * MIB}\n",
}
# A container often sees its own group at the root, under a name that is the host's.
V1 = {
    "own": "4:cpu,cpuacct:/docker/box\n3:memory:/docker/box\n",
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": str(100 * MIB),
    "memory/memory.stat": f"shmem 0\ntotal_rss {20 * MIB}\ntotal_shmem {10 * MIB}\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_container_limits_cores_and_memory(files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path, tmp_path / "own") == 1
    assert available_memory(tmp_path, tmp_path / "own") == 70 * MIB


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert usable_cores(tmp_path, tmp_path / "none") >= 1
    assert available_memory(tmp_path, tmp_path / "none") > 100 * MIB
