"""The exported C example reads damaged files with no fault that the sanitisers see."""

import subprocess

import numpy as np

from convgen import Error
from tests.exporters.test_standalone import make
from tests.exporters.test_standalone_inputs import exported, table
from tests.fuzz.mutants import assert_survives, in_bytes, in_words
from tests.portability.builds import needs

FLAGS = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"


@needs("make", "gcc")
def test_the_example_predicts_or_names_the_file(tmp_path):
    exported(tmp_path, "input 2", table(("id", "a", 'b "2"'), ("a", 'b "2"')))
    example, path = make(tmp_path, CC="gcc", CFLAGS=FLAGS, LDFLAGS=FLAGS), tmp_path / "samples.csv"

    def predict():
        done = subprocess.run([example, path], capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0:exitcode=9"})
        assert done.returncode in (0, 1) and b"runtime error" not in done.stderr, done.stderr.decode()
        if done.returncode:
            raise Error(done.stderr.decode())
        assert np.isfinite(np.float64(done.stdout.split())).all()

    for text in ('\ufeffid;"b ""2""";a\r\n"x;y";1.5;-2e3\r\n\r\nz;3;4', "1, 2\n3.5,-4\n"):
        path.write_text(text, encoding="utf-8")
        assert_survives(path, [in_words, in_words, in_bytes], predict)
