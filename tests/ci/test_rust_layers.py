import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci" / "check_rust_layers.py"
CRATE_ROOT = "mod error;\npub mod simd;\nmod engine;\n\npub use error::Error;\n"


def find_violations(directory, file_name, source):
    (directory / "simd").mkdir()
    (directory / "lib.rs").write_text(CRATE_ROOT)
    (directory / file_name).write_text(source)
    return list(runpy.run_path(SCRIPT)["find_violations"](directory))


@pytest.mark.parametrize(
    ("file_name", "source"),
    [
        ("simd/mod.rs", "use crate::{error::{Error, Result}, simd::Mask};"),
        ("simd/mask.rs", "use super::engine;"),
        ("simd/mask.rs", "/// See [`crate::engine`].\npub(crate) fn load() {}"),
        ("error.rs", "mod tests {\n    use super::*;\n}"),
    ],
)
def test_layer_check_accepts_references_to_earlier_modules(tmp_path, file_name, source):
    assert find_violations(tmp_path, file_name, source) == []


@pytest.mark.parametrize(
    ("file_name", "source", "expected"),
    [
        ("simd/mod.rs", "\nuse crate::engine::Engine;", ":2: `simd` refers to `engine`"),
        ("simd/mod.rs", "use crate::{\n    error::{A, B},\n    engine,\n};", "refers to `engine`"),
        ("simd/mod.rs", "use super::engine;", "refers to `engine`"),
        ("simd/mask.rs", "use super::super::engine;", "refers to `engine`"),
        ("error.rs", "fn run() { $crate::simd::load() }", "`error` refers to `simd`"),
        ("engine.rs", "use crate::Error;", "`Error` is a root re-export"),
        ("engine.rs", "use crate::*;", "`*` is a root re-export"),
        ("unused.rs", "", "`unused` is not declared"),
    ],
)
def test_layer_check_reports_violation(tmp_path, file_name, source, expected):
    [message] = find_violations(tmp_path, file_name, source)
    assert expected in message
