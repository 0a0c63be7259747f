from pathlib import Path

import pytest

from stgp.batch import _outputs


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("nameless", [True, False])
def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.setattr(_outputs, "_open_nameless", lambda folder: None)
    _outputs.write_text(path := Path(tmp_path, "a[1].html"), "old")
    with pytest.raises(OSError, match="full"), _outputs.atomic(path) as file:
        file.write(b"half")
        raise OSError("The disk is full")
    assert (names_in(tmp_path), path.read_text()) == (["a[1].html"], "old")
    (tmp_path / ".a[1].html.0123456789ab.partial").touch()
    _outputs.remove_partial_files([path])
    assert names_in(tmp_path) == ["a[1].html"]
