"""Which files of a folder are images, and of which class."""

import pytest
from sample_images import encoded, write

import tensorkiln as tk
from tensorkiln.data.formats import image_files
from tensorkiln.data.sources.files import file_source
from tensorkiln.errors import DataError


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["dog.1.jpg", "Cat.12.JPG", "cat.3"], ["cat", "dog"]),
        (["train/dog.1.jpg", "train/cat.1.jpg"], ["cat", "dog"]),
        (["Dog/IMG_1.png", "Cat/DSC_2.png"], ["Cat", "Dog"]),
        (["dogs/dog.1.jpg", "cats/cat.1.jpg"], ["cats", "dogs"]),
        (["10/a.png", "9/a.png"], ["9", "10"]),
        (["cat/a.png"], ["cat"]),
        (["cat/a.png", "_other/_a.webp", "__background__/a"], ["__background__", "_other", "cat"]),
        (["cat/a.png", ".ipynb_checkpoints/a.png", "__MACOSX/cat/._a.png", "cat/.small/a.png"], ["cat"]),
    ],
)
def test_labels_come_from_folders_or_prefixes(tmp_path, names, classes):
    write(tmp_path, dict.fromkeys(names, encoded()) | {"_SUCCESS": b"", "_labels.csv": b"a,b"})
    for path in (tmp_path, tmp_path / "*"):
        assert tk.images(path).classes == classes
        assert sorted(set(file_source(path).files.labels)) == sorted(classes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dog/1.tiff", encoded(kind="TIFF"), "1.tiff is not a JPEG"),
        ("dog/1", encoded(kind="TIFF"), "dog/1 is not a JPEG"),
        ("dog/1.ppm", encoded(kind="PPM"), "1.ppm is not a JPEG"),
        ("dog/1.sgi", encoded(kind="SGI"), "folder 'dog' has no JPEG"),
        (".net/1.png", encoded(), "hidden folder '.net' has images"),
    ],
)
@pytest.mark.parametrize("corrupt", ["raise", "skip"])
def test_no_class_is_left_out(tmp_path, name, content, message, corrupt):
    with pytest.raises(DataError, match=message):
        tk.images(write(tmp_path, {"cat/1.png": encoded(), name: content}), corrupt=corrupt)


def test_an_image_of_another_format_is_skipped_only_on_request(tmp_path):
    write(tmp_path, {"cat.1.png": encoded(), "dog.1.png": encoded(), "dog.2.tif": encoded(kind="TIFF")})
    with pytest.raises(DataError, match=r"dog\.2\.tif is not a JPEG.*Convert it"):
        file_source(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        assert tk.images(tmp_path, corrupt="skip").skipped == [str(tmp_path / "dog.2.tif")]
    (tmp_path / "dog.1.png").unlink()
    with pytest.raises(DataError, match="No image of the class 'dog'"):
        tk.images(tmp_path, corrupt="skip")


def test_stray_and_oversized_files(tmp_path, monkeypatch):
    write(tmp_path, {"cat.1.jpg": encoded(), "Thumbs.db": b"x", "notes.txt": b"x", ".DS_Store": b"x"})
    with pytest.warns(UserWarning, match="Skipped 2 of 3 files"):
        assert [name.rpartition("/")[2] for name in tk.images(tmp_path).skipped] == ["Thumbs.db", "notes.txt"]
    monkeypatch.setattr(image_files, "MOST_BYTES", 10)
    with pytest.raises(DataError, match=r"cat\.1\.jpg has .* the limit"):
        tk.images(tmp_path)
