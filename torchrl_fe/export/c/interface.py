"""The header of a C controller, and its public functions with their checks of the inputs."""

import re
import textwrap
import zlib
from pathlib import Path
from typing import NamedTuple

from torchrl_fe.export.c.expressions import EXPANSIONS
from torchrl_fe.export.c.functions import FunctionWriter
from torchrl_fe.export.c.search import Searches
from torchrl_fe.export.c.source import Source
from torchrl_fe.export.calls import Calls
from torchrl_fe.geometry.neighbours import Search
from torchrl_fe.graph.looping import Listing, WholeCall
from torchrl_fe.version import __version__

_SIGNATURE = f"/* Written by torchrl_fe {__version__}."
_BYTES_OF_THE_CHECKS = 100  # in each function, on a Cortex-M4
_INCLUDED = ("float", "math", "stddef", "stdint", "string")
_STATUSES = {
    "OK": "`action` is written",
    "NULL_POINTER": "an argument is NULL",
    "NOT_FINITE": "an input is NaN or infinite",
    "OUT_OF_TIME": "t is negative, or not below the horizon",
    "NONE_ALLOWED": "`allowed` is all zeros",
    "OUT_OF_REACH": "on an AVR, the tables were linked beyond the first 64 KB of flash",
}
_INPUTS = {
    "act": ("state", "t", "allowed", "memory"),
    "filter_and_tell": ("state", "t", "proposed"),
    "covers": ("state", "memory"),
}
_DESTINATIONS = {"action": "action", "next_memory": "memory", "intervened": "intervened", "covers": None}
_PLAIN = re.compile(
    rb"[\w !#%&'()*+,./:;<=>\[\]^{|}~-]"
)  # in every C character set, and in no escape or trigraph


class Files(NamedTuple):
    """The text of each."""

    code: str
    header: str


class Interface:
    """Public names start with the name of the file.

    Attributes:
        source: all of the code, and its sizes.
    """

    def __init__(self, path: Path, calls: Calls) -> None:
        if not re.fullmatch(r"[\w .+-]+", path.name):
            raise ValueError(
                f"{path.name!r} cannot be included in C; name it with letters, digits and underscores"
            )
        if path.stem in _INCLUDED:
            raise ValueError(f"{path.stem}.h would hide the standard header of that name; choose another")
        prefix = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
        prefix = prefix if prefix.strip("_") else f"_{path.stem.encode().hex()}"
        self._prefix = prefix if prefix[0].isalpha() else f"policy_{prefix.lstrip('_')}"
        self._macro = self._prefix.upper()
        self._header_name = path.with_suffix(".h").name
        self._controller = calls.controller
        self._real = "float" if calls.precision == "float32" else "double"
        self._listings = {
            name: calls.listing(getattr(calls, name.removesuffix("_and_tell")), _INPUTS[name], EXPANSIONS)
            for name in self._meanings()
            if name in _INPUTS
        }
        self.source = Source(calls.precision)
        statements = [each for listing in self._listings.values() for each in listing.statements]
        meanings = [each.meaning for each in statements if isinstance(each, WholeCall)]
        searches = Searches(self.source, [each for each in meanings if isinstance(each, Search)])
        for name, listing in self._listings.items():
            self.source.function(self._defined(name, listing, searches))
        if self._controller.filter is not None:
            self.source.function(self._untold_filter())

    def files(self) -> Files:
        """Both hold a number that tells this export from any other."""
        self.source.define(TABLE_BYTES=f"{self._macro}_TABLE_BYTES")
        text = self.source.text()
        stamp = f"0x{zlib.crc32((self._header('') + text).encode()):08x}"
        includes = "".join(f"#include <{name}.h>\n" for name in _INCLUDED)
        checks = {f"{self._macro}_EXPORT != {stamp}": "This file and its header are from different exports"}
        if self._real == "double":
            checks["DBL_MANT_DIG < 53"] = "Here a double is only a float; export with precision float32"
        parts = [
            f"{_SIGNATURE} Comments in the functions name the Python behind each part. */",
            f'#include "{self._header_name}"\n\n{includes}',
            *(f'#if {fault}\n#error "{message}"\n#endif\n' for fault, message in checks.items()),
            f"typedef {self._real} real;\n",
            text,
        ]
        return Files("\n".join(parts), self._header(stamp))

    def _header(self, stamp: str) -> str:
        macro = self._macro
        facts = [("EXPORT", stamp, "the source compiles only beside the header that it was written with")]
        lines = [
            f"{_SIGNATURE} It keeps no state and uses no heap. Link with libm. */",
            f"#ifndef {macro}_CONTROLLER_H\n#define {macro}_CONTROLLER_H\n",
            *(
                f"#define {macro}_{name} {value} /* {meaning} */"
                for name, value, meaning in facts + self._facts()
            ),
            "\n/* What a call for an action returns. After an error, `action` is left as it was. */",
            *(
                f"#define {macro}_{name} {code} /* {meaning} */"
                for code, (name, meaning) in enumerate(_STATUSES.items())
            ),
            '\n#ifdef __cplusplus\nextern "C" {\n#endif\n',
            *(f"/* {meaning} */\n{self._declared(name)};\n" for name, meaning in self._meanings().items()),
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
        ]
        return "\n".join(lines)

    def _facts(self) -> list[tuple[str, str, str]]:
        controller = self._controller
        labels = controller.labels
        literal = self.source.literal
        facts = [
            ("STATE_SIZE", controller.observed, "numbers in `state`"),
            ("ACTION_SIZE", controller.actions[0].numel(), "numbers in `action`"),
            ("TABLE_BYTES", f"{self.source.table_bytes}", "of const data"),
            ("STACK_BYTES", self.source.stack_bytes, "at most, besides what libm needs"),
            ("PERIOD", controller.period and literal(controller.period), self._meaning_of_the_period()),
            (
                "TIME_LIMIT",
                controller.horizon and literal(controller.horizon),
                "`t` runs from 0 to just below it",
            ),
            (
                "ALLOWED_SIZE",
                controller.takes_mask * len(controller.actions),
                "flags, one for each listed action",
            ),
            (
                "MEMORY_SIZE",
                controller.memory and controller.memory.size,
                "numbers; zero them before each episode",
            ),
            ("STATE_NAMES", _strings((labels["state_names"] or [])[: controller.observed]), "in UTF-8"),
            ("ACTION_NAMES", _strings(labels["action_names"] or []), "the action is a place in these"),
        ]
        return [(name, str(value), meaning) for name, value, meaning in facts if value]

    def _meaning_of_the_period(self) -> str:
        if self._controller.filter is not None:
            return "the longest time from one call to the next, in the problem's unit"
        return "the time from one call to the next, in the problem's unit; it is not valid at any other"

    def _meanings(self) -> dict[str, str]:
        covers = {
            "covers": "1 if the state is in the box, or near the data, and otherwise 0. Bad input gives 0."
        }
        if self._controller.filter is None:
            return {"act": "The action at a state."} | covers
        return {
            "act": "The safest action at a state.",
            "filter": "The proposed action if it is safe, or else the nearest that is.",
            "filter_and_tell": "The same. It sets `intervened` to 1 if the proposal was not safe, and else to 0.",
        } | covers

    def _parameters(self, function: str) -> dict[str, str]:
        real = self._real
        types = {"t": f"{real} ", "allowed": "const unsigned char *"}
        types |= {"memory": f"{real} *"} if function == "act" else {}
        inputs = self._listings["filter_and_tell" if function == "filter" else function].inputs
        given = {name: types.get(name, f"const {real} *") for name in inputs}
        given |= {} if function == "covers" else {"action": f"{real} *"}
        return given | ({"intervened": "int *"} if function == "filter_and_tell" else {})

    def _untold_filter(self) -> str:
        call = f"{self._prefix}_filter_and_tell({', '.join(self._parameters('filter'))}, &intervened)"
        return f"{self._declared('filter')}\n{{\n    int intervened;\n    return {call};\n}}\n"

    def _declared(self, function: str) -> str:
        parameters = ", ".join(kind + name for name, kind in self._parameters(function).items())
        return f"int {self._prefix}_{function}({parameters})"

    def _defined(self, function: str, listing: Listing, searches: Searches) -> str:
        lines = []
        for status, fault in self._faults(function, listing):
            refusal = f"return {'0' if function == 'covers' else f'{self._macro}_{status}'};"
            if function == "act" and "memory" in listing.inputs:
                forget = f"memset(memory, 0, {self._macro}_MEMORY_SIZE * sizeof *memory);"
                gap = ["    if (memory) /* the history now has a gap */", f"        {forget}"]
                lines += [f"if ({fault}) {{", *gap, f"    {refusal}", "}"]
            else:
                lines += [f"if ({fault})", f"    {refusal}"]
        destinations = {name: _DESTINATIONS[name] for name in listing.outputs}
        lines += FunctionWriter(self.source, searches, listing).body(destinations)
        lines += [f"return {self._macro}_OK;"] * (function != "covers")
        self.source.code_bytes += _BYTES_OF_THE_CHECKS
        body = textwrap.indent("\n".join(lines), "    ")
        return f"{self._declared(function)}\n{{\n{body}\n}}\n"

    def _faults(self, function: str, listing: Listing) -> list[tuple[str, str]]:
        """Each status, and when it is returned."""
        sizes = {name: variable.size for name, variable in listing.inputs.items()}
        numbers = [name for name in sizes if name not in ("t", "allowed")]
        faults = [
            ("NULL_POINTER", " || ".join(f"!{name}" for name in self._parameters(function) if name != "t")),
            ("NOT_FINITE", " || ".join(f"!are_finite({name}, {sizes[name]})" for name in numbers)),
        ]
        if "t" in sizes:
            faults.append(("OUT_OF_TIME", f"!are_finite(&t, 1) || t < 0 || t >= {self._macro}_TIME_LIMIT"))
        if "allowed" in sizes:
            faults.append(("NONE_ALLOWED", f"!is_any_set(allowed, {sizes['allowed']})"))
        return [*faults, ("OUT_OF_REACH", "!TABLES_ARE_IN_REACH")]


def _strings(names: list[str]) -> str | None:
    def spelled(byte: int) -> str:
        return chr(byte) if _PLAIN.fullmatch(bytes([byte])) else f"\\{byte:03o}"

    quoted = ('"' + "".join(map(spelled, name.encode(errors="replace"))) + '"' for name in names)
    return "{" + ", ".join(quoted) + "}" if names else None
