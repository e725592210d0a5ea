"""The present build's interfaces, as facts of one line each that stay true when more is added."""

import dataclasses
import dis
import inspect
import re
import subprocess
import tempfile
from pathlib import Path

import kvring
import kvring.transformers
import kvring.vllm
from harness import web
from harness.sidecar import BUILD, Sidecar, run
from kvring.vllm.settings import Settings
from released.files import Engine

LIBRARY = BUILD / "lib/libkvring.so"
INCLUDE = BUILD / "include"
BUILT_BY_CALLERS = ("Error", "Group", "Sources", "Token", "UsageError")
PROTOCOLS = ("__enter__", "__exit__", "__bool__", "__reduce__")


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols():
    """A version that is no longer the default one still serves old programs."""
    yield "soname " + re.search(r"SONAME.*\[(.*)\]", output("readelf", "-d", LIBRARY))[1]
    for name in output("nm", "-Dj", "--defined-only", LIBRARY).split():
        if name.startswith("kvr_"):
            yield name.replace("@@", "@")


def _values_of(expressions):
    prints = "".join(f'printf("%lld\\n", (long long)({text}));' for text in expressions)
    with tempfile.TemporaryDirectory() as name:
        source, program = Path(name, "values.c"), Path(name, "values")
        source.write_text(f"#include <kvring.h>\n#include <stdio.h>\nint main(void) {{{prints}}}")
        output("cc", "-I", INCLUDE, source, "-o", program)
        return output(program).split()


def _has_type(expression, kind):
    return f"__builtin_types_compatible_p(__typeof__({expression}), {kind.strip()})"


def header():
    """Expressions in C. A limit may widen, and a struct that states its own size may grow."""
    text = re.sub(r"/\*.*?\*/", "", (INCLUDE / "kvring.h").read_text(), flags=re.S)
    numbers, types = {}, []
    strings = dict(re.findall(r'^#define (KVR_\w+) (".*")', text, re.M))
    for name in re.findall(r"\bKVR_\w+", text):
        if name in strings:
            numbers[f"__builtin_strcmp({name}, {strings[name]})"] = "=="
            continue
        may_rise = name.startswith("KVR_MAX_") or name == "KVR_SOURCES"
        numbers[name] = ">=" if may_rise else "<=" if name.startswith("KVR_MIN_") else "=="
    for struct, body in re.findall(r"^(struct \w+) \{(.*?)^\};", text, re.M | re.S):
        numbers[f"sizeof({struct})"] = ">=" if "size_t size;" in body else "=="
        for kind, field, array in re.findall(r"(\w[\w *]*?)\b(\w+)(\[\w+\])?;", body):
            if field == "reserved":
                continue
            member = f"(({struct} *)0)->{field}"
            numbers[f"offsetof({struct}, {field})"] = "=="
            if array:
                numbers[f"sizeof({member})"] = ">="
            types.append(_has_type(member, kind + "[]" * bool(array)))
    for kind, name in re.findall(r"^typedef (.*) (\w+);", text, re.M):
        types.append(_has_type(name, kind))
    for result, name, parameters in re.findall(r"^(\w.*?)\b(kvr_\w+)(\([^)]*\));", text, re.M):
        types.append(_has_type(name, result + " ".join(parameters.split())))
    for (expression, relation), value in zip(numbers.items(), _values_of(numbers), strict=True):
        yield f"{expression} {relation} {value}"
    yield from types


def _parameters(name, function):
    """How each can be passed. What a call needs is one fact, so that needing more breaks it."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}() needs ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(named):
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} in place {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            default = "" if parameter.default is parameter.empty else repr(parameter.default)
            yield f"{name}() takes {parameter.name}={default}"


def _members(name, kind):
    members = set()
    for base in kind.__mro__:
        if base is not kind and (base.__name__ in kvring.__all__ or issubclass(base, Exception)):
            yield f"{name} is a {base.__name__}"
        if base.__module__.startswith("kvring"):
            members |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(base.__init__):
                steps = dis.get_instructions(base.__init__)
                members |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    if issubclass(kind, tuple):
        yield f"{name} unpacks to {', '.join(kind._fields)}"
    for member in sorted(members):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        if inspect.isfunction(method := getattr(kind, member, None)):
            yield from _parameters(f"{name}.{member}", method)
        else:
            yield f"{name}.{member}"


def python():
    yield f"__version__ is a {type(kvring.__version__).__name__}"
    yield from _parameters("vllm.register", kvring.vllm.register)
    yield from _parameters("transformers.attach", kvring.transformers.attach)
    for name in kvring.__all__:
        thing = getattr(kvring, name)
        yield name
        if inspect.isfunction(thing) or name in BUILT_BY_CALLERS:
            yield from _parameters(name, thing)
        if inspect.isclass(thing):
            yield from _members(name, thing)


def commands():
    """--help is printed from the tables that the parser uses."""
    for program in ("kvringd", "kvring-meta", "ipcctl"):
        usage, options = run(program, "--help").stdout.split("\nOptions:\n")
        for command in re.findall(r"^  ([a-z]+) ", usage, re.M):
            yield f"{program} {command}"
        for flag, value, variable in re.findall(r"^  (--\S+)(?: (\S+)  \((\w+)\))?", options, re.M):
            yield f"{program} {flag}"
            if variable:
                yield f"{program} {flag} is also {variable}"
            if "|" in value or value in ("SIZE", "TIME", "N"):
                yield from (f"{program} {flag} {word}" for word in value.strip("[]").split("|"))


def connector():
    for setting in dataclasses.fields(Settings):
        for value in ("text", 2, "200ms", True, "off"):
            try:
                read = getattr(Settings.read({setting.name: value}), setting.name)
            except ValueError:
                continue
            yield f"{setting.name} reads {value!r} as {read!r}"


def _fields(path, value):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _fields(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for inner in value[:1]:
            yield from _fields(f"{path}[]", inner)
    else:
        yield path


def outputs():
    """The metrics and JSON fields of a sidecar that has an SSD, an engine and some blocks."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        sidecar = Sidecar(Path(name), *web.FLAGS, "--ssd-dir", name, "--ssd-size", "4MiB")
        try:
            with Engine("plain", sidecar.start().await_recovery().socket, None) as engine:
                engine.save("new", 2)
                sidecar.ask("flush")
                metrics = web.get(sidecar, "/metrics")[1]
                yield from re.findall(r"^# TYPE (.*)", metrics, re.M)
                for command in ("status", "clients", "tenants", "namespaces", "ssd"):
                    yield from _fields(command, sidecar.ctl(command))
        finally:
            sidecar.kill()


ALL = {each.__name__: each for each in (symbols, header, python, commands, connector, outputs)}
