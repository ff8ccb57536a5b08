import pytest

import flax_embed as fe
from flax_embed._base.storage import LOCK, refuse_other_files


def test_an_output_folder_may_hold_only_our_files_unless_it_is_marked_as_ours(tmp_path):
    refuse_other_files(tmp_path / "new")
    for name in (LOCK, "notes.txt", "run.toml"):
        (tmp_path / name).touch()
    refuse_other_files(tmp_path, own=["notes.txt", "run.toml"])
    refuse_other_files(tmp_path, unless=["run.toml"])
    with pytest.raises(fe.InputError, match=r"holds other files, such as run\.toml"):
        refuse_other_files(tmp_path, own=["notes.txt"], unless=["config.json"])
