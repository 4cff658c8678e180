"""The base class of losses, generators and rules: lookup by name, validation and serialization."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

# The "name" of a kernel and its parameters, which the Rust core deserializes.
type Spec = dict[str, Any]


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _has_kernel(definition_class: type) -> bool:
    """Return whether this exact class is built in, and so has a kernel under its `name`."""
    return definition_class.__module__.startswith("quasisum.") and "name" in vars(definition_class)


@dataclasses.dataclass(frozen=True)
class Definition:
    """An immutable set of parameters for a compiled kernel.

    The direct subclasses are the families: `Loss`, `Generator` and `Rule`. Each has a registry of
    the classes that set `name`.

    The kernels call no Python method. So a user's subclass of a built-in class may set `name`,
    change defaults and add attributes, and `resolve` rejects any other. It is saved as its built-in
    base class, so that the file opens in any program.
    """

    name: ClassVar[str]
    _family_name: ClassVar[str]
    _registry: ClassVar[dict[str, type[Any]]]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if Definition in cls.__bases__:
            cls._family_name, cls._registry = cls.__name__.lower(), {}
        elif "name" in vars(cls):
            registered_class = cls._lookup(cls.name, cls._registry)
            # Saved states refer to the built-in names, so a subclass cannot take one over.
            if registered_class is None or not _has_kernel(registered_class):
                cls._registry[cls.name] = cls

    def _set_fields(self, **values: object) -> None:
        for field_name, value in values.items():
            object.__setattr__(self, field_name, value)

    @classmethod
    def _find_builtin_class(cls) -> type[Self] | None:
        return next(filter(_has_kernel, cls.__mro__), None)

    @classmethod
    def _get_builtin_class(cls) -> type[Self]:
        builtin_class = cls._find_builtin_class()
        if builtin_class is None:
            raise TypeError(cls._describe_unsupported())
        return builtin_class

    @property
    def _kernel_name(self) -> str:
        """The `name` of the built-in class. A subclass may have a different `name`."""
        return self._get_builtin_class().name

    @classmethod
    def _list_ignored_overrides(cls, builtin_class: type) -> list[str]:
        """Return the attributes of `builtin_class` that this class overrides without effect."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        overrides = {
            name: value
            for base in reversed(cls.__mro__[: cls.__mro__.index(builtin_class)])
            for name, value in vars(base).items()
        }
        return [
            name
            for name, value in overrides.items()
            if (
                # A class attribute changes a parameter only if it is the default of the field.
                value is not fields[name].default
                if name in fields
                else name in dir(builtin_class)
                and name != "name"
                and (name == "__call__" or not name.startswith("__"))
            )
        ]

    @classmethod
    def _describe_unsupported(cls) -> str | None:
        """Return why the kernels cannot run this class, or None if they can."""
        if _has_kernel(cls):
            return None
        family, builtin_class = cls._family_name, cls._find_builtin_class()
        remedy = f"use a built-in {family} and set its parameters through its constructor"
        if "custom" in cls._registry:
            remedy += f", or pass the function to {cls._registry['custom'].__name__}(...)"
        if builtin_class is None:
            return f"{family} {cls.__name__} has no compiled kernel; {remedy}"
        if overrides := cls._list_ignored_overrides(builtin_class):
            return (
                f"{family} {cls.__name__} overrides {', '.join(overrides)}, which the compiled "
                f"kernel of {builtin_class.__name__} would ignore; {remedy}"
            )
        return None

    @staticmethod
    def _lookup(name: str, classes: dict[str, type[Any]]) -> type[Any] | None:
        if name in classes:
            return classes[name]
        normalized_name = _normalize_name(name)
        return next((classes[n] for n in classes if _normalize_name(n) == normalized_name), None)

    @classmethod
    def names(cls) -> list[str]:
        """Return the names that `resolve` accepts for this family."""
        return [name for name in cls._registry if cls.named(name) is not None]

    @classmethod
    def named(cls, name: str) -> type[Any] | None:
        """Return the class with this `name`, ignoring case, hyphens and underscores, or None."""
        match = cls._lookup(name, cls._registry)
        return None if match is None or match._describe_unsupported() else match

    @classmethod
    def resolve(cls, value: Self | str) -> Self:
        """Return the object for an argument.

        Args:
            value: An instance, which is returned, or a name, which gets the default parameters.
        """
        family = cls._family_name
        if isinstance(value, cls):
            if reason := value._describe_unsupported():
                raise TypeError(reason)
            return value
        if not isinstance(value, str):
            hint = f"; call it, as {value.__name__}()" if isinstance(value, type) else ""
            raise TypeError(
                f"{family} must be a name or an instance of {cls.__name__}, got {value!r}{hint}"
            )
        definition_class = cls.named(value)
        if definition_class is None:
            raise ValueError(
                f"there is no {family} named {value!r}; choose from {', '.join(cls.names())}"
            )
        constructor: Callable[[], Definition] = definition_class
        try:
            return cast("Self", _create_default(constructor))
        except TypeError:
            raise ValueError(
                f"{family} {value!r} has required parameters: pass {definition_class.__name__}(...)"
            ) from None

    def to_json(self) -> dict[str, Any]:
        builtin_class = self._get_builtin_class()
        field_names = (field.name for field in dataclasses.fields(builtin_class))
        return {"name": builtin_class.name, **{name: getattr(self, name) for name in field_names}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fields = {key: value for key, value in data.items() if key != "name"}
        return cast("Self", cls._registry[data["name"]]._from_fields(fields))

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


@functools.cache
def _create_default(constructor: Callable[[], Definition]) -> Definition:
    return constructor()
