"""Sound files as data, and as the inputs of `predict`."""

import shutil

import numpy as np
import pytest
import soundfile

import convgen
from convgen.data.readers import recordings
from convgen.data.schema import ModelSpec
from convgen.data.sources import Dataset
from convgen.errors import Error
from tests.command_line import as_json, refusal, succeed, trained

RATE, LENGTH = 4000, 1000
PITCHES = {"low": 300, "high": 1200}
SPEC = ModelSpec((1, LENGTH), (2,), "classes", rate=RATE)
MODEL = f"""\
input 1x{LENGTH} rate={RATE}
melspectrogram 8 window=64 hop=64 db=true; batchnorm; global_avgpool; dense 2; softmax
train {{ batch 8; epochs 6; optimizer adam lr=0.05; augment shift 50; augment noise 0.01; augment gain }}
"""


def tone(pitch, seconds=LENGTH / RATE, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)


def save(path, samples, rate=RATE, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype, format=path.suffix[1:].upper())
    return path


def read(place, spec=SPEC):
    return Dataset(place).read(spec, "train")


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Three recordings of each word by each of ten speakers."""
    folder = tmp_path_factory.mktemp("sound") / "words"
    for name, pitch in PITCHES.items():
        for number in range(30):
            save(folder / name / f"{name}_speaker{number % 10}_{number}.wav", tone(pitch + number, 0.2 + number / 600))
    return folder


@pytest.fixture(scope="module")
def run(words):
    return trained(words.parent, MODEL, "--data", words)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels", "error"),
    [
        ("a.wav", RATE, "PCM_16", 1, 2**-15),
        ("a.WAV", RATE, "PCM_U8", 1, 2**-7),
        ("a.wav", RATE, "PCM_24", 6, 2**-22),
        ("a.wav", 44100, "FLOAT", 2, 1e-4),
        ("a.flac", 22050, "PCM_24", 2, 1e-4),
        ("a.wav", 2000, "DOUBLE", 1, 1e-3),
        ("a.ogg", 16000, "VORBIS", 1, 0.05),
        ("a.mp3", 48000, None, 2, 0.05),
    ],
)
def test_any_format_gives_the_same_samples(name, rate, subtype, channels, error, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    for folder in "ab":
        save(tmp_path / folder / name, np.outer(tone(300, 0.2, rate), gains), rate, subtype)
    (tmp_path / "a" / ".DS_Store").write_bytes(b"\0")
    split = read(tmp_path)
    assert split.inputs.shape == (2, 1, LENGTH) and split.schema.class_names == ("a", "b")
    np.testing.assert_allclose(split.inputs[0, 0, 200:600], tone(300)[200:600], atol=error)
    assert not split.inputs[..., 801:].any()


def test_a_long_recording_is_cut_to_its_loudest_part_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_BLOCK", 700)
    word = np.where(tone(300) < 0, -0.5, 0.5)
    for folder in "ab":
        save(tmp_path / folder / "long.wav", np.concatenate([tone(90, 1.1) / 9, word, np.zeros(2345)]), RATE, "FLOAT")
    split = read(tmp_path)
    np.testing.assert_array_equal(split.inputs[0, 0], word)
    assert "0.25 s of 2 longer recordings" in split.left_out[0]


def test_a_model_of_two_channels_keeps_them_apart(tmp_path):
    save(tmp_path / "a/1.wav", np.column_stack([tone(300), tone(500)]), RATE, "FLOAT")
    save(tmp_path / "b/1.wav", tone(700), RATE, "FLOAT")
    inputs = read(tmp_path, ModelSpec((2, LENGTH), (2,), "classes", rate=RATE)).inputs
    np.testing.assert_allclose(inputs, [[tone(300), tone(500)], [tone(700), tone(700)]], atol=1e-7)


def test_every_bad_recording_is_named(words, tmp_path):
    folder = shutil.copytree(words, tmp_path / "words") / "low"
    (folder / "text.wav").write_text("no sound")
    (folder / "cut.wav").write_bytes(save(folder / "cut.wav", tone(300)).read_bytes()[:900])
    (folder / "half.flac").write_bytes(save(folder / "half.flac", tone(300, 9)).read_bytes()[:5000])
    save(folder / "empty.wav", np.zeros(0))
    save(folder / "nan.wav", tone(300) * np.nan, RATE, "FLOAT")
    save(folder / "whole.wav", tone(300) * 32768, RATE, "FLOAT")
    with pytest.raises(Error, match="6 recordings cannot be used") as error:
        read(folder.parent)
    reasons = ("text.wav is damaged", "cut.wav is cut short", "half.flac is damaged", "empty.wav holds no samples")
    assert all(each in str(error.value) for each in (*reasons, "nan.wav has a sample of nan", "whole.wav has a sample"))


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.au", "a.aiff"])
def test_a_recording_that_is_cut_short_is_refused(name, tmp_path):
    whole = save(tmp_path / "a" / name, np.random.default_rng(0).normal(0, 0.1, 64000), 16000).read_bytes()
    tag = b"ID3\3\0\0\0\0\1\2" + bytes(130) if name == "a.mp3" else b""
    save(tmp_path / "b" / name, tone(300), 16000).write_bytes(tag + whole + b"TAG" + bytes(125))
    assert len(read(tmp_path).inputs) == 2
    (tmp_path / "b" / name).write_bytes(tag + whole[: len(whole) * 2 // 3])
    with pytest.raises(Error, match=f"b.{name} is cut short"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.wav"])
def test_sound_behind_the_stated_end_is_refused(name, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 32000)
    first, second = (save(tmp_path / each / name, noise, 16000) for each in "ab")
    second.write_bytes(first.read_bytes() + second.read_bytes()[44 * (name == "a.wav") :])
    with pytest.raises(Error, match=f"b.{name} goes on past the end"):
        read(tmp_path)


def samples_of(path, rate):
    return np.concatenate([*recordings._Recording(str(path), recordings._Format(rate, 1, LENGTH))])[:, 0]


def test_an_mp3_has_no_clicks_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_BLOCK", 5000)
    path = tmp_path / "a.mp3"
    soundfile.write(path, tone(440, 1, 48000), 48000, bitrate_mode="CONSTANT", compression_level=0.9)
    np.testing.assert_allclose(samples_of(path, 48000), soundfile.read(path)[0], atol=1e-6)


def test_an_mp3_that_states_no_length_is_read_to_its_end(tmp_path):
    """As an encoder writes it to a pipe. Its first frame is far larger than the others."""
    sound = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 2000), tone(440, 2, 48000)])
    path = save(tmp_path / "a.mp3", sound, 48000)
    whole, expected = path.read_bytes(), soundfile.read(path)[0]
    path.write_bytes(whole[whole.index(whole[:2], 4) :])
    assert soundfile.info(path).frames < len(sound) / 2
    delay = 1105  # of the encoder and the decoder, which only the header tells
    np.testing.assert_allclose(samples_of(path, 48000)[delay:][: len(sound)], expected, atol=1e-6)
    path.write_bytes(path.read_bytes()[:-300])  # as a recording of a stream ends
    cut = samples_of(path, 48000)[delay:]
    assert len(sound) * 0.9 < len(cut) < len(sound)
    np.testing.assert_allclose(cut, expected[: len(cut)], atol=1e-6)


def test_only_changed_files_are_decoded_again(words, tmp_path, monkeypatch):
    folder, decoded, decode = shutil.copytree(words, tmp_path / "words"), [], recordings._Recording.__iter__
    before = read(folder)
    monkeypatch.setattr(recordings._Recording, "__iter__", lambda self: decoded.append(self.path) or decode(self))
    save(folder / "high/a.wav", tone(700), RATE, "FLOAT")
    after = read(folder)
    assert decoded == [after.paths[0]]
    np.testing.assert_array_equal(after.inputs, [[tone(700).astype(np.float32)], *before.inputs])
    np.testing.assert_array_equal(after.file_hashes[1:], before.file_hashes)


@pytest.mark.parametrize("suffix", [".wav", ""])
def test_a_table_names_recordings(suffix, words, tmp_path):
    shutil.copytree(words, tmp_path / "clips")
    rows = [f"{path.stem}{suffix},{path.parent.name}\r\n" for path in sorted(words.glob("*/*"))]
    (table := tmp_path / "clips.csv").write_text("\ufefffile,label\r\n" + "".join(rows), encoding="utf-8")
    np.testing.assert_array_equal(read(table).inputs, read(f"images={words}/*/*.wav").inputs)
    table.write_text("file,label\n" + rows[0] + "gone.wav,low\n")
    with pytest.raises(Error, match=r"csv:3: there is no recording 'gone\.wav'"):
        read(table)


def test_a_speaker_stays_on_one_side(words, tmp_path):
    (path := tmp_path / "model.net").write_text(MODEL)
    splits = convgen.compile(path, target="cpu", group=r"_(speaker\d+)_").training_data(words)
    train, held = (
        {each.name(at).split("_")[-2] for at in range(len(each))} for each in (splits.train, splits.validation)
    )
    assert (len(train), len(held), train & held) == (9, 1, set())
    assert "resampled to 4,000 Hz" in succeed("data", path, "--data", words).out


def test_a_run_is_scored_and_reported(run, tmp_path):
    assert as_json("evaluate", run)["accuracy"] == 1
    succeed("report", run, "-o", tmp_path / "report.html")
    assert "melspectrogram1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_predict_gives_a_result_for_each_window(run, tmp_path, monkeypatch):
    def results(*arguments):
        return [(each["class"], each["start"], each["end"]) for each in as_json("predict", run, *arguments)]

    monkeypatch.setattr(recordings, "_BLOCK", 1500)
    pieces = [tone(300, 0.5, 8000), tone(1200, 0.25, 8000), tone(300, 0.35, 8000)]
    long = save(tmp_path / "long.flac", np.concatenate(pieces), 8000)
    spoken = [("low", 0, 0.25), ("low", 0.25, 0.5), ("high", 0.5, 0.75), ("low", 0.75, 1), ("low", 0.85, 1.1)]
    assert results(long) == spoken
    assert results(long, "--stride", 0.5) == [spoken[0], spoken[2]]
    assert results(save(tmp_path / "short.wav", tone(1200, 0.2))) == [("high", 0, 0.2)]
    assert len(results(save(tmp_path / "longer.wav", tone(1200, 0.3)))) == 1


def test_other_units_and_other_models_are_refused(run, words, tmp_path):
    samples = (tone(300)[None, None] * 32768).astype(np.int16)
    with pytest.raises(Error, match="Divide 16-bit samples by 32768"):
        convgen.load(run, target="cpu").predict(samples)
    np.save(tmp_path / "samples.npy", samples)
    assert "32768" in refusal("predict", run, tmp_path / "samples.npy")
    (path := tmp_path / "model.net").write_text("input 1x1000; flatten; dense 2; softmax")
    assert "rate=16000" in refusal("data", path, "--data", words)
    (tmp_path / "voice/a").mkdir(parents=True)
    (tmp_path / "voice/a/1.m4a").touch()
    assert "WAV or FLAC" in refusal("data", run / "model.net", "--data", tmp_path / "voice")
