"""Finds the user's modules that a job needs, to send them to a cluster.

Their imports are read and never run, since this machine may lack the libraries that they need.
"""

import ast
import io
import re
import tokenize
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from raytrain_app.config.schema.job import Job, reward_lists
from raytrain_app.config.schema.rewards import reward_entries
from raytrain_app.config.secret_detection import holds_credentials, is_credential_name, is_secret_value
from raytrain_app.errors import JobError
from raytrain_app.reporting.events import Notice, Report

Modules = dict[str, bytes]  # the code of each file, by its path in the working folder

MAX_MODULE_BYTES = 10 << 20
INSTALL_INSTEAD = "install them on the nodes or in the image, and run this command in a folder that lacks them"
_IMPORTS_BY_NAME = re.compile(rb"\b(import_module|__import__|iter_modules)\b")
# A template, or the start of a URL to which a variable is added, only says where a secret will go.
_PLACE_FOR_A_VALUE = re.compile(r"[:=]\{[\w.]*\}|%s|[?&][\w-]+=$")


def users_modules(job: Job, report: Report, trials: Iterable[Job] = ()) -> Modules:
    """Returns the working folder's modules that the job or a sweep's `trials` name, and those that they import."""
    modules: Modules = {}
    for key, name in dict.fromkeys(named for each in (job, *trials) for named in _named_modules(each)):
        waiting = _files_of(name)
        if not waiting:
            report(Notice(f"{key}: the module {name} is not in the working folder, so every node needs it installed."))
        while waiting:
            file = waiting.pop()
            if file.as_posix() in modules:
                continue
            _refuse_too_much(key, sum(map(len, modules.values())) + file.stat().st_size)
            code, tree = _parsed(key, file)
            _refuse_secrets(key, file, code, tree)
            modules[file.as_posix()] = code
            waiting += _imported_files(file, code, tree)
    if modules:
        report(Notice(f"Your modules go with the job: {', '.join(sorted(modules))}."))
    return modules


def names_users_code(job: Job) -> bool:
    return any(_named_modules(job))


def zipped(modules: Mapping[str, bytes]) -> bytes:
    """Returns a zip file that Python can import from. The same modules always give the same bytes."""
    # `zipimport` finds a package without `__init__.py` only by its folder's own entry.
    folders = {f"{folder.as_posix()}/": b"" for name in modules for folder in Path(name).parents[:-1]}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, code in sorted({**folders, **modules}.items()):
            archive.writestr(zipfile.ZipInfo(name), code, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _named_modules(job: Job) -> Iterator[tuple[str, str]]:
    """Yields each key that names the user's code, with a module that it names."""
    named: dict[str, Iterable[str | None]] = {"eval.metrics": job.eval.metrics}
    for key, rewards in reward_lists(job).items():
        named[key] = [entry.function for entry in reward_entries(rewards)]
    if job.online:
        named["objective.tools"] = job.online.tools
        named["objective.environment"] = [job.online.environment]
    for key, names in named.items():
        yield from ((key, name.partition(":")[0]) for name in names if name and ":" in name)


def _files_of(module: str) -> list[Path]:
    """Returns the working folder's files that importing the module would run: its packages' and its own."""
    parts = module.split(".")
    if parts[0] == "raytrain_app":  # which the cluster has already
        return []
    files = []
    for depth in range(1, len(parts) + 1):
        place = Path(*parts[:depth])
        files += [file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()][:1]
    return files


def _imported_files(file: Path, code: bytes, tree: ast.Module) -> Iterator[Path]:
    """Yields what a file may import, even inside a function. A computed name may be that of any module beside it."""
    package = file.parent.parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            origin = [*start, *(node.module.split(".") if node.module else ())]
            for alias in node.names:
                yield from _files_of(".".join([*origin, alias.name]))
                if alias.name == "*" and origin:  # `__all__` may list a package's modules
                    yield from Path(*origin).glob("*.py")
    if package and _IMPORTS_BY_NAME.search(code):
        yield from file.parent.rglob("*.py")


def _parsed(key: str, file: Path) -> tuple[bytes, ast.Module]:
    try:
        code = file.read_bytes()
        return code, ast.parse(code, file)
    except OSError as error:
        raise JobError(f"{key}: can't read {file} ({error.strerror}); make it readable.") from None
    except (SyntaxError, ValueError) as error:  # whose own text may quote a secret
        line = getattr(error, "lineno", None) or 1
        raise JobError(f"{key}: {file}, line {line} is not valid Python; mend it.") from None


def _refuse_too_much(key: str, size: int) -> None:
    if size > MAX_MODULE_BYTES:
        raise JobError(f"{key}: your modules are more than {MAX_MODULE_BYTES >> 20} MiB to send; {INSTALL_INSTEAD}.")


def _refuse_secrets(key: str, file: Path, code: bytes, tree: ast.Module) -> None:
    line = min(_lines_with_secrets(code, tree), default=None)
    if line:
        raise JobError(
            f"{key}: {file}, line {line} looks like it holds a secret, which would be sent and stored with the job; "
            "read it from os.environ, and set that variable on the nodes or in cluster.secrets."
        )


def _lines_with_secrets(code: bytes, tree: ast.Module) -> Iterator[int]:
    for token in tokenize.tokenize(io.BytesIO(code).readline):
        if token.type == tokenize.COMMENT and _holds_credentials(token.string):
            yield token.start[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _holds_credentials(node.value):
            yield node.lineno
        for name, value in _bindings(node):
            is_named_secret = is_credential_name(name.strip("'\"]"))
            is_text = isinstance(value, ast.Constant) and isinstance(value.value, str)
            if is_named_secret and is_text and is_secret_value("", ast.literal_eval(value)):
                yield value.lineno


def _holds_credentials(text: str) -> bool:
    return holds_credentials(" ".join(word for word in text.split() if not _PLACE_FOR_A_VALUE.search(word)))


def _bindings(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Returns the values to which an assignment, a keyword argument or a dict gives names."""
    if isinstance(node, ast.Assign):
        return [(ast.unparse(target), node.value) for target in node.targets]
    if isinstance(node, ast.AnnAssign) and node.value:
        return [(ast.unparse(node.target), node.value)]
    if isinstance(node, ast.keyword) and node.arg:
        return [(node.arg, node.value)]
    if isinstance(node, ast.Dict):
        return [(ast.unparse(name), value) for name, value in zip(node.keys, node.values, strict=True) if name]
    return []
