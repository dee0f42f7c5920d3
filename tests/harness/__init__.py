"""Drives the built binaries as a user does. Shared by tests/e2e and tests/gpu."""

import pytest

pytest.register_assert_rewrite("harness.machine", "harness.page", "harness.processes", "harness.product")
