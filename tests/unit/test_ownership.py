import os

import pytest

from doorstep.hypervisor.ownership import only_root_controls, open_log

OTHER = 1


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "theirs").mkdir()
    os.chown(tmp_path / "theirs", OTHER, OTHER)
    return tmp_path / "theirs"


def test_a_path_is_roots_only_if_every_folder_on_the_way_is(tmp_path, theirs):
    (theirs / "roots").mkdir()
    (tmp_path / "link").symlink_to(theirs / "roots")
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    assert only_root_controls(tmp_path / "not/there/yet")
    assert not any(map(only_root_controls, (theirs, theirs / "roots", tmp_path / "link/new", tmp_path / "open/new")))


def test_a_log_is_opened_through_roots_own_link_and_through_no_other(tmp_path, theirs):
    victim = tmp_path / "victim"
    victim.touch()
    (tmp_path / "own").symlink_to(victim)
    (theirs / "soft").symlink_to(victim)
    (theirs / "hard").hardlink_to(victim)
    (theirs / "folder").symlink_to(tmp_path)
    for path in (tmp_path / "own", theirs / "plain.log"):
        os.close(open_log(path))
    for path in (theirs / "soft", theirs / "hard", theirs / "folder/victim"):
        with pytest.raises(OSError):
            open_log(path)
