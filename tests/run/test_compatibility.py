import pytest

from yalm_jax.run.compatibility import is_same_start


@pytest.mark.parametrize(
    ("recorded", "typed", "is_same"),
    [
        ("models/base", "models/base", True),
        ("/before/the/move/models/base", "models/base", True),
        ("/before/the/move/models/base", "others/base", False),
        ("models/base", "models/large", False),
        (None, "models/base", False),
    ],
)
def test_a_moved_project_has_the_same_start(tmp_path, monkeypatch, recorded, typed, is_same):
    monkeypatch.chdir(tmp_path)
    assert is_same_start(recorded, str(tmp_path / typed)) == is_same
