"""Write api.md from the docstrings: python docs/build_api.py"""

import importlib
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PAGE_PATH = Path(__file__).with_name("api.md")
MODULES = "losses generators rules scoring theory density oracles panel hub plot sklearn river simd"
INTRODUCTION = "# API reference\n\n`python docs/build_api.py` writes this page from the docstrings."


def format_signature(function: Callable[..., Any]) -> str:
    """Format the public parameters, without annotations, whose text depends on NumPy's version."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def format_docstring(value: object) -> str:
    """Convert a docstring to Markdown: fence the examples, and turn sections into lists."""
    blocks = []
    for block in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        if block.startswith(">>>"):
            blocks.append(f"```text\n{block}\n```")
        elif re.match(r"\w+:\n", block):
            title, body = block.split("\n", 1)
            body = re.sub(r"^ {4}(\*{0,2}\w+(?:, \w+)*):", r"- `\1`:", body, flags=re.MULTILINE)
            blocks.append(f"{title}\n\n{re.sub(r'(?m)^ +', '  ', body).lstrip()}")
        else:
            blocks.append(block)
    return "\n\n".join(blocks)


def render_members(cls: type) -> Iterator[str]:
    """Yield a section per documented public method or property of `cls` and its storage mixin."""
    mixins = [base for base in cls.__mro__[1:] if base.__module__ == "quasisum._storage.persistent"]
    # A method that `cls` overrides is documented once.
    for name in dict.fromkeys(name for owner in [cls, *mixins] for name in vars(owner)):
        if name.startswith("_") and name != "__call__":
            continue
        member = inspect.getattr_static(cls, name)
        member = getattr(cls, name) if isinstance(member, classmethod) else member
        if isinstance(member, property) and member.__doc__:
            yield f"#### `{cls.__name__}.{name}`\n\n{format_docstring(member)}"
        elif (inspect.isfunction(member) or inspect.ismethod(member)) and member.__doc__:
            heading = f"{cls.__name__}.{name}{format_signature(member)}"
            yield f"#### `{heading}`\n\n{format_docstring(member)}"


def render_sections() -> Iterator[str]:
    rendered_ids = set()
    for module_name in ["quasisum", *(f"quasisum.{name}" for name in MODULES.split())]:
        module = importlib.import_module(module_name)
        yield f"## `{module_name}`\n\n{format_docstring(module)}"
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or id(value) in rendered_ids:
                continue
            rendered_ids.add(id(value))
            extends_builtin = inspect.isclass(value) and issubclass(value, str | float | Exception)
            signature = "" if extends_builtin else format_signature(value)
            yield f"### `{name}{signature}`\n\n{format_docstring(value)}"
            if inspect.isclass(value):
                yield from render_members(value)


def render_page() -> str:
    return "\n\n".join([INTRODUCTION, *map(str.rstrip, render_sections())]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
