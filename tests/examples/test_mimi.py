import numpy as np
import pytest
import soundfile
import torch

import mimi
from checkpoints import fetched
from ggmlops.checking.reference import nmse
from support import ROOT, python


def hum(rate, seconds):
    time = np.arange(int(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * 180 * time * (1 + time)) * np.sin(np.pi * 3 * time) ** 2).astype(
        np.float32
    )


@pytest.mark.model
def test_the_codes_and_the_sound_are_those_of_transformers():
    from transformers import MimiModel

    folder, sound = fetched(mimi.MODEL), hum(mimi.RATE, 1.1)[None, None]
    theirs, ours = MimiModel.from_pretrained(folder).eval(), mimi.load(folder)
    with torch.no_grad():
        codes = theirs.encode(torch.from_numpy(sound), num_quantizers=8).audio_codes
        decoded = theirs.decode(codes).audio_values.numpy()
    np.testing.assert_array_equal(mimi.through(mimi.Encoder(ours, 8), sound, "cpu"), codes)
    assert nmse(mimi.through(mimi.Decoder(ours), codes.numpy(), "cpu"), decoded) < 1e-6


def test_any_rate_and_any_number_of_channels(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([hum(44_100, 0.5)] * 2, 1), 44_100)
    assert nmse(mimi.read_sound(tmp_path / "a.flac"), hum(mimi.RATE, 0.5)) < 1e-5


@pytest.mark.slow
def test_a_file_that_is_no_sound_is_named(tmp_path):
    (tmp_path / "a.wav").write_text("text")
    done = python(ROOT / "examples/mimi.py", tmp_path / "a.wav")
    assert done.returncode == 1 and "a.wav: Format not recognised" in done.stderr
