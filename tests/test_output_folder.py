import pickle

import pytest

from monai_gen import UserError
from monai_gen.utils.output_folder import OutputFolder


def test_own_files_are_replaced_by_a_later_writer(tmp_path):
    OutputFolder(tmp_path).write_bytes("a/b.txt", b"first")
    pickle.loads(pickle.dumps(OutputFolder(tmp_path))).write_bytes("a/b.txt", b"second")
    assert (tmp_path / "a/b.txt").read_bytes() == b"second"


@pytest.mark.parametrize("was_ours", [False, True])
def test_foreign_and_edited_files_are_neither_replaced_nor_removed(tmp_path, was_ours):
    folder = OutputFolder(tmp_path)
    folder.write_bytes("series/ours.dcm", b"ours")
    if was_ours:
        folder.write_bytes("series/mine.dcm", b"ours")
    (mine := tmp_path / "series/mine.dcm").write_bytes(b"mine")
    with pytest.raises(UserError, match="mine.dcm"):
        folder.write_bytes(mine, b"new")
    assert folder.remove("series") == [mine]
    assert mine.read_bytes() == b"mine"


def test_an_edited_report_moves_aside_each_time(tmp_path):
    folder = OutputFolder(tmp_path, keep_aside=True)
    for edit in (b"one", b"two"):
        (tmp_path / "report.html").write_bytes(edit)
        folder.write_bytes("report.html", b"new")
    assert sorted(file.read_bytes() for file in (tmp_path / "superseded/edited").iterdir()) == [b"one", b"two"]


def test_a_line_cut_short_by_a_kill_spoils_no_other(tmp_path):
    OutputFolder(tmp_path).write_bytes("a", b"a")
    with (tmp_path / ".monai_gen/written.jsonl").open("a") as ledger:
        ledger.write('\n["b", "12')
    OutputFolder(tmp_path).write_bytes("c", b"c")
    assert OutputFolder(tmp_path).foreign(["a", "c"]) == []


def test_nothing_is_written_outside(tmp_path):
    with pytest.raises(UserError, match="outside"):
        OutputFolder(tmp_path / "out").write_bytes("../escaped", b"")
    assert not (tmp_path / "escaped").exists()
