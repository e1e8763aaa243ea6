"""examples/sam.py against transformers: a small model with random weights, and once the real one."""

import json
import shutil
from collections import Counter
from functools import cache

import numpy as np
import pytest
from PIL import Image
from skimage import data

import ggmlops as gg
import sam
import sam_images
import sam_weights
from ggmlops.checking.reference import nmse
from sam_images import Point
from small_models import SIDE, save_sam
from support import INTERPRETER, ROOT, backend_of, need_device, need_module, python

RANDOM = np.random.default_rng(0)
BATCH = {
    "pixels": RANDOM.standard_normal((2, 3, SIDE, SIDE), np.float32),
    "points": RANDOM.uniform(0, SIDE, (2, 2, 2)).astype(np.float32),
    "labels": np.array([[1, 0], [1, 1]]),
}
GATED = {"WIN_PART": 1, "WIN_UNPART": 1, "GET_REL_POS": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_sam(tmp_path_factory.mktemp("sam"))


@cache
def by_transformers(folder):
    torch, peer = need_module("torch"), need_module("sam_peer").load(folder)
    pixels, points, labels = map(torch.from_numpy, BATCH.values())
    with torch.inference_mode():
        embedding = peer.get_image_embeddings(pixels)
        result = peer(image_embeddings=embedding, input_points=points[:, None], input_labels=labels[:, None])
    return (
        embedding.permute(0, 2, 3, 1).numpy(),
        result.pred_masks[:, 0].numpy(),
        result.iou_scores[:, 0].numpy(),
    )


def whole_model(folder, batch=2, type="f32", **options):
    model = sam_weights.load(folder, type)
    embedding = sam.encoder_graph(model, batch)
    return gg.plan([embedding, *sam.decoder_graph(model, embedding, 2)], fallback="allow", **options)


def assert_close(results, expected, limit=1e-10):
    for got, want in zip(results, expected, strict=True):
        assert got.shape == want.shape
        assert nmse(got, want) < limit


@pytest.mark.slow
def test_every_backend_equals_transformers_and_falls_back_only_where_gated(device, folder):
    plan = whole_model(folder, device=device)
    is_gated = backend_of(device) in ("opencl", "sycl-dpctl")
    assert Counter(each.node.op.name for each in plan.fallbacks) == (GATED if is_gated else {})
    both = plan.run(BATCH)
    assert_close(both, by_transformers(folder))

    single = whole_model(folder, batch=1, device=device)
    for index in [1] if device == INTERPRETER else [0, 1]:  # the interpreter takes seconds for each
        alone = single.run({name: array[index : index + 1] for name, array in BATCH.items()})
        assert_close(alone, [array[index : index + 1] for array in both])

    if is_gated:
        rewritten = whole_model(folder, device=device, rewrite=True)
        assert not rewritten.fallbacks
        assert_close(rewritten.run(BATCH), both)


@pytest.mark.parametrize(("type", "limit"), [("f16", 1e-5), ("bf16", 1e-3)])
def test_narrow_types_are_used_and_stay_close(folder, type, limit):
    plan = whole_model(folder, type=type)
    assert_close(plan.run(BATCH), by_transformers(folder), limit)
    assert plan.memory["cpu-numba"].data < 0.7 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("type", "limit"), [("f16", 1e-5), ("bf16", 1e-3)])
def test_narrow_types_need_no_fallback_with_rewrites(folder, type, limit):
    """opencl has the same kernels and refuses the same nodes here, but compiles far more slowly."""
    plan = whole_model(folder, type=type, device=need_device("sycl-dpctl"), rewrite=True)
    assert not plan.fallbacks
    assert Counter(node.op.name for node in plan.rewritten) == GATED
    assert_close(plan.run(BATCH), by_transformers(folder), limit)


@pytest.mark.usefixtures("libggml")
@pytest.mark.parametrize(("type", "limit"), [("f32", 1e-5), ("f16", 1e-5), ("bf16", 1e-3)])
def test_the_model_runs_on_real_ggml(folder, type, limit):
    plan = whole_model(folder, batch=1, type=type, device="ggml:CPU")
    results = plan.run({name: array[:1] for name, array in BATCH.items()})
    assert_close(results, [array[:1] for array in by_transformers(folder)], limit)
    assert {each.node.op.name for each in plan.fallbacks} <= {
        *("ADD", "CONV_2D", "CONV_TRANSPOSE_2D", "GET_REL_POS", "ADD_REL_POS", "FLASH_ATTN_EXT")
    }


def test_f32_weights_stay_in_the_mapped_file(folder):
    weights = sam_weights.load(folder).weights["vision_encoder.neck.conv2"]
    assert np.shares_memory(weights.matrix().store.read(), weights.arrays[f"{weights.name}.weight"])


def masks_by_transformers(folder, image, xy):
    """The embedding and the best mask, with transformers' own handling of the image."""
    torch, transformers, peer = need_module("torch"), need_module("transformers"), need_module("sam_peer")
    side = sam_weights.load(folder).encoder.image_size
    sizes = {"size": {"longest_edge": side}, "pad_size": {"height": side, "width": side}}
    processor, model = (
        transformers.SamProcessor(transformers.SamImageProcessorPil(**sizes)),
        peer.load(folder),
    )
    given = processor(image, input_points=[[list(xy)]], return_tensors="pt")
    with torch.inference_mode():
        embedding = model.get_image_embeddings(given["pixel_values"])
        result = model(image_embeddings=embedding, input_points=given["input_points"])
    (masks,) = processor.post_process_masks(
        result.pred_masks, given["original_sizes"], given["reshaped_input_sizes"]
    )
    return embedding.permute(0, 2, 3, 1).numpy(), masks[0, result.iou_scores.argmax()].numpy()


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(data.coffee()[::4, ::4]).save("photo.png")
    return tmp_path / "photo.png"


def test_the_command_writes_the_mask_at_the_images_size(folder, photo):
    assert sam.main([str(photo), "--point", "70,30", "--model", str(folder), "--overlay", "over.png"]) == 0
    mask, image = np.asarray(Image.open("mask.png")), Image.open(photo)
    assert set(np.unique(mask)) == {0, 255}
    assert iou(mask > 0, masks_by_transformers(folder, image, (70, 30))[1]) > 0.999
    changed = (np.asarray(Image.open("over.png")) != np.asarray(image)).any(axis=2)
    assert iou(changed, mask > 0) > 0.98


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "xy"), [("astronaut", (225, 120)), pytest.param("coffee", (290, 130), marks=pytest.mark.large)]
)
def test_the_real_model_on_photographs(name, xy):
    folder, image = sam_weights.download(), Image.fromarray(getattr(data, name)())
    wanted_embedding, wanted_mask = masks_by_transformers(folder, image, xy)
    model = sam_weights.load(folder)
    embedding = sam.embed(model, image)
    assert nmse(embedding.numpy(), wanted_embedding) <= 1e-6
    assert iou(sam.segment(model, image, embedding, [Point(*xy)]).mask, wanted_mask) >= 0.99
    memory = gg.plan(sam.encoder_graph(model)).memory["cpu-numba"]
    assert memory.arena <= 1.2 * memory.alive


@pytest.mark.slow
def test_the_bench_compares_the_same_weights(folder):
    done = python(ROOT / "examples/sam.py", "--bench", "--model", folder)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.partition("NMSE between the embeddings:")[2].split()[0]) < 1e-10
    assert all(words in done.stdout for words in ("ggmlops, cpu-numba", "SDPA", "alive at once"))


def test_the_example_imports_neither_torch_nor_transformers(folder, photo):
    arguments = (photo, "--point", "7,3", "--model", folder)
    done = python("-X", "importtime", ROOT / "examples/sam.py", *arguments)
    assert done.returncode == 0, done.stderr
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "transformers"}


def test_pictures_read_as_a_viewer_shows_them(tmp_path):
    grey = data.camera()[:60, :90]
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    saved = {
        "grey.png": (image, {}),
        "palette.gif": (image.convert("P"), {}),
        "opaque.png": (image.convert("RGBA"), {}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "float.tiff": (Image.fromarray(grey.astype(np.float32) / 255), {}),
        "turned.png": (image.rotate(90, expand=True), {"exif": exif}),
    }
    for name, (picture, options) in saved.items():
        picture.save(tmp_path / name, **options)
        np.testing.assert_array_equal(sam_images.read(tmp_path / name), np.dstack([grey] * 3), name)
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert sam_images.read(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_sliver_keeps_one_row():
    assert sam_images.normalised(Image.new("RGB", (5000, 1)), 40)[0].any(axis=1).sum() == 1


def refusal(capsys, *arguments):
    assert sam.main([*map(str, arguments)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.png --point 1,1", "cannot read absent.png: No such file"),
        ("cut.png --point 1,1", "cannot read cut.png"),
        ("photo.png --point 150,5", "the point 150,5 is outside the 150 x 100 image"),
        ("photo.png --point 1,1 --exclude=-1,nan", "the point -1,nan is outside"),
        ("photo.png --point 1,1 --out photo.png", "it is the image itself"),
        ("photo.png --point 1,1 --overlay mask.png", "both the mask and the overlay"),
        ("photo.png --point 1,1 --out absent/mask.png", "no such folder"),
        ("photo.png --point 1,1 --device opncl", "did you mean 'opencl'"),
    ],
)
def test_bad_arguments_get_one_line(capsys, folder, photo, arguments, message):
    photo.with_name("cut.png").write_bytes(photo.read_bytes()[:999])
    assert message in refusal(capsys, *arguments.split(), "--model", folder)
    assert not photo.with_name("mask.png").exists()


def configured(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return change


def cut_to(nbytes):
    return lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:nbytes])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors: No such file"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "'bert', not 'sam'"),
        (cut_to(0), "empty"),
        (cut_to(100), "not a safetensors file"),
        (cut_to(-100), "cut short"),
        (configured(hidden_act="silu"), "hidden_act is 'silu'"),
        (configured(num_attention_heads=0), "num_attention_heads cannot be 0"),
        (configured(num_hidden_layers=3), "no tensor vision_encoder.layers.2"),
        (configured(window_size=4), "do not fit its configuration"),
    ],
)
def test_a_bad_model_gets_one_line(capsys, folder, photo, spoil, message):
    spoil(shutil.copytree(folder, photo.with_name("model")))
    assert message in refusal(capsys, photo, "--point", "1,1", "--model", "model")
