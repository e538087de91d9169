"""An export is a CMake library and an Arduino library as it stands."""

import numpy as np
import pytest

from tests.int8_models import float_model, pixels
from tests.portability.builds import ON_LINUX, needs, run

pytestmark = ON_LINUX
SKETCH = """\
#include <stdio.h>
#include <net.h>
static net_arena arena;
int main() {
  const uint8_t inputs[NET_INPUT_SIZE] = {9, 200, 77};
  float outputs[NET_OUTPUT_SIZE];
  net_predict_bytes(&arena, inputs, 1, outputs);
  printf("%.9g %.9g", outputs[0], outputs[1]);
}
"""
PROJECT = """\
cmake_minimum_required(VERSION 3.13)
project(app CXX)
add_subdirectory(net)
add_executable(app sketch.cpp)
target_link_libraries(app PRIVATE net)
"""


@pytest.fixture(params=["float", "int8"])
def expected(request, tmp_path):
    model = float_model("input 3; dense 4; tanh; dense 2")
    model = model.quantize(pixels(model, 16)) if request.param == "int8" else model
    model.export(tmp_path / "net", cpu="cortex-m0", name="net")
    (tmp_path / "sketch.cpp").write_text(SKETCH)
    return pytest.approx(model.predict(np.uint8([[9, 200, 77]]))[0], rel=1e-5)


@needs("cmake", "make", "c++")
@pytest.mark.sweep(every=3)
def test_cmake(expected, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    assert np.float32(run(tmp_path / "build/app").split()) == expected


@needs("cc", "c++")
def test_as_arduino_builds_it(expected, tmp_path):
    """It compiles every source in the library's folder for size, and links them with a sketch in C++."""
    lines = (tmp_path / "net/library.properties").read_text().splitlines()
    assert dict(line.split("=") for line in lines if line and line[0] != "#")["includes"] == "net.h"
    run("cc", "-DARDUINO=10819", "-Os", "-std=gnu11", "-c", *tmp_path.glob("net/*.c"), cwd=tmp_path)
    run("c++", "-std=gnu++11", "-Inet", "sketch.cpp", *tmp_path.glob("*.o"), "-o", "app", cwd=tmp_path)
    assert np.float32(run(tmp_path / "app").split()) == expected
