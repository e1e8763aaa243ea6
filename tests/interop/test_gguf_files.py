"""load_gguf on files that the gguf package writes, and on damaged ones."""

import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ggmlops as gg
from ggmlops.core.types import PLAIN, QUANTISED, TYPES
from ggmlops.interop.gguf_files import LazyArray
from quant_data import any_bytes
from support import TOKENS, run_on, write_gguf

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
WEIGHTS = np.arange(-16, 16, dtype=np.float32) * [[1], [2], [4]]


@pytest.fixture
def model(tmp_path):
    def fill(writer):
        writer.add_array("tokens", TOKENS)
        writer.add_array("nested", [[1, 2], [3]])
        blocks = np.frombuffer(gg.tensor(WEIGHTS, "q5_0").tobytes(), np.uint8).reshape(3, -1)
        writer.add_tensor("weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q5_0)
        writer.add_tensor("bias", np.ones(8, np.float32))

    return write_gguf(tmp_path / "model.gguf", fill)


def text(string):
    return struct.pack("<Q", len(string)) + string


def by_hand(keys=(), tensors=(), data=b"", version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + data


def entry(name, type_number, *ne, offset=0):
    return text(name) + struct.pack(f"<I{len(ne)}qIQ", len(ne), *ne, type_number, offset)


def load(folder, content):
    path = folder / "made.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return gg.load_gguf(path)


def test_a_model_runs_from_its_file(model, device):
    file = gg.load_gguf(model)
    assert file.metadata == {"general.architecture": "test", "tokens": TOKENS, "nested": [[1, 2], [3]]}
    weight = file.tensors["weight"]
    assert (weight.name, weight.type, weight.shape) == ("weight", "q5_0", (3, 32))
    assert run_on(device, gg.mul_mat(weight, gg.tensor(np.ones(32)))).tolist() == [-16, -32, -64]


def test_tensors_are_mapped_and_the_file_is_never_written(model):
    before, bias = model.read_bytes(), gg.load_gguf(model).tensors["bias"]
    assert not bias.store.read().flags.writeable
    gg.compute(gg.scale_inplace(bias, 3))
    assert set(bias.numpy()) == {3} and model.read_bytes() == before


@pytest.mark.parametrize("leading", [(4, 3), (2, 3, 2)])
def test_the_leading_axes_beyond_four_are_folded(tmp_path, leading):
    kernel = np.arange(12 * 30, dtype=np.float16).reshape(*leading, 2, 3, 5)
    file = gg.load_gguf(
        write_gguf(tmp_path / "video.gguf", lambda writer: writer.add_tensor("kernel", kernel))
    )
    assert np.array_equal(file.tensors["kernel"].numpy(), kernel.reshape(12, 2, 3, 5))


def test_a_long_array_is_decoded_on_first_use(model):
    tokens = gg.load_gguf(model).metadata["tokens"]
    assert isinstance(tokens, LazyArray) and len(tokens) == 1100 and "_items" not in vars(tokens)
    assert (tokens[-1], tokens[1:3], tokens.index("tøken 7")) == (TOKENS[-1], TOKENS[1:3], 7)


def test_bytes_that_are_no_text_survive(tmp_path):
    file = load(tmp_path, by_hand([text(b"piece") + struct.pack("<I", 8) + text(b"\xe2\x96")]))
    assert file.metadata["piece"].encode(errors="surrogateescape") == b"\xe2\x96"


VALUES = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}


@st.composite
def typed_values(draw):
    kind, count = draw(st.sampled_from(list(VALUES))), draw(st.sampled_from([0, 1, 1024, 1025]))
    if count == 0:
        return draw(VALUES[kind]), kind
    return (draw(st.lists(VALUES[kind], min_size=1, max_size=3)) * count)[:count], Kind.ARRAY, kind


@seeded
@given(
    st.dictionaries(st.text(min_size=1, max_size=8), typed_values(), max_size=5),
    st.sampled_from([8, 32, 256]),
)
def test_any_metadata_comes_back(tmp_path, values, alignment):
    def fill(writer):
        writer.add_custom_alignment(alignment)
        for key, value in values.items():
            writer.add_key_value(key, *value)
        writer.add_tensor("last", np.arange(3, dtype=np.int16))

    file = gg.load_gguf(write_gguf(tmp_path / "drawn.gguf", fill))
    assert {key: file.metadata[key] for key in values} == {key: value[0] for key, value in values.items()}
    assert file.tensors["last"].numpy().tolist() == [0, 1, 2]


@seeded
@given(
    st.sampled_from(PLAIN + QUANTISED), st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 9)
)
def test_any_tensor_comes_back(tmp_path, type, blocks, offset):
    ne = [blocks[0] * TYPES[type].block, *blocks[1:]]
    raw = any_bytes(type, int(np.prod(ne))).tobytes()
    content = by_hand([], [entry(b"t", TYPES[type].number, *ne, offset=offset)], bytes(offset) + raw)
    tensor = load(tmp_path, content).tensors["t"]
    assert (tensor.type, tensor.numpy().shape, tensor.tobytes()) == (type, tuple(ne[::-1]), raw)


@seeded
@given(st.data())
def test_a_file_cut_anywhere_is_called_truncated(model, data):
    content = model.read_bytes()
    places = (
        st.integers(4, 200)
        | st.integers(4, len(content) - 1)
        | st.integers(len(content) - 300, len(content) - 1)
    )
    with pytest.raises(gg.GgufError, match=r"made\.gguf: .* truncated"):
        load(model.parent, content[: data.draw(places)])


@settings(seeded, max_examples=300)
@given(st.lists(st.tuples(st.integers(-300, 150), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_loads_whole_or_is_refused(model, changes):
    content = bytearray(model.read_bytes())
    for place, byte in changes:
        content[place] = byte
    with suppress(gg.GgufError):
        file = load(model.parent, content)
        assert all(
            len(list(each)) == len(each) for each in file.metadata.values() if isinstance(each, LazyArray)
        )
        assert all(len(each.store.read()) == each.layout.nbytes for each in file.tensors.values())


FLAG = text(b"flag") + struct.pack("<I?", 7, True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a GGUF file: it is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1",
            "not a GGUF file: it starts with b'version https://git-lfs",
        ),
        (by_hand(version=1), "version 1, and only 2 and 3"),
        (by_hand(version=3 << 24), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0), "has 1099511627776 tensors, and the limit is 1048576"),
        (by_hand([FLAG, FLAG]), "the key 'flag' appears twice"),
        (by_hand([text(b"k") + struct.pack("<I", 13)]), "the key 'k' has the unknown value type 13"),
        (
            by_hand([text(b"k") + struct.pack("<IIQ", 9, 8, 2**60)]),
            "the key 'k' needs .* truncated or damaged",
        ),
        (by_hand([text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9]), "more than 8 deep"),
        (by_hand([text(b"general.alignment") + struct.pack("<II", 4, 24)]), "a power of two, got 24"),
        (by_hand([], [entry(b"t", 0, 1)] * 2), "the tensor 't' appears twice"),
        (by_hand([], [entry(b"t", 0, *[1] * 17)]), "has 17 axes"),
        (by_hand([], [entry(b"t", 0, 1, 1, 1, -1, -1)]), "must not be negative"),
        (by_hand([], [entry(b"t", 4, 32)]), "the type number 4"),
        (by_hand([], [entry(b"t", 2, 33)]), "the tensor 't' is invalid: .* multiple of 32"),
        (by_hand([], [entry(b"t", 0, -1)]), "must not be negative"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_wrong_is_named(tmp_path, content, words):
    with pytest.raises(gg.GgufError, match=words):
        load(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(gg.GgufError, match=r"none\.gguf: No such file"):
        gg.load_gguf(tmp_path / "none.gguf")
