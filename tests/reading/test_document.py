import pytest

from cuco_ray.errors import InputError
from cuco_ray.reading.document import read_document

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
)


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        (tmp_path / "file.yaml").write_text(text)
        return read_document(tmp_path / "file.yaml").data

    return from_text


def test_scalars_stay_as_written(read):
    assert read("n: 010\nno: 1e-5\nempty:\n") == {"n": "010", "no": "1e-5", "empty": None}


def test_aliases_and_merges(read):
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\n")["b"] == {"x": "1", "y": "3"}


@pytest.mark.parametrize(
    "text",
    [
        "a:\n\tb: 1\n",
        "a:\n\xa0\xa0b: 1\n",
        "---\na:\n  b: 1\n---\n",
        "a: {b: 1} # note",
        "a:\t\n  b: 1\t# note\n\t\n",
        "```yaml\na:\n  b:\t1\t\n```\n",
    ],
)
def test_pasted_forms(read, text):
    assert read(text) == {"a": {"b": "1"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "more than 20,000 values"),
        (MERGE_BOMB, "more than 20,000 values"),
        ("a: &a [*a]", "20 levels"),
        ("[" * 5000, "20 levels"),
        ("a: 1\nb: 2\na: 3\n", r"file.yaml:3: a: given twice"),
        ("a: 1\n---\nb: 2\n", r"file.yaml:3: a second YAML document"),
        ("a:\n  b: 1\n\tc: 2\n", r"(?s)file.yaml:3: .*found character '.t'"),
        ("a: [1, 2\nb: 3\n", r"(?s)file.yaml:2: not valid YAML: .* line 1"),
        ("a: !!python/name:os.getcwd ''", "a: the tag .* is not supported"),
        ("[a]: 1", "a key must be a name"),
        ("a: {count: 1,000,000}", r"file.yaml:1: a.count: a comma splits '1,000'"),
        ("a: {rtol: 0,001, atol: 0}", r"a.rtol: a comma splits '0,001'"),
        ("a: \x07", "not valid YAML"),
    ],
    ids=range(13),
)
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
