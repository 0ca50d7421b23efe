import pytest

from cuco_ray.errors import InputError
from cuco_ray.reading.text import read_text, suggestion

TEXT = "// größe, ±1 µs\nint x;\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"])
def test_every_common_encoding_and_line_end(tmp_path, encoding, newline):
    path = tmp_path / "a file.cu"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, 1024) == TEXT


def test_the_limit_is_exact(tmp_path):
    path = tmp_path / "big.cu"
    path.write_text("x" * 2048)
    assert len(read_text(path, 2048)) == 2048
    path.write_text("x" * 2049)
    with pytest.raises(InputError, match=r"big\.cu: larger than the limit of 2 KiB"):
        read_text(path, 2048)


def test_what_is_not_a_text_file_is_named(tmp_path):
    (tmp_path / "kernel.o").write_bytes(b"\x7fELF\x02\x01\x01\0\0\0\0")
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "kernel.o", 1024)
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path, 1024)
    with pytest.raises(InputError, match=r"no such file. Did you mean '.*/kernel\.o'"):
        read_text(tmp_path / "kernal.o", 1024)


def test_a_suggestion_is_the_near_name_or_the_choices():
    assert suggestion("ISLAND", ["islands", "seed"]) == "Did you mean 'islands'?"
    assert suggestion("xyz", ["islands", "seed"]) == "Choose from islands, seed."


def test_pasted_spaces_become_plain_ones(tmp_path):
    (tmp_path / "kernel.cu").write_text("\xa0\xa0int\u202fx\u200b;\n")
    assert read_text(tmp_path / "kernel.cu", 1024) == "  int x;\n"
