"""CIFAR and folders of images."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.convert.sensing_files import new_windows, zipped
from tests.convert.support import arrays, convert, refusal, saved

PIXELS = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(2, -1)
# An array's pickle as Python 2 wrote it, which is how CIFAR is published.
OLD_BATCH = (
    b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    b"\x89T\x00\x18\x00\x00" + ROWS.tobytes() + b"tbU\x0bfine_labels](K\x01K\x00eu."
)


def python_form(batch):
    meta = pickle.dumps({b"fine_label_names": [b"apple", b"bed"]}, 2)
    return saved("cifar.zip", zipped({"c/meta": meta, "c/train": batch, "c/test": batch}))


def png(colour, mode="RGB", size=(6, 4)):
    content = io.BytesIO()
    Image.new(mode, size, colour).save(content, "png")
    return content.getvalue()


@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_both_forms_of_cifar100_agree(protocol):
    saved("bin/fine_label_names.txt", "apple\nbed\n\n")
    for name in ("train", "test"):
        saved(f"bin/{name}.bin", np.hstack([np.uint8([[9, 1], [9, 0]]), ROWS]).tobytes())
    convert("cifar100", "bin")
    got = arrays()
    np.testing.assert_array_equal(got["x"][:2], PIXELS)
    assert got["y"].tolist() == [1, 0, 1, 0] and got["index"].tolist() == [0, 1, 0, 1]
    assert got["is_test"].tolist() == [False, False, True, True]
    batch = pickle.dumps({"data": ROWS, "fine_labels": [1, 0]}, protocol) if protocol else OLD_BATCH
    convert("cifar100", python_form(batch))
    np.testing.assert_equal(arrays(), got)


def test_cifar10_needs_every_batch_whole():
    saved("bin/batches.meta.txt", "cat\ndog\n")
    batch = np.hstack([np.uint8([[1], [0]]), ROWS]).tobytes()
    for number in range(1, 6):
        saved(f"bin/data_batch_{number}.bin", batch)
    assert "test_batch.bin" in refusal("cifar10", "bin", code="not_found")
    saved("bin/test_batch.bin", batch[:-1])
    assert "cut short" in refusal("cifar10", "bin", code="bad_file")
    saved("bin/test_batch.bin", batch)
    assert convert("cifar10", "bin")["counts"] == {"samples": 12, "classes": 2}


def test_a_pickle_calls_nothing():
    assert "does not run" in refusal("cifar100", python_form(b"cos\nmkdir\n(Vmade\ntR."), code="bad_file")
    assert not Path("made").exists()
    assert "Cannot read" in refusal("cifar100", python_form(OLD_BATCH[:500]), code="bad_file")
    assert "not a batch" in refusal(
        "cifar100", python_form(pickle.dumps({"data": ROWS.astype(object)})), code="bad_file"
    )


def test_class_folders_in_any_wrapping():
    files = {
        "cat/a.PNG": png("red"),
        "cat/more/b.png": png(0, "RGBA"),
        "dog/c.png": png(2**15, "I;16"),
        "dog/x.txt": "",
    }
    for name, body in files.items():
        saved(f"pets/{name}", body)
    assert convert("images", "pets", "--size", 3)["dropped"] == {"not a known kind of image": 1}
    got = arrays()
    assert got["x"].shape == (3, 3, 3, 3) and got["classes"][got["y"]].tolist() == ["cat", "cat", "dog"]
    assert got["x"][:, 0, 0].tolist() == [[255, 0, 0], [255, 255, 255], [128, 128, 128]]
    split = {f"pets/{'train' if 'dog' in name else 'test'}/{name}": body for name, body in files.items()}
    for sources in (["pets/cat", "pets/dog"], [saved("pets.zip", zipped(split))]):
        convert("images", *sources, "--size", 3)
        np.testing.assert_equal(arrays(), got)
    refusal("images", "pets", "--size", 10**5, code="over_limit", limit=1073741824)
    saved("pets/dog/cut.png", png("red")[:45])
    assert "cut.png is damaged" in refusal("images", "pets", code="bad_file")
    assert convert("images", "pets", "--skip-bad-rows")["dropped"]["unreadable image"] == 1


def test_new_images_are_named_by_their_paths():
    paths = [saved(f"new/{name}", png("white")) for name in ("sub/10.png", "sub/9.png")]
    names, x = new_windows(Path("new"), (2, 5, 1), [], None)
    assert names == ["sub/9.png", "sub/10.png"] and x.shape == (2, 2, 5, 1) and (x == 255).all()
    assert new_windows(paths[0], (2, 2, 3), [], None)[0] == ["10.png"]
