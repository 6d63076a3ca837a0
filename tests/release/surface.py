"""The public names as JSON, and the changes to them that would break a caller."""

import dataclasses
import enum
import inspect
import pkgutil
import re

MODULES = (
    "fd_ops",
    "fd_ops.cache",
    "fd_ops.devices",
    "fd_ops.frameworks",
    "fd_ops.reference",
    "fd_ops.transfer",
    "runner",
)
# Every sweep's saved configuration names it. Only Hydra calls it.
DOTTED_PATHS = ("runner.sweeps.launch.SweepStart",)
COMMANDS = ("fd_ops.paddle_ops", "runner", "runner.sweeps")
# Their constructors take internal objects.
NOT_CONSTRUCTED = {"Lease", "Sweep"}
# Callers read these, so a field that becomes a property may also leave the constructor.
RETURNED = {"Allocation", "CacheStats", "Capabilities", "Lookup", "Result", "TensorInfo", "Usage"}
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def public_names():
    names = {}
    for module in MODULES:
        exported = pkgutil.resolve_name(module).__all__
        for name in exported:
            names |= describe(f"{module}.{name}", getattr(pkgutil.resolve_name(module), name))
    return names


def describe(path, value):
    """An entry for `value`, and one for each public member if it is a class."""
    if inspect.isclass(value):
        return _describe_class(path, value)
    if inspect.isroutine(value):
        return {path: {"kind": "function", "parameters": _parameters(value)}}
    if isinstance(value, tuple):
        return {path: {"kind": "value", "includes": list(value)}}
    return {path: {"kind": "value"}}


def _describe_class(path, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base.__module__ == "builtins"]
    names = {path: {"kind": "class", "includes": bases}}
    if issubclass(cls, enum.Enum):
        return names | {f"{path}.{m.name}": {"kind": "member", "value": m.value} for m in cls}
    if inspect.isfunction(cls.__init__) and cls.__name__ not in NOT_CONSTRUCTED:
        if not getattr(cls, "_is_protocol", False):
            names[path]["parameters"] = _parameters(cls.__init__)[1:]
    elif issubclass(cls, tuple):
        names[path]["parameters"] = _parameters(cls)
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items() if base.__module__ != "builtins" else ():
            if name.startswith("_") and name not in PROTOCOLS:
                continue
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                parameters = _parameters(getattr(cls, name))[inspect.isfunction(member) :]
                names[f"{path}.{name}"] = {"kind": "function"}
                if name not in PROTOCOLS:  # Python passes their arguments, by position
                    names[f"{path}.{name}"]["parameters"] = parameters
            else:
                names[f"{path}.{name}"] = {"kind": "attribute"}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if not field.name.startswith("_"):
            names[f"{path}.{field.name}"] = {"kind": "field"}
    return names


def _parameters(function):
    """As in a `def`, but each with its own mark: `name/` by position only, `:name` by keyword."""
    forms = ("{}/", "{}", "*{}", ":{}", "**{}")
    texts = []
    for parameter in inspect.signature(function).parameters.values():
        text = forms[parameter.kind].format(parameter.name)
        if parameter.default is not parameter.empty:
            text += "=" + re.sub(r"<.* at 0x\w+>", "<object>", repr(parameter.default))
        texts.append(text)
    return texts


def breaks(old, new):
    """Why code that was written for the names `old` may fail with `new`."""
    found = []
    for path, was in old.items():
        if (now := new.get(path)) is None:
            found.append(f"{path} is gone")
            continue
        if was["kind"] != now["kind"] and {was["kind"], now["kind"]} != {"field", "attribute"}:
            found.append(f"{path} changed from {was['kind']} to {now['kind']}")
        if was.get("value") != now.get("value"):
            found.append(f"{path} has another value")
        if lost := [x for x in was.get("includes", ()) if x not in now.get("includes", ())]:
            found.append(f"{path} no longer includes {lost}")
        if "parameters" in was:
            before, after = was["parameters"], now.get("parameters", [])
            if path.rpartition(".")[2] in RETURNED:
                kept = set(map(_name, after))
                before = [p for p in before if _name(p) in kept or f"{path}.{_name(p)}" not in new]
            found += [f"{path}: {problem}" for problem in _parameter_breaks(before, after)]
    return found


def _name(parameter):
    return parameter.partition("=")[0].strip(":/")


def _parameter_breaks(before, after):
    places = {_name(parameter): place for place, parameter in enumerate(after)}
    for place, was in enumerate(before):
        name = _name(was)
        if name not in places:
            yield f"{name} is gone"
            continue
        (form, _, default), now = was.partition("="), after[places[name]]
        new_form, _, new_default = now.partition("=")
        if new_form not in (form, name):
            yield f"{name} must be passed in another way"
        elif not form.startswith((":", "**")) and places[name] != place:
            yield f"{name} has moved"
        if default and default != new_default:
            yield f"the default of {name} is no longer {default}"
    known = set(map(_name, before))
    for now in after:
        if _name(now) not in known and "=" not in now and not now.startswith("*"):
            yield f"{_name(now)} is new and required"
