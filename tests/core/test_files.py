import uuid

import fsspec
import pytest

from lightning_nanguard.core import files


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*"])
@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_path_is_never_taken_for_a_pattern(protocol, name, tmp_path):
    root = f"{protocol}://{tmp_path}/{uuid.uuid4().hex}"
    files.write(f"{root}/run1/folder/a", "neighbour")
    with files.whole(f"{root}/{name}/folder") as partial:
        files.write(f"{partial}/a", "mine")
    filesystem, inner = fsspec.url_to_fs(root)
    assert set(filesystem.find(inner)) == {f"{inner}/{each}/folder/a" for each in ("run1", name)}
    assert files.read(f"{root}/{name}/folder/a", 100) == b"mine"
    files.remove(f"{root}/{name}/folder")
    assert filesystem.find(inner) == [f"{inner}/run1/folder/a"]


def test_two_writers_of_one_file_do_not_get_in_each_others_way(tmp_path):
    with files.whole(path := str(tmp_path / "list")) as partial:
        files.write(partial, "slow")
        files.write(path, "fast")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"list": "slow"}
