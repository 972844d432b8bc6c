"""Where options come from. An argument or a flag beats a `STREAMQ_*` variable, which beats the TOML file."""

from __future__ import annotations

import contextlib
import difflib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

from streamq.config.arguments import ClientOptions
from streamq.config.options import FOR_CLUSTERS, OPTIONS, EngineOptions, is_networked
from streamq.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_log = logging.getLogger(__name__)
_PREFIX = "STREAMQ_"
_FILE_CHARS_MAX = 1 << 20
CLIENT_ARGUMENTS = tuple(ClientOptions.__annotations__)
_OTHER_VARIABLES = ("config", "address", "durable", "job", "switch")
_KUBERNETES = re.compile(r"(.*_)?(SERVICE_(HOST|PORT).*|PORT_\d+_.*|PORT=(tcp|udp|sctp)://.*)")  # for each Service


class Configuration(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]  # of the values that are not arguments
    token_file: str | None  # that the token was read from, if another process could read it too

    def engine(self) -> EngineOptions:
        """One file or environment may serve a whole site, so an engine passes over what is meant for another role."""
        unused = ["metrics"] if "join" in self.values else [] if is_networked(self.values) else FOR_CLUSTERS
        with self.blamed():
            return EngineOptions.parse(**self.values | dict.fromkeys(self.origins.keys() & unused))

    def as_variables(self) -> dict[str, str]:
        """For processes that may not have the file. The token stays here."""
        return {_variable(name): str(value) for name, value in self.values.items() if name != "token"}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """An error about a value that the caller did not pass says where it came from."""
        try:
            yield
        except UsageError as error:
            told = [
                f"{name} is from {origin}"
                for name, origin in self.origins.items()
                if str(error).startswith((f"{name}=", f"the address {str(self.values[name])!r}"))
            ]
            raise (UsageError(f"{error} ({'; '.join(told)})") if told else error) from None


def configure(config: str | os.PathLike[str] | None = None, **arguments: Any) -> Configuration:
    """An argument of None, like an empty variable, sets nothing. A `token_file` becomes the `token`."""
    check_options(arguments, OPTIONS)
    values, origins = dict[str, Any](), dict[str, str]()
    given = {name: (value, "") for name, value in arguments.items() if value is not None}
    for layer in (_from_file(config), _from_variables(), given):
        if "token" in layer:
            values.pop("token_file", None)
        for name, (value, origin) in layer.items():
            values[name], origins[name] = value, origin
    if (path := values.pop("token_file", None)) is not None:
        named_by = f"token_file (from {origins['token_file']})" if origins["token_file"] else "token_file"
        values["token"] = _read("/dev/stdin" if path == "-" else path, named_by).strip()
        if not values["token"]:
            raise UsageError(f"the token file {os.fspath(path)!r} is empty")
    origins = {name: origin for name, origin in origins.items() if origin and name in values}
    return Configuration(values, origins, None if path in (None, "-") else os.path.abspath(os.path.expanduser(path)))


def check_options(names: Collection[object], known: Collection[str], owner: str = "streamq") -> None:
    for name in map(str, names):
        if name not in known:
            near = _nearest(name, known, 0.6)
            advice = f"did you mean {near!r}?" if near else f"it takes {', '.join(known)}"
            raise UsageError(f"{owner} has no option {name!r:.80}: {advice}")


def _nearest(name: str, known: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower().replace("-", "_"), known, 1, cutoff)), None)


def _variable(name: str) -> str:
    return _PREFIX + name.upper()


def _from_variables() -> dict[str, tuple[Any, str]]:
    found = {}
    known = {_variable(name): name for name in (*OPTIONS, *_OTHER_VARIABLES)}
    for variable in [variable for variable in os.environ if variable.startswith(_PREFIX)]:
        text, stem = os.environ[variable], variable.removeprefix(_PREFIX)
        if not text or _KUBERNETES.fullmatch(f"{stem}={text}"):
            continue
        if variable not in known:
            _refuse_argument(stem.lower(), variable)
            if near := _nearest(stem, known.values(), 0.66):
                raise UsageError(f"streamq has no variable {variable!r}: did you mean {_variable(near)}?")
            _warn_once(variable)
        elif (name := known[variable]) in OPTIONS:
            found[name] = _from_text(name, text, variable), variable
    return found


def _from_text(name: str, text: str, origin: str) -> object:
    try:
        return OPTIONS[name].from_text(text)
    except ValueError:
        kind = "a whole number" if OPTIONS[name].from_text is int else "a number"
        raise UsageError(f"{name}={text!r:.80} must be {kind} ({name} is from {origin})") from None


@cache
def _warn_once(variable: str) -> None:
    """One that resembles no option, such as STREAMQ_HOME, may be the site's own."""
    _log.warning("ignoring %r, which is not one of streamq's variables", variable)


def _refuse_argument(name: str, where: str) -> None:
    if name in CLIENT_ARGUMENTS:
        raise UsageError(f"{where} cannot set {name}: it is each client's own, so give {name}= to start() or connect()")


def _from_file(config: str | os.PathLike[str] | None) -> dict[str, tuple[Any, str]]:
    path = (os.environ.get(_variable("config")) or None) if config is None else config
    if path is None:
        return {}
    text = _read(path, _variable("config") if config is None else "config")
    origin, folder = f"the file {os.fspath(path)!r}", os.path.dirname(os.path.abspath(os.path.expanduser(path)))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{origin} is not TOML: {error}. A line looks like this: memory = "4GiB"') from None
    for name, value in table.items():
        if isinstance(value, dict):
            raise UsageError(f"{origin} has a table {name!r:.80}: options stand at the top, under no [heading]")
        _refuse_argument(name, origin)
    check_options(table, OPTIONS, origin)
    for name, value in table.items():
        if OPTIONS[name].form in ("DIR", "FILE") and isinstance(value, str) and value:
            table[name] = os.path.join(folder, os.path.expanduser(value))
        elif isinstance(value, str):
            table[name] = _from_text(name, value, origin)
    return {name: (value, origin) for name, value in table.items()}


def _read(path: str | os.PathLike[str], named_by: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{named_by} gives {path!r:.80}, which is not a path")
    problem = f"cannot read {os.fspath(path)!r}, which {named_by} names"
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_FILE_CHARS_MAX + 1)
    except UnicodeError:
        raise UsageError(f"{problem}: save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{problem}: {getattr(error, 'strerror', error)}") from None
    if len(text) > _FILE_CHARS_MAX:
        raise UsageError(f"{problem}: it is over 1 MiB")
    return text
