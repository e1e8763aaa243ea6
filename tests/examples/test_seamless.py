"""The main job, against SciPy."""

import importlib
import json
import sys

import numpy as np
import pytest

from support import INTERPRETER, ROOT, backend_of, need_module, python

SCRIPT = ROOT / "examples" / "seamless.py"


@pytest.fixture
def pil():
    return need_module("PIL.Image")


@pytest.fixture
def seamless(pil):
    return importlib.import_module("seamless")


def by_scipy(pixels, mode):
    weights = np.full((5, 5), -1.0)
    weights[2, 2] = 40
    sharp = need_module("scipy.ndimage").correlate(pixels.astype(float), weights / 16, mode=mode, axes=(0, 1))
    tile = sharp.clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)
    return np.tile(tile, (2, 2, 1)[: pixels.ndim])


def assert_picture(pil, path, pixels):
    with pil.open(path) as file:
        picture, width = np.asarray(file), 2 * pixels.shape[1]
    np.testing.assert_array_equal(picture[:, :width], by_scipy(pixels, "constant"), strict=True)
    np.testing.assert_array_equal(picture[:, -width:], by_scipy(pixels, "wrap"), strict=True)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def test_a_photograph_equals_scipys_filter(device, seamless, pil, tmp_path, capsys):
    photo = need_module("skimage.data").chelsea()
    photo = photo[100:123, 200:237] if device == INTERPRETER else photo
    pil.fromarray(photo).save(tmp_path / "in.png")
    assert seamless.main([str(tmp_path / "in.png"), "-d", device, "--out", str(tmp_path / "out.png")]) == 0
    assert_picture(pil, tmp_path / "out.png", photo)

    lines = capsys.readouterr().out.splitlines()
    pad, convolution, cast = (next(each for each in lines if op in each) for op in ("PAD(", "_DW(", "CPY("))
    assert backend_of(device) in convolution
    if backend_of(device) in ("opencl", "sycl-dpctl"):
        assert "cpu-numba" in pad and "circular=True" in pad
        assert "cpu-numba" in cast and "f32 to i32" in cast
    else:
        assert pad.split()[-1] == cast.split()[-1] == device


@pytest.mark.slow
def test_with_no_arguments_it_runs_everywhere(pil, tmp_path):
    photo = need_module("skimage.data").gravel()
    done = python(SCRIPT, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "== cpu-numba" in done.stdout and "ms a run" in done.stdout
    assert "== cuda-torch:interpreter" not in done.stdout
    assert_picture(pil, tmp_path / "seamless.png", photo)


PIXELS = {
    "grey.png": noise(11, 13),
    "grey-alpha.png": noise(11, 13, 2),
    "rgba.png": noise(11, 13, 4),
    "16-bit.png": noise(11, 13, dtype=np.uint16),
    "16-bit.tiff": noise(11, 13, dtype=np.uint16),
    "16-bit.pgm": noise(11, 13, dtype=np.uint16),
    "one-pixel.png": noise(1, 1, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIXELS)
def test_kinds_of_image(device, seamless, pil, tmp_path, name):
    pil.fromarray(PIXELS[name]).save(tmp_path / name)
    assert seamless.main([str(tmp_path / name), "-d", device, "--out", str(tmp_path / "out.png")]) == 0
    assert_picture(pil, tmp_path / "out.png", PIXELS[name])


@pytest.mark.parametrize("transparent", [False, True])
def test_a_palette_gives_its_colours(seamless, pil, tmp_path, transparent):
    indices, colours = noise(11, 13) % 16, noise(256, 3)
    image = pil.fromarray(indices)
    image.putpalette(colours.tobytes())
    image.save(tmp_path / "in.png", **({"transparency": 3} if transparent else {}))
    assert seamless.main([str(tmp_path / "in.png"), "-d", "cpu", "--out", str(tmp_path / "out.png")]) == 0
    alpha = [np.where(indices == 3, 0, 255).astype(np.uint8)] if transparent else []
    assert_picture(pil, tmp_path / "out.png", np.dstack([colours[indices], *alpha]))


def test_a_cameras_orientation_is_applied(seamless, pil, tmp_path):
    exif = pil.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise
    pil.fromarray(noise(11, 13)).save(tmp_path / "in.png", exif=exif)
    np.testing.assert_array_equal(seamless.load(tmp_path / "in.png")[0], np.rot90(noise(11, 13), -1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.png"], "cannot read missing.png: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["text.png"], "cannot read text.png"),
        (["cut.png"], "cannot read cut.png"),
        (["float.tiff"], "not integers of 8 or 16 bits"),
        (["good.png", "--out", "good.png"], "is the image itself"),
        (["good.png", "--out", "no/out.png"], "cannot write no/out.png"),
        (["good.png", "--device", "opncl"], "did you mean 'opencl'"),
    ],
)
def test_bad_input_gets_one_line(seamless, pil, tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    pil.fromarray(noise(40, 40)).save("good.png")
    pil.fromarray(noise(4, 4).astype(np.float32)).save("float.tiff")
    good = (tmp_path / "good.png").read_bytes()
    (tmp_path / "cut.png").write_bytes(good[:500])
    (tmp_path / "text.png").write_text("not a picture")
    assert seamless.main(["--device", "cpu", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert (tmp_path / "good.png").read_bytes() == good
    assert not (tmp_path / "seamless.png").exists()


def test_explain_can_call_its_graph(pil):
    done = python("-m", "ggmlops", "explain", f"{SCRIPT}:graph", "-d", "opencl", "--format", "json")
    assert done.returncode == 1
    assert [node["op"] for node in json.loads(done.stdout)["nodes"] if node["reason"]] == ["PAD", "CPY"]


def test_the_graph_is_explained_without_the_examples_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert cli("explain", f"{ROOT}/examples/seamless.py:graph").status == 0
