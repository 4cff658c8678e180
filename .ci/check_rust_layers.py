"""Check that a Rust crate is layered: python .ci/check_rust_layers.py SOURCE_DIRECTORY

The order of the `mod` declarations in lib.rs is the order of the layers. A top-level module may
refer only to itself and to the modules declared before it, which excludes cycles, and never to a
re-export of the crate root.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

COMMENT = re.compile(r"//.*")
MODULE_DECLARATION = re.compile(r"^(?:pub(?:\(\w+\))? )?mod (\w+);", re.MULTILINE)
# rustfmt puts the closing brace of an inline module in the first column.
INLINE_MODULE = re.compile(r"^(?:pub(?:\(\w+\))? )?mod \w+ \{$.*?^\}", re.MULTILINE | re.DOTALL)
PATH_PREFIX = re.compile(r"\bcrate::|(?:\bsuper::)+")
TOKEN = re.compile(r"\w+|[{},*]")


def parse_first_segments(source: str, offset: int) -> Iterator[str]:
    """Yield the first segment of each path in the path or `{...}` group at `offset`."""
    depth, is_first_segment = 0, True
    for match in TOKEN.finditer(source, offset):
        token = match[0]
        if token in "{}":
            depth += 1 if token == "{" else -1
        elif token == ",":
            is_first_segment = depth == 1
        elif is_first_segment:
            is_first_segment = False
            yield token
        if depth == 0:
            return


def find_root_references(source: str, module_depth: int) -> Iterator[tuple[int, str]]:
    """Yield the line number and the name of each reference to an item of the crate root."""
    source = COMMENT.sub("", source)
    inline_modules = [range(*match.span()) for match in INLINE_MODULE.finditer(source)]
    for prefix in PATH_PREFIX.finditer(source):
        depth = module_depth + any(prefix.start() in span for span in inline_modules)
        if prefix[0] == "crate::" or prefix[0].count("super") == depth:
            line_number = source.count("\n", 0, prefix.start()) + 1
            for name in parse_first_segments(source, prefix.end()):
                yield line_number, name


def find_violations(source_directory: Path) -> Iterator[str]:
    """Yield a message for each reference that violates the layering."""
    layers = MODULE_DECLARATION.findall((source_directory / "lib.rs").read_text(encoding="utf-8"))
    for path in sorted(source_directory.rglob("*.rs")):
        module_path = path.relative_to(source_directory).with_suffix("").parts
        module, module_depth = module_path[0], len(module_path) - (path.stem == "mod")
        if module == "lib":
            continue
        if module not in layers:
            yield f"{path}: `{module}` is not declared in lib.rs"
            continue
        for line, name in find_root_references(path.read_text(encoding="utf-8"), module_depth):
            if name not in layers:
                yield f"{path}:{line}: `{name}` is a root re-export; import it from its module"
            elif layers.index(name) > layers.index(module):
                yield f"{path}:{line}: `{module}` refers to `{name}`, which lib.rs declares later"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(Path(sys.argv[1]))) or 0)
