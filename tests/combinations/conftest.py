import pytest

pytest.register_assert_rewrite("tests.combinations.checks", "tests.combinations.projects")
